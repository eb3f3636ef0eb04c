"""A pydantic model as questions, and the answers as an instance of it."""

import dataclasses
import enum
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from sayso.core.answers import Answer, Decision, NoulAnswer, SetAnswer
from sayso.core.decision import MAX_LEVELS
from sayso.core.enum_docs import member_docstring, own_docstring
from sayso.core.questions import Choice, Noul, Score, Set, WrittenQuestion
from sayso.errors import InvalidRequestError, Problem, SaysoError

ModelT = TypeVar("ModelT", bound=BaseModel)
QuestionMap = Mapping[str, WrittenQuestion | Mapping[str, Any] | str]
# Options like these could answer any question.
_BARE_OPTION = re.compile(r"yes|no|true|false|none|[-+]?[\d.]+", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class TypedDecision(Decision, Generic[ModelT]):
    """A decision about a pydantic model's fields. `value` has each field's likeliest answer."""

    value: ModelT = field(kw_only=True)


@dataclass(frozen=True, slots=True)
class _Field:
    question: WrittenQuestion
    # The field's value for each option, in their order.
    values: list[Any]
    # What holds a set's values. A strict model takes no other.
    container: type = list


def questions_of(asked: QuestionMap | type[BaseModel]) -> QuestionMap:
    if not (isinstance(asked, type) and issubclass(asked, BaseModel)):
        return asked
    return {name: each.question for name, each in _fields(asked).items()}


def typed(asked: QuestionMap | type[BaseModel], decision: Decision) -> Decision:
    """Returns a `TypedDecision` if a pydantic model was asked, and otherwise the decision as it is."""
    if not isinstance(asked, type):
        return decision
    values = {name: _likeliest(decision.answers[name], each) for name, each in _fields(asked).items()}
    try:
        value = asked.model_validate(values, by_name=True, by_alias=False)
    except ValidationError as error:
        causes = "; ".join(f"{'.'.join(map(str, p['loc'])) or 'the whole'}: {p['msg']}" for p in error.errors())
        raise SaysoError(f"{asked.__name__}'s own validators refuse the answers {values}. {causes}") from error
    return TypedDecision(
        **{each.name: getattr(decision, each.name) for each in dataclasses.fields(decision)}, value=value
    )


def typed_or_error(asked: QuestionMap | type[BaseModel], outcome: Decision | SaysoError) -> Decision | SaysoError:
    try:
        return outcome if isinstance(outcome, SaysoError) else typed(asked, outcome)
    except SaysoError as error:
        return error


def _likeliest(answer: Answer, of: _Field) -> Any:
    if isinstance(answer, SetAnswer):
        return of.container(map(dict(zip(answer.probabilities, of.values, strict=True)).__getitem__, answer.set))
    p = [1 - answer.noul, answer.noul] if isinstance(answer, NoulAnswer) else list(answer.probabilities.values())
    return of.values[p.index(max(p))]


@lru_cache(256)
def _fields(model: type[BaseModel]) -> dict[str, _Field]:
    # A field may name a type that was defined after the model.
    model.model_rebuild(raise_errors=False)
    fields, problems = {}, []
    for name, info in model.model_fields.items():
        try:
            fields[name] = _field(name, info)
        except ValueError as error:
            message = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            problems.append(Problem(loc=[model.__name__, name], msg=message, type="not_a_question"))
    if problems or not fields:
        raise InvalidRequestError(problems or [Problem(loc=[model.__name__], msg="It has no fields", type="too_short")])
    return {
        name: _named(name, each) if any(_are_alike(each, other) for other in fields.values()) else each
        for name, each in fields.items()
    }


def _are_alike(one: _Field, other: _Field) -> bool:
    """Says whether two fields differ only in their names, which most models are not shown."""
    a, b = one.question, other.question
    if one is other or a.instructions != b.instructions:
        return False
    if not (isinstance(a, Choice | Set) and isinstance(b, Choice | Set) and a.type == b.type):
        return a == b
    if a.instructions:
        return a.criteria == b.criteria
    # Without instructions, a further option such as "unknown" does not say what else is asked.
    fewer, more = sorted(({(name.casefold(), str(text)) for name, text in c.criteria.items()} for c in (a, b)), key=len)
    return fewer == more or (len(fewer) > 1 and fewer <= more) or 2 * len(fewer & more) > len(more)


def _named(name: str, unnamed: _Field) -> _Field:
    words, question = name.replace("_", " "), unnamed.question
    instructions = words if question.instructions in (None, "", words) else f"{words}: {question.instructions}"
    return dataclasses.replace(unnamed, question=question.model_copy(update={"instructions": instructions}))


def _field(name: str, info: FieldInfo) -> _Field:
    # The statement `type Team = ...` wraps its type.
    kind: Any = info.annotation
    constraints, description = info.metadata, info.description
    while hasattr(kind, "__value__"):
        inner = FieldInfo.from_annotation(kind.__value__)
        kind, description = inner.annotation, description or inner.description
        constraints = [*constraints, *inner.metadata]
    # Most choices' options say what is asked. Any other question without a description has only its name for that.
    instructions = description or name.replace("_", " ")
    if kind is bool or (get_origin(kind) is Literal and list(map(type, get_args(kind))) == [bool, bool]):
        return _Field(Noul(instructions=instructions), [False, True])
    if kind is int:
        levels = _levels(constraints)
        return _Field(Score(instructions=instructions, criteria=list(map(str, levels))), list(levels))
    if get_origin(kind) in (list, set, frozenset) and get_args(kind):
        return _set_field(name, kind, description)
    is_enum = isinstance(kind, enum.EnumType) and not issubclass(kind, enum.Flag)
    if not is_enum and get_origin(kind) is not Literal:
        written = kind.__name__ if isinstance(kind, type) else kind
        raise _no_question(written)
    values = list(kind if is_enum else get_args(kind))
    options = {_option_name(each): member_docstring(each) if isinstance(each, enum.Enum) else None for each in values}
    if len(options) < len(values):
        raise ValueError("Two of its values are written alike, so they cannot be told apart")
    if is_enum and not description:
        description = own_docstring(kind) or description
    is_bare = all(map(_BARE_OPTION.fullmatch, options)) or {"yes", "no"} <= set(map(str.casefold, options))
    if is_bare and not description and not any(options.values()):
        description = instructions
    return _Field(Choice(instructions=description, criteria=options), values)


def _set_field(name: str, kind: Any, description: str | None) -> _Field:
    """Its options are those of the choice that one of its members would be."""
    try:
        member = _field(name, FieldInfo.from_annotation(get_args(kind)[0]))
    except RecursionError:
        raise _no_question(kind) from None
    if not isinstance(choice := member.question, Choice):
        raise _no_question(kind)
    question = Set(instructions=description or choice.instructions, criteria=choice.criteria)
    return _Field(question, member.values, get_origin(kind))


def _no_question(written: object) -> ValueError:
    return ValueError(
        f"{written} cannot be a question. Use a bool, an Enum, a Literal, or an int with both bounds. "
        "For a set, use a list or a set of an Enum or a Literal"
    )


def _option_name(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    return str(value)


def _levels(constraints: Sequence[object]) -> range:
    def given(name: str) -> list[float]:
        return [value for each in constraints if (value := getattr(each, name, None)) is not None]

    low = max([-math.inf, *given("ge"), *(bound + 1 for bound in given("gt"))])
    high = min([math.inf, *given("le"), *(bound - 1 for bound in given("lt"))])
    if math.isinf(low) or math.isinf(high):
        raise ValueError("An int needs both bounds to be a score, as in Field(ge=1, le=5)")
    step = math.lcm(*map(int, given("multiple_of")))
    levels = range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    if not 2 <= len(levels[: MAX_LEVELS + 1]) <= MAX_LEVELS:
        raise ValueError(f"A score has 2 to {MAX_LEVELS} levels, and these bounds are {low} to {high}")
    return levels
