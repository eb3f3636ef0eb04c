"""A request in OpenAI's Decisions dialect, and its translation."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from sayso.core import decision
from sayso.core.decision import MAX_LEARNED_OPTIONS, MAX_LEVELS, Content, Question, as_text
from sayso.core.memo import Memo
from sayso.core.misspelling import refuse_lookalikes
from sayso.core.questions import FEW_ENOUGH, CheckedContent, Text, question_key
from sayso.errors import UnsupportedRequestError
from sayso.server.body.image_urls import ImageCollector


class TextPart(BaseModel):
    type: Literal["input_text", "output_text"]
    text: Text


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: Text


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str


class JsonPart(BaseModel):
    type: Literal["input_json"]
    data: CheckedContent


def _tagged(*tags: str, default: str | None = None) -> BeforeValidator:
    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        # Pydantic's own message would echo whatever was sent as the type.
        if (tag := value.get("type", default)) not in tags:
            raise ValueError(f"type should be one of {', '.join(tags)}")
        return value | {"type": tag}

    return BeforeValidator(check)


def _or_text(item: Any, field: str, **fixed: str) -> BeforeValidator:
    """Lets a string stand for a list of one `item`, which has the string in `field`."""
    return BeforeValidator(
        lambda value: [{**fixed, field: value}] if isinstance(value, str) else value,
        json_schema_input_type=str | list[item],
    )


Part = Annotated[
    TextPart | RefusalPart | ImagePart | JsonPart,
    Field(discriminator="type"),
    _tagged("input_text", "output_text", "refusal", "input_image", "input_json"),
]
Parts = Annotated[list[Part], Field(fail_fast=True), _or_text(Part, "text", type="input_text")]


class InputMessage(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    _lookalikes = refuse_lookalikes(tool_calls=())


class ToolCall(BaseModel):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Text
    name: Text
    namespace: Text | None = None
    arguments: Text | None = None
    input: Text | None = None

    _lookalikes = refuse_lookalikes(arguments=("args",), input=())


class ToolOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text
    output: Parts


Item = Annotated[
    InputMessage | ToolCall | ToolOutput,
    Field(discriminator="type"),
    _tagged(
        "message",
        "function_call",
        "custom_tool_call",
        "function_call_output",
        "custom_tool_call_output",
        default="message",
    ),
]
Items = Annotated[list[Item], Field(fail_fast=True), _or_text(Item, "content", role="user")]


class _Asked(BaseModel):
    name: Text | None = None
    instructions: Parts

    # It is kept once it is known, unless the instructions have images. Those have new placeholders in each request.
    _translation: Question | None = None


class PredicateQuestion(_Asked):
    type: Literal["predicate"]

    _lookalikes = refuse_lookalikes(criteria=(), choices=(), levels=())


class ChoiceOption(BaseModel):
    value: StrictBool | Text
    description: Text | None = None

    _lookalikes = refuse_lookalikes(description=())


class ChoiceQuestion(_Asked):
    type: Literal["choice"]
    choices: list[ChoiceOption] = Field(min_length=1, max_length=MAX_LEARNED_OPTIONS)


class ScoreLevel(BaseModel):
    label: Text
    description: Text | None = None

    _lookalikes = refuse_lookalikes(description=())


class ScoreQuestion(_Asked):
    type: Literal["score"]
    levels: list[ScoreLevel] = Field(min_length=1, max_length=MAX_LEVELS)


Asked = PredicateQuestion | ChoiceQuestion | ScoreQuestion
_CHECKED = Memo[Asked](2**21)


def _checked_once(question: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    if not (asked := _CHECKED.get(key := question_key((info.context, question)))):
        asked = check(question)
        if key:
            _CHECKED.add(key, asked, len(key))
    return asked


class DecisionsRequest(BaseModel):
    """Unknown fields are ignored. A body with `state` in place of `input` is answered as at /v1/systemone."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"input": "The jug broke.", "questions": [{"type": "predicate", "instructions": "Damaged?"}]}]
        }
    )

    model: Text | None = None
    input: Items
    questions: Annotated[
        list[
            Annotated[
                Asked,
                Field(discriminator="type"),
                _tagged("predicate", "choice", "score"),
                WrapValidator(_checked_once),
            ]
        ],
        Field(min_length=1),
        FEW_ENOUGH,
    ]
    prompt_cache_key: Text | None = None

    _lookalikes = refuse_lookalikes(images=(), assets=(), videos=(), audio=(), instructions=())

    async def to_request(self, collector: ImageCollector) -> decision.Request:
        state = _state(self.input, collector)
        questions = tuple(_question(asked, index, collector) for index, asked in enumerate(self.questions))
        return decision.Request(state, questions, self.prompt_cache_key, await collector.read())


def _content(parts: Sequence[Part], collector: ImageCollector) -> Content:
    def read(part: Part) -> Content:
        if isinstance(part, ImagePart):
            return collector.place(part.image_url)
        return part.data if isinstance(part, JsonPart) else part.text if isinstance(part, TextPart) else part.refusal

    return read(parts[0]) if len(parts) == 1 else "\n".join(as_text(read(part)) for part in parts)


def _state(items: Sequence[Item], collector: ImageCollector) -> Content:
    """Returns the content of a lone user message, or else a transcript in JSON."""
    if len(items) == 1 and isinstance(only := items[0], InputMessage) and only.role == "user":
        return _content(only.content, collector)
    transcript: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, InputMessage):
            transcript.append({"role": item.role, "content": _content(item.content, collector)})
        elif isinstance(item, ToolOutput):
            transcript.append({"type": item.type, "call_id": item.call_id, "output": _content(item.output, collector)})
        else:
            transcript.append(item.model_dump(exclude_none=True))
    return transcript


def _question(asked: Asked, index: int, collector: ImageCollector) -> Question:
    name = asked.name or f"questions[{index}]"
    if any(isinstance(part, ImagePart) for part in asked.instructions):
        return _translated(asked, name, collector)
    asked._translation = asked._translation or _translated(asked, name, collector)
    return asked._translation.named(name)


def _translated(asked: Asked, name: str, collector: ImageCollector) -> Question:
    instructions = _content(asked.instructions, collector)
    if isinstance(asked, PredicateQuestion):
        return Question(name, "noul", instructions, {"false": None, "true": None})
    if isinstance(asked, ScoreQuestion):
        levels = (f"{x.label}: {x.description}" if x.description else x.label for x in asked.levels)
        return Question(name, "score", instructions, {str(at): level for at, level in enumerate(levels)})
    values = [choice.value for choice in asked.choices]
    names = [value if isinstance(value, str) else json.dumps(value) for value in values]
    if len(set(names)) < len(names):
        # The string "true" and the boolean are two choices, and the model must see them apart.
        names = [json.dumps(value, ensure_ascii=False) for value in values]
    if len(set(names)) < len(names):
        raise UnsupportedRequestError(f"Question {name!r} has one choice twice.")
    return Question(name, "choice", instructions, dict(zip(names, (c.description for c in asked.choices), strict=True)))
