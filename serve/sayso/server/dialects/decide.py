"""JEV's dialect: `POST /v1/decide`, `GET /v1/decide/info` and `POST /v1/warm`."""

import time
from collections import Counter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from sayso.core import decision
from sayso.core.answers import Act, FitId, FitName, ModelName, Refer, verdict_fields
from sayso.core.decision import KINDS, MAX_LEARNED_OPTIONS, MAX_OPTIONS, Content, Question, as_text
from sayso.core.memo import Memo
from sayso.core.misspelling import refuse_lookalikes
from sayso.core.questions import CheckedContent, Text
from sayso.errors import InvalidRequestError, UnsupportedRequestError
from sayso.server.backend import Answered
from sayso.server.body.image_urls import ImageCollector
from sayso.server.body.reading import read_query
from sayso.server.errors import DecideErrorBody
from sayso.server.handler import RequestHandler, documented, reply
from sayso.server.observe import exchange

# This dialect has no set.
Kind = Literal["noul", "choice", "score"]
_FIXED_OPTIONS = {"noul": ["false", "true"], "score": list("012345")}
_PROTOCOLS = {"jev": "jev27-bare-v1", "bonsai": "jev27-bare-v1"}
# That protocol's head has labels for this many options.
_BARE_OPTIONS = 16
_QUESTIONS = Memo[Question](2**22)
_STATE = 'Text, an object, or a list of parts that are joined in order. A part {"image": URL} is an image.'
_Model = Annotated[Text | None, Field(description="A model, a route or an alias. It may be left out.")]


class DecideRequest(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"kind": "noul", "state": "The jug broke.", "question": "Is it damaged?"}]}
    )

    model: _Model = None
    kind: Kind
    state: CheckedContent = Field("", description=_STATE)
    question: Text
    options: Annotated[list[Text], Field(fail_fast=True)] | None = Field(
        None, description=f"For a choice: 2 to {MAX_OPTIONS}, or {MAX_LEARNED_OPTIONS} if it is learned, all different."
    )
    debug: bool = False
    # JEV's own server can reason, and read a wide choice in rounds. Ignoring these would answer another request.
    thinking: Literal["default", "off"] = "default"
    strategy: Literal["auto", "single"] = "auto"
    system2_only: Literal[False] | None = False

    _lookalikes = refuse_lookalikes(
        state=("input", "context", "text"),
        options=(),
        thinking=("think",),
        strategy=(),
        system2_only=(),
        images=(),
        assets=(),
        videos=(),
        audio=(),
        instructions=(),
        criteria=(),
    )


class WarmRequest(BaseModel):
    model: _Model = None
    state: CheckedContent = Field(description=_STATE)
    kinds: list[Kind] = Field(["noul"], min_length=1, fail_fast=True)

    _lookalikes = refuse_lookalikes(kinds=(), images=())


class Debug(BaseModel):
    logprobs: list[float]
    bias: list[float]
    temperature: float
    missing_from_topn: list[int] = Field(description="The tokens whose logprobs are estimates.")
    timings: dict[str, float]


class DecideUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class DecideResponse(BaseModel):
    kind: Kind
    options: list[str]
    probabilities: list[float]
    choice_index: int
    choice: str
    elapsed_seconds: float
    n_prompt_tokens: int = Field(description="The tokens that were computed.")
    n_cached: int = Field(description="The tokens that were reused.")
    model: str
    protocol: str
    usage: DecideUsage
    debug: Debug | None = None
    x_fit: FitName = None
    x_fit_id: FitId = None
    x_act: Act = None
    x_refer: Refer = None
    x_model: ModelName = None


class Defaults(BaseModel):
    strategy: Literal["single"] = "single"
    thinking: Literal["off"] = "off"


class Info(BaseModel):
    protocol: str
    model: str
    max_options: int
    native_choice_options: int = Field(description="The most options that the model's own head has labels for.")
    temperatures: dict[str, float] = Field(description="The checkpoint's own, by kind or as the terms of a formula.")
    defaults: Defaults = Defaults()


class Warmed(BaseModel):
    n_tokens: int
    n_cached: int


class WarmResponse(BaseModel):
    warmed: dict[Kind, Warmed]
    elapsed_seconds: float


def _state(state: Content, collector: ImageCollector) -> Content:
    return "".join(_part(part, collector) for part in state) if isinstance(state, list) else state


def _part(part: Any, collector: ImageCollector) -> str:
    """Returns the text of one part of a state. For an image, that is its placeholder."""
    if not isinstance(part, dict):
        return as_text(part)
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        return as_text(part["text"])
    if "image" not in part and part.get("type") != "image_url":
        return as_text(part)
    url = part.get("image", part.get("image_url"))
    url = url.get("url") if isinstance(url, dict) else url
    if not isinstance(url, str) or ("image" in part and part.keys() - {"image", "type"}):
        raise UnsupportedRequestError('An image in the state should be a part of its own, like {"image": "data:..."}.')
    return collector.place(url)


