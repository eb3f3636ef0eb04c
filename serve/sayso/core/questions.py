"""Questions as callers write them, and their validation into the internal request."""

import json
import pickle
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from sayso.core.decision import (
    MAX_LEARNED_OPTIONS,
    MAX_LEVELS,
    MAX_OPTIONS,
    MAX_QUESTIONS,
    QUESTION_TYPES,
    SET_CUT,
    Content,
    Question,
    Request,
    own_copy,
)
from sayso.core.memo import Memo
from sayso.core.misspelling import STORED, refusal, refuse_lookalikes
from sayso.errors import InvalidRequestError, Problem, SaysoError

MAX_NESTING = 64
MAX_PROBLEMS = 20
TOO_DEEP = f"JSON may nest at most {MAX_NESTING} levels deep"


def _unicode(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise refusal("string_unicode", "Text must be valid Unicode; this has a lone surrogate") from None
    return text


def nesting(value: object, most: int = MAX_NESTING) -> int:
    """Returns how deep objects and arrays nest, counted no further than one past `most`."""
    depth, level = 0, [value]
    while depth <= most:
        # Each counts once, so that a Python object that contains itself cannot multiply.
        containers = {id(v): v for v in level if isinstance(v, (dict, list, tuple))}
        if not containers:
            break
        depth += 1
        level = [v for c in containers.values() for v in (c.values() if isinstance(c, dict) else c)]
    return depth


def _content(value: object) -> Content:
    if isinstance(value, str):
        return _unicode(value)
    if not isinstance(value, (dict, list)):
        raise refusal("content_type", "Input should be a string, an object or an array")
    if nesting(value) > MAX_NESTING:
        raise refusal("too_deep", TOO_DEEP)
    try:
        _unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except PydanticCustomError:
        raise
    except (TypeError, ValueError):
        raise refusal("json_value", "Input should hold only JSON values, with finite numbers") from None
    return value


CheckedContent = Annotated[Content, PlainValidator(_content, json_schema_input_type=Content)]
# One of many states is checked later, so that a bad one fails alone.
UncheckedState = Annotated[Any, WithJsonSchema({"type": ["string", "object", "array"]})]
Text = Annotated[str, AfterValidator(_unicode)]


class _Strict(BaseModel):
    """A misspelt argument is an error in Python. In JSON, `validate` ignores unknown fields, as the API must."""

    model_config = ConfigDict(
        frozen=True, hide_input_in_errors=True, extra="forbid", json_schema_extra={"additionalProperties": True}
    )


class _Question(_Strict):
    instructions: CheckedContent | None = Field(None, description="What to decide.")

    _lookalikes = refuse_lookalikes(
        instructions=("question", "prompt", "description", "text"), criteria=("options", "choices", "true", "false")
    )


class NoulCriteria(_Strict):
    true: CheckedContent | None = Field(None, description="What counts as yes.")
    false: CheckedContent | None = Field(None, description="What counts as no.")


class Noul(_Question):
    """A yes/no question."""

    type: Literal["noul"] = "noul"
    criteria: NoulCriteria | None = None

    @field_validator("criteria", mode="before")
    @classmethod
    def _sides(cls, criteria: object, info: ValidationInfo) -> object:
        shape = 'A noul\'s criteria should be like {"true": "...", "false": "..."}'
        if not isinstance(criteria, Mapping | NoulCriteria | None):
            raise refusal("dict_type", shape)
        if isinstance(criteria, Mapping) and info.context != STORED:
            # Ignoring a key such as "False" or "no" would silently change the question.
            for key in criteria:
                if key not in NoulCriteria.model_fields:
                    raise refusal("dict_type", f"{shape}, and cannot have {str(key)[:80]!r}")
        return criteria


def option_limit(kind: str, count: int) -> str:
    return (
        f"There can be 1 to {MAX_OPTIONS} options per {kind}; this one has {count}. "
        f"A {kind} with a learned fit may have {MAX_LEARNED_OPTIONS}"
    )


def _counted(kind: str, options: object) -> object:
    if not isinstance(options, Mapping):
        raise refusal("dict_type", f'A {kind}\'s options should be like {{"name": "description", "other": null}}')
    # Only a replica knows which questions are learned, so the lower limit is checked there.
    if not 1 <= len(options) <= MAX_LEARNED_OPTIONS:
        raise refusal("too_long" if options else "too_short", option_limit(kind, len(options)))
    return options


_Options = Annotated[
    dict[Text, CheckedContent | None],
    Field(
        description=f"Each option's name and its description or null. Over {MAX_OPTIONS} need a learned fit.",
        json_schema_extra={"minProperties": 1, "maxProperties": MAX_LEARNED_OPTIONS},
    ),
]


class Choice(_Question):
    """A choice among named options."""

    type: Literal["choice"] = "choice"
    criteria: _Options

    @field_validator("criteria", mode="before")
    @classmethod
    def _count(cls, options: object) -> object:
        return _counted("choice", options)


class Set(_Question):
    """Which of the named options apply: none, one or several."""

    type: Literal["set"] = "set"
    criteria: _Options

    @field_validator("criteria", mode="before")
    @classmethod
    def _count(cls, options: object) -> object:
        return _counted("set", options)

    @model_validator(mode="before")
    @classmethod
    def _from_vllm_srun(cls, sent: Any) -> Any:
        """vllm-srun also takes the options as a list, and has two fields that would change the answer."""
        if not isinstance(sent, Mapping):
            return sent
        if sent.get("threshold") not in (None, SET_CUT):
            advice = f"a set has the options over {SET_CUT}, and any other cut can be made in its probabilities"
            raise refusal("unknown_field", f"The field 'threshold' would be ignored; {advice}")
        if sent.get("over") is not None:
            raise refusal("unknown_field", "The field 'over' would be ignored; a set is about the whole state")
        if (labels := sent.get("labels")) is None:
            return sent
        try:
            options = {label["key"]: label.get("description") for label in labels}
        except (TypeError, KeyError):
            options = {}
        if not options or len(options) < len(labels) or sent.get("criteria"):
            shape = '[{"key": "name", "description": "..."}], each with its own key, in place of criteria'
            raise refusal("list_type", f"A set's labels should be like {shape}")
        return {key: value for key, value in sent.items() if key != "labels"} | {"criteria": options}


class Score(_Question):
    """A rating on ordered levels."""

    type: Literal["score"] = "score"
    criteria: list[CheckedContent] = Field(
        description="The levels, lowest first.", json_schema_extra={"minItems": 1, "maxItems": MAX_LEVELS}
    )

    @field_validator("criteria", mode="before")
    @classmethod
    def _count(cls, levels: object) -> object:
        if not isinstance(levels, (list, tuple)):
            raise refusal("list_type", "A score's levels should be an array, lowest first")
        if not 1 <= len(levels) <= MAX_LEVELS:
            # Evaluation harnesses look for these words, which are Jev's. One level is still accepted.
            raise refusal(
                "too_long" if levels else "too_short",
                f"This has {len(levels)} levels, but a score takes 2 to {MAX_LEVELS} levels",
            )
        return levels


def _known_type(question: object) -> object:
    # Pydantic's own message would echo whatever was sent as the type.
    if isinstance(question, Mapping) and (kind := question.get("type")) not in QUESTION_TYPES:
        what = "The type 'box' is not supported" if kind == "box" else "Unknown question type"
        what = "The question has no type" if kind is None else what
        raise refusal("union_tag_invalid", f"{what}; use 'noul', 'choice', 'score' or 'set'")
    return question


def _few_enough(questions: object) -> object:
    # Pydantic's own limit would validate them all first.
    if isinstance(questions, Mapping | list) and len(questions) > MAX_QUESTIONS:
        raise refusal("too_long", f"A request has at most {MAX_QUESTIONS} questions; this one has {len(questions)}")
    return questions


WrittenQuestion = Noul | Choice | Score | Set
AnyQuestion = Annotated[WrittenQuestion, Field(discriminator="type"), BeforeValidator(_known_type)]
FEW_ENOUGH = BeforeValidator(_few_enough)
_QuestionT = TypeVar("_QuestionT")
_ByName = Annotated[
    dict[Text, _QuestionT],
    Field(min_length=1),
    FEW_ENOUGH,
    Field(description="Questions, by names you choose.", json_schema_extra={"maxProperties": MAX_QUESTIONS}),
]


def _name_or_question(question: object, check: ValidatorFunctionWrapHandler) -> Any:
    # A union would report every problem of a question twice, once for each of its sides.
    return _unicode(question) if isinstance(question, str) and question else check(question)


_SavedName = Annotated[str, Field(min_length=1, description="The name of a saved question.")]
Questions = _ByName[AnyQuestion]
QuestionsOrNames = _ByName[
    Annotated[AnyQuestion, WrapValidator(_name_or_question, json_schema_input_type=AnyQuestion | _SavedName)]
]
_QUESTIONS_OR_NAMES: TypeAdapter[dict[str, Any]] = TypeAdapter(QuestionsOrNames)
# Its sizes are those of the questions' pickles. As objects they take several times as much.
_PARSED = Memo[Question](2**22)


def _parsed(questions: Any, info: ValidationInfo) -> tuple[Question, ...]:
    """Checks only the questions that are new. A server's context is the tenant, because tenants share no cache."""
    if not isinstance(questions, Mapping) or not 1 <= len(questions) <= MAX_QUESTIONS:
        return to_questions(_QUESTIONS_OR_NAMES.validate_python(questions))
    keys = {name: question_key((info.context, name, question)) for name, question in questions.items()}
    found = {name: _PARSED.get(key) for name, key in keys.items()}
    new = {}
    for name, known in found.items():
        if known:
            # A question that comes again is worth hashing here, once, and the hash then travels to the replicas.
            _ = known.sha256
        else:
            new[name] = questions[name]
    if new:
        checked = _QUESTIONS_OR_NAMES.validate_python(new, extra="ignore", context=info.context)
        for name, question in zip(new, to_questions(checked), strict=True):
            found[name] = question
            if key := keys[name]:
                _PARSED.add(key, question, len(key))
    return tuple(filter(None, found.values()))


def question_key(value: object) -> bytes | None:
    """Unlike equality, a pickle tells apart the orders of keys, and 1 from 1.0 and True. It is never loaded."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None


ParsedQuestions = Annotated[
    tuple[Question, ...],
    PlainValidator(_parsed, json_schema_input_type=QuestionsOrNames),
    PlainSerializer(lambda questions: {question.name: question.sent() for question in questions}),
]


class _Parsed(BaseModel):
    questions: ParsedQuestions


def parse_questions(questions: object) -> tuple[Question, ...]:
    """Takes a map from names to a `Noul`, a `Choice`, a `Score`, a `Set`, their JSON, or a saved question's name."""
    return validate(_Parsed, {"questions": questions}).questions


class StateOnly(BaseModel):
    state: CheckedContent = Field(description="What the questions are about: text or JSON.")


class Query(StateOnly):
    """A state and the questions about it, each in its full wording."""

    questions: Questions

    def to_request(self, cache_key: str | None = None) -> Request:
        return Request(self.state, to_questions(self.questions), cache_key)


def to_questions(questions: Mapping[str, WrittenQuestion | str]) -> tuple[Question, ...]:
    """The results share nothing with the caller's objects, which may change afterwards."""
    return tuple(
        Question.by_name(name, q)
        if isinstance(q, str)
        else Question(name, q.type, own_copy(q.instructions), _options(q))
        for name, q in questions.items()
    )


def about_each(states: Iterable[object], request: Request) -> list[Request | SaysoError]:
    """Returns `request` once for each state. A state that is not valid has an error in its place."""
    requests: list[Request | SaysoError] = []
    for index, state in enumerate(states):
        try:
            requests.append(request.changed(state=_content(state)))
        except PydanticCustomError as error:
            requests.append(InvalidRequestError([Problem(loc=["states", index], msg=error.message(), type=error.type)]))
    return requests


def _options(question: WrittenQuestion) -> dict[str, Content | None]:
    if isinstance(question, (Choice, Set)):
        return {name: own_copy(description) for name, description in question.criteria.items()}
    if isinstance(question, Score):
        return {str(index): own_copy(level) for index, level in enumerate(question.criteria)}
    if not (criteria := question.criteria):
        return {"false": None, "true": None}
    return {"false": own_copy(criteria.false), "true": own_copy(criteria.true)}


QueryT = TypeVar("QueryT", bound=BaseModel)


def validate(
    schema: type[QueryT], data: Any, *, extra: Literal["ignore", "forbid"] = "ignore", context: str | None = None
) -> QueryT:
    """Checks `data` against a query's schema. The error does not echo the input."""
    if not isinstance(data, Mapping):
        needed = " and ".join(name for name, field in schema.model_fields.items() if field.is_required())
        message = f"Input should be an object with {needed}"
        raise InvalidRequestError([Problem(loc=[], msg=message, type="model_type")])
    try:
        return schema.model_validate(data, extra=extra, context=context)
    except ValidationError as error:
        found = error.errors(include_url=False, include_context=False, include_input=False)
        problems = [Problem(loc=list(p["loc"]), msg=p["msg"], type=p["type"]) for p in found[:MAX_PROBLEMS]]
        raise InvalidRequestError(problems) from None
