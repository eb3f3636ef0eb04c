"""The API ignores unknown fields, except those that were plainly meant to change the answer."""

import difflib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

# This validation context skips the checks, for suites that were stored before they existed.
STORED = "stored"
_SIMILARITY = 0.8
# Comparing names is slow, and no client sends more unknown fields than this.
_MOST_COMPARED = 64


def refusal(kind: str, message: str) -> PydanticCustomError:
    return PydanticCustomError(kind, "{message}", {"message": message})


def _is_misspelling(key: str, name: str) -> bool:
    """A key such as criteria_id or ages is another word, though it is much like criteria or images."""
    is_as_long = abs(len(key) - len(name)) <= 2
    return key[:1] == name[0] and is_as_long and bool(difflib.get_close_matches(key, [name], 1, _SIMILARITY))


def refuse_lookalikes(**other_names: Sequence[str]) -> Any:
    """Returns a validator for a model. It refuses an unknown key in place of one of the fields that are named here.

    A key is in a field's place if that field is missing, and the key is spelt almost like it or is one of its
    `other_names`. A name that is not a field of the model stands for something that the model cannot take at all.
    """

    def check(model: type[BaseModel], value: Any, info: ValidationInfo) -> Any:
        # This runs for each question, and `model_fields` is a slow property.
        fields = model.__pydantic_fields__
        if not isinstance(value, Mapping) or value.keys() <= fields.keys() or info.context == STORED:
            return value
        unknown = (k for k, v in value.items() if isinstance(k, str) and k not in fields and v)
        for key in itertools.islice(unknown, _MOST_COMPARED):
            folded = key[:80].lower()
            for name, others in other_names.items():
                is_field = name in fields
                if is_field and value.get(name):
                    continue
                if folded in (name, name.removesuffix("s"), *others) or (is_field and _is_misspelling(folded, name)):
                    advice = f"name it {name!r}" if is_field else f"there can be no {name} here"
                    raise refusal("unknown_field", f"The field {key[:80]!r} would be ignored; {advice}")
        return value

    return model_validator(mode="before")(classmethod(check))  # type: ignore[arg-type]
