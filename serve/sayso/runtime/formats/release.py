"""Reading a checkpoint's small files. Each error names the file and the field."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from sayso.core.decision import KINDS
from sayso.errors import one_line
from sayso.runtime.checkpoint.head import HeadFile
from sayso.runtime.checkpoint.source import Source
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer

# The values that each field of a config may have.
Allowed = dict[str, Sequence[object]]


def read_tensors(source: Source, files: Sequence[Path]) -> dict[str, Any]:
    from safetensors.torch import load_file

    tensors: dict[str, Any] = {}
    for file in files:
        try:
            tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise source.refuse(file.name, f"cannot be read ({one_line(error)})") from None
    return tensors


def check_tensors(source: Source, file: str, tensors: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses a head unless it has exactly these tensors, and only finite numbers in them."""
    found = tensors if isinstance(tensors, Mapping) else {}
    if others := found.keys() - shapes.keys():
        raise source.refuse(file, f"holds {min(others)}, which this format does not have")
    for name, shape in shapes.items():
        if getattr(found.get(name), "shape", None) != shape:
            raise source.refuse(file, f"should hold {name} with the shape {shape}")
        if not found[name].isfinite().all():
            raise source.refuse(file, f"{name} holds numbers that are not finite")


def read_head(source: Source, name: str, shape: tuple[int, int], *, with_bias: bool) -> HeadFile:
    """`with_bias` allows a bias beside the rows, for a format that applies it from another file."""
    source.fetch([name])
    tensors = read_tensors(source, [source.folder / name])
    if with_bias:
        tensors.pop("bias", None)
    check_tensors(source, name, tensors, {"weight": shape})
    return HeadFile(source.folder / name)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and -math.inf < value < math.inf


class Config:
    """One of a checkpoint's JSON files."""

    def __init__(self, source: Source, file: str, values: dict[str, Any] | None = None) -> None:
        """`values` is for a file that is not JSON, or that may be missing."""
        self.values = source.read_json(file) if values is None else values
        self.refuse = partial(source.refuse, file)

    def get(self, field: str, default: Any = None) -> Any:
        """Returns a field's value. The field `a.b` is `b` inside the object `a`."""
        value: Any = self.values
        for key in field.split("."):
            if not isinstance(value, dict) or key not in value:
                return default
            value = value[key]
        return value

    def require(self, allowed: Allowed) -> None:
        """Refuses each field that has none of its `allowed` values. A missing field is None."""
        for field, values in allowed.items():
            if (value := self.get(field)) not in values:
                found = "missing" if value is None else repr(value)
                raise self.refuse(f"{field} is {found}, which Sayso cannot run in this format")

    def temperature(self, field: str, default: float | None = None) -> float:
        if not is_number(value := self.get(field, default)) or value <= 0:
            raise self.refuse(f"{field} should be a positive, finite number")
        return float(value)

    def temperatures(self, field: str, default: float = 1.0, *, is_optional: bool = False) -> dict[str, float]:
        """Returns a temperature for each question type."""
        value = self.get(field)
        if (value or not is_optional) and not (isinstance(value, dict) and value.keys() <= set(KINDS)):
            raise self.refuse(f"{field} should map noul, choice and score to temperatures")
        return {kind: self.temperature(f"{field}.{kind}", default) for kind in KINDS}

    def count(self, field: str) -> int | None:
        if (value := self.get(field)) is not None and (type(value) is not int or value < 2):
            raise self.refuse(f"{field} should be a whole number from 2")
        return value

    def folder(self, field: str) -> str:
        if not isinstance(value := self.get(field), str) or Path(value).is_absolute() or ".." in Path(value).parts:
            raise self.refuse(f"{field} should name a folder inside the checkpoint")
        return value

    def check_labels(self, field: str, words: Sequence[str], ids: Sequence[int], tokenizer: PromptTokenizer) -> None:
        for word, label, actual in zip(words, ids, tokenizer.labels(words), strict=True):
            if actual != label:
                found = "no single token" if actual is None else f"token {actual}"
                raise self.refuse(f"{field} has {label} for the code {word!r}, which is {found} in the tokenizer")
