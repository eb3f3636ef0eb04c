"""The decision tools, for an agent that speaks the Model Context Protocol."""

import asyncio
import dataclasses
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any

from mcp import types
from mcp.server.lowlevel import Server
from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from sayso.client.base import BaseDecider, adecide_many
from sayso.core import strict_json
from sayso.core.questions import QuestionsOrNames, StateOnly, UncheckedState, validate
from sayso.errors import InvalidRequestError, Problem, SaysoError, UnsupportedRequestError
from sayso.server.dialects.systemone import response_to

MAX_STATES = 256
# A state is not among these, because text that looks like JSON is still text.
_STRUCTURED = ("questions", "states", "images")
_QUESTIONS = (
    "questions maps a name of your choice to a question, or to the name of a saved one from list_questions. "
    '{"type": "noul", "instructions": "..."} is a yes/no question, and gives the probability of yes. '
    '{"type": "choice", "instructions": "...", "criteria": {"option": "its description or null"}} gives the likeliest '
    "option and each one's probability. "
    '{"type": "score", "instructions": "...", "criteria": ["lowest level", "highest level"]} gives the expected level, '
    "counting from 0. "
    '{"type": "set", "instructions": "...", "criteria": {"option": "its description or null"}} gives all the options '
    "that apply, and each one's own probability. "
    "If an answer has x_act, act on it alone only where that is true. Otherwise x_refer says why not."
)


class Decide(StateOnly):
    questions: QuestionsOrNames
    # A path is refused, so that an agent cannot make this process open files.
    images: list[Annotated[str, Field(pattern="^data:")]] = Field([], description="Images, as data URLs.")


class DecideMany(BaseModel):
    states: list[UncheckedState] = Field(min_length=1, max_length=MAX_STATES)
    questions: QuestionsOrNames


class NoArguments(BaseModel):
    pass


async def _decide(asking: BaseDecider, query: Decide) -> dict[str, Any]:
    return response_to(await asking.adecide(query.state, query.questions, images=query.images))


async def _decide_many(asking: BaseDecider, query: DecideMany) -> dict[str, Any]:
    outcomes = await adecide_many(asking, query.states, query.questions)
    return {"results": [{"error": str(o)} if isinstance(o, SaysoError) else response_to(o) for o in outcomes]}


async def _describe(asking: BaseDecider, _: NoArguments) -> dict[str, Any]:
    return dataclasses.asdict(await asyncio.to_thread(lambda: asking.provenance))


async def _list_questions(asking: BaseDecider, _: NoArguments) -> dict[str, Any]:
    return {"questions": [each.model_dump(exclude={"earlier"}) for each in await asyncio.to_thread(asking.questions)]}


@dataclass(frozen=True, slots=True)
class _Tool:
    arguments: type[BaseModel]
    run: Callable[[BaseDecider, Any], Awaitable[dict[str, Any]]]
    description: str


_TOOLS = {
    "decide": _Tool(
        Decide,
        _decide,
        "Answers typed questions about one state (a text or JSON) with probabilities. Put all of your questions about "
        f"a state in one call. {_QUESTIONS}",
    ),
    "decide_many": _Tool(
        DecideMany,
        _decide_many,
        f"Answers the same questions about each of up to {MAX_STATES} states, in order. A state that fails has an "
        f"error in its place. {_QUESTIONS}",
    ),
    "list_questions": _Tool(
        NoArguments,
        _list_questions,
        "Lists the saved questions, which were fitted on labelled examples, with their options and their scores.",
    ),
    "describe_model": _Tool(
        NoArguments,
        _describe,
        "Says which model answers, whether it is calibrated, its limits, and its fitted questions.",
    ),
}


def _decoded(arguments: dict[str, Any]) -> dict[str, Any]:
    """Agents may send an object or an array as JSON text, and null or no text for an argument that they leave out."""
    decoded = dict(arguments)
    for name in _STRUCTURED:
        if isinstance(text := arguments.get(name), str):
            try:
                decoded[name] = strict_json.parse(text.encode(errors="surrogatepass")) if text else None
            except InvalidRequestError as error:
                raise InvalidRequestError(
                    [Problem(loc=[name], msg=each["msg"], type=each["type"]) for each in error.problems]
                ) from None
    return {name: value for name, value in decoded.items() if value is not None}


def server_for(ready: Callable[[], Awaitable[BaseDecider]]) -> Server[Any]:
    """`ready` waits for the model. The tools are listed meanwhile, because a client's handshake would not wait."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        hints = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
        tools = [
            types.Tool(
                name=name, description=t.description, input_schema=t.arguments.model_json_schema(), annotations=hints
            )
            for name, t in _TOOLS.items()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            if not (tool := _TOOLS.get(call.name)):
                raise UnsupportedRequestError(f"Unknown tool. The tools are {', '.join(_TOOLS)}.")
            arguments = validate(tool.arguments, _decoded(call.arguments or {}), extra="forbid")
            found = to_jsonable_python(await tool.run(await ready(), arguments))
        except SaysoError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        text = json.dumps(found, ensure_ascii=False)
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=found)

    return Server("sayso", version=version("sayso"), on_list_tools=list_tools, on_call_tool=call_tool)