def _known_question(query: DecideRequest, http: Request) -> Question:
    """Tenants share no cache."""
    caller = exchange(http.scope).key
    key = caller and caller.tenant, query.kind, query.question, *(query.options or ())
    if not (question := _QUESTIONS.get(key)):
        question = _question(query.kind, query.question, query.options)
        _QUESTIONS.add(key, question, question.size)
    return question.named(question.name)


def _question(kind: Kind, text: str, options: list[str] | None) -> Question:
    if fixed := _FIXED_OPTIONS.get(kind):
        if options and options != fixed:
            raise UnsupportedRequestError(f"A {kind} has the options {', '.join(fixed)}. Leave options out.")
        return Question(kind, kind, text, {name: name if kind == "score" else None for name in fixed})
    if not options or not 2 <= len(options) <= MAX_LEARNED_OPTIONS:
        raise _wrong_count(len(options or ()))
    [(commonest, count)] = Counter(options).most_common(1)
    if count > 1:
        raise UnsupportedRequestError(f"The option {commonest[:80]!r} appears twice.")
    return Question(kind, kind, text, dict.fromkeys(options))


def _wrong_count(options: int) -> UnsupportedRequestError:
    return UnsupportedRequestError(
        f"A choice needs 2 to {MAX_OPTIONS} options; this one has {options}. "
        f"A choice with a learned fit may have {MAX_LEARNED_OPTIONS}."
    )


def _write(question: Question, answered: Answered, seconds: float, *, debug: bool) -> str:
    result, options = answered.result, list(question.options)
    [probabilities], usage = result.probabilities, result.usage
    best = probabilities.index(max(probabilities))
    response = DecideResponse(
        kind=question.kind,
        options=options,
        probabilities=probabilities,
        choice_index=best,
        choice=options[best],
        elapsed_seconds=seconds,
        n_prompt_tokens=usage.computed_tokens,
        n_cached=usage.cached_tokens,
        model=answered.model,
        protocol=_PROTOCOLS.get(result.format, result.format),
        usage=DecideUsage(prompt_tokens=usage.input_tokens, completion_tokens=1, total_tokens=usage.input_tokens + 1),
        **verdict_fields(result.verdicts[0]),
    )
    if debug:
        [readout], work = result.readouts, result.work
        response.debug = Debug(
            logprobs=readout.logprobs,
            bias=readout.bias,
            temperature=readout.temperature,
            missing_from_topn=list(readout.estimated_tokens),
            timings={"preparation_ms": 1000 * work.preparation_seconds, "engine_ms": 1000 * work.engine_seconds},
        )
    return response.model_dump_json(exclude_none=True)


def routes(handler: RequestHandler) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/v1/decide", summary="Answer one question", **documented(DecideRequest, DecideResponse, DecideErrorBody)
    )
    async def decide(http: Request) -> Response:
        began, collector = time.perf_counter(), handler.image_collector()
        query = await read_query(http, DecideRequest)
        handler.choose_route(http, query.model)
        question, state = _known_question(query, http), _state(query.state, collector)
        request = decision.Request(state, (question,), images=await collector.read(), with_readouts=query.debug)
        try:
            answered = await handler.decide(http, request)
        except InvalidRequestError:
            # A replica raises this only for a choice that is too wide, and names the place as System One does.
            raise _wrong_count(len(question.options)) from None
        return reply(answered, _write(question, answered, time.perf_counter() - began, debug=query.debug))

    @router.get(
        "/v1/decide/info", summary="Describe what /v1/decide takes", responses={503: {"model": DecideErrorBody}}
    )
    async def info(http: Request, model: str | None = None) -> Info:
        name = handler.choose_route(http, model).models[0]
        served = await handler.catalog.provenance(name)
        temperature = served.temperature
        return Info(
            protocol=_PROTOCOLS.get(served.format, served.format),
            model=name,
            max_options=served.max_options,
            native_choice_options=_BARE_OPTIONS if served.format in _PROTOCOLS else served.max_options,
            temperatures=temperature if isinstance(temperature, dict) else dict.fromkeys(KINDS, temperature),
        )

    @router.post(
        "/v1/warm",
        summary="Compute a state ahead of its questions",
        **documented(WarmRequest, WarmResponse, DecideErrorBody),
    )
    async def warm(http: Request) -> Response:
        began, collector = time.perf_counter(), handler.image_collector()
        query = await read_query(http, WarmRequest)
        handler.choose_route(http, query.model)
        kinds, state = list(dict.fromkeys(query.kinds)), _state(query.state, collector)
        questions = tuple(_question(kind, "?", ["a", "b"] if kind == "choice" else None) for kind in kinds)
        request = decision.Request(state, questions, images=await collector.read(), operation="warm")
        answered = await handler.decide(http, request)
        counts = zip(kinds, answered.result.warmed, strict=True)
        warmed = {kind: Warmed(n_tokens=tokens, n_cached=cached) for kind, (tokens, cached) in counts}
        return reply(
            answered, WarmResponse(warmed=warmed, elapsed_seconds=time.perf_counter() - began).model_dump_json()
        )

    return router
