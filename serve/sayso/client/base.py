"""The methods that a `Decider` and a `Client` share, so that a program can change from one to the other."""

import asyncio
import atexit
import copy
import dataclasses
import itertools
import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self, TypeVar, cast, overload

from pydantic import BaseModel

from sayso.client.background import BackgroundLoop
from sayso.client.pacing import AHEAD, Pace, all_or_none
from sayso.core.answers import Decision, Features
from sayso.core.decision import Content, Provenance, Request
from sayso.core.image_sources import ImageSource
from sayso.core.questions import Noul, StateOnly, about_each, parse_questions, validate
from sayso.core.requests import StateRequest, SystemOneRequest
from sayso.core.saved import SavedQuestion
from sayso.core.typed import ModelT, QuestionMap, TypedDecision, questions_of, typed, typed_or_error
from sayso.errors import DeadlineError, InvalidRequestError, Problem, SaysoError, SettingsError

T = TypeVar("T")
R = TypeVar("R")
Images = Sequence[ImageSource] | Mapping[str, ImageSource]
RowResult = Decision | Features | SaysoError


class BaseDecider(ABC):
    """Base class of Client and Decider. Safe to call from any thread or event loop.

    The abstract methods run on its own loop.
    """

    _background: BackgroundLoop
    _deadline: float | None

    @property
    @abstractmethod
    def provenance(self) -> Provenance: ...

    @abstractmethod
    def questions(self) -> list[SavedQuestion]:
        """Lists the saved questions, which a request may ask by name: `decide(state, {"topic": "intent"})`."""

    @abstractmethod
    async def _decide(self, request: Request, images: Images) -> Decision: ...

    @abstractmethod
    async def _decide_many(self, requests: list[Request]) -> list[Decision | SaysoError]: ...

    @abstractmethod
    async def _answer(self, query: StateRequest, pace: Pace) -> RowResult:
        """Returns features if there are no questions. It returns an error that is this row's, and raises any other."""

    async def _answer_some(self, queries: list[StateRequest], pace: Pace) -> list[RowResult]:
        return await all_or_none(self._answer(query, pace) for query in queries)

    @abstractmethod
    async def _release(self) -> None: ...

    @asynccontextmanager
    async def _within_deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._deadline):
                yield
        except TimeoutError:
            raise DeadlineError(f"There was no answer within deadline_seconds, {self._deadline:g}.") from None

    @overload
    def decide(self, state: Content, questions: type[ModelT], *, images: Images = ()) -> TypedDecision[ModelT]: ...
    @overload
    def decide(self, state: Content, questions: QuestionMap, *, images: Images = ()) -> Decision: ...
    def decide(self, state: Content, questions: QuestionMap | type[BaseModel], *, images: Images = ()) -> Decision:
        """Answers every question, or raises. Questions are `Noul`, `Choice`, `Score` or their JSON, by name.

        A string stands for the saved question of that name.
        With a pydantic model in place of the questions, each field is one, and the decision's `value` is an instance.
        An image is a file's bytes, its path or a Pillow image. A list of them opens the state. In a map, each one's
        key is the placeholder that stands for it in the state or in a question.
        """
        return typed(
            questions, self._background.run(partial(self._decide, _request(state, questions), copy.copy(images)))
        )

    @overload
    async def adecide(
        self, state: Content, questions: type[ModelT], *, images: Images = ()
    ) -> TypedDecision[ModelT]: ...
    @overload
    async def adecide(self, state: Content, questions: QuestionMap, *, images: Images = ()) -> Decision: ...
    async def adecide(
        self, state: Content, questions: QuestionMap | type[BaseModel], *, images: Images = ()
    ) -> Decision:
        """`decide` for asyncio. Concurrent calls are batched; cancelling one drops its work."""
        work = partial(self._decide, _request(state, questions), copy.copy(images))
        return typed(questions, await self._background.arun(work))

    @overload
    def decide_many(
        self, states: Iterable[Content], questions: type[ModelT]
    ) -> list[TypedDecision[ModelT] | SaysoError]: ...
    @overload
    def decide_many(self, states: Iterable[Content], questions: QuestionMap) -> list[Decision | SaysoError]: ...
    def decide_many(self, states: Iterable[Content], questions: QuestionMap | type[BaseModel]) -> list[Any]:
        """Answers the same questions about each state, in order. A state that fails has its error in its place.

        It raises only if the questions are at fault. A Decider's `deadline_seconds` is for the whole call.
        """
        outcomes = self._background.run(partial(_except_errors, self._decide_many, _requests(states, questions)))
        return [typed_or_error(questions, outcome) for outcome in outcomes]

    def decide_each(
        self, requests: Iterable[Mapping[str, Any]], *, concurrency: int | None = None
    ) -> Generator[Decision | SaysoError, None, None]:
        """Answers any number of requests, in order and in bounded memory. Closing the generator drops its work.

        Each request has a `state`, its `questions`, and any `images` or `assets`, as in the HTTP API. `concurrency`
        limits the requests in flight, which otherwise grow until the replicas are full. An error for which one request
        is to blame is yielded in its place. Any other, such as a server that is gone, is raised.

            for decision in decider.decide_each({"state": line, "questions": questions} for line in file):
                ...
        """
        return self._in_order(SystemOneRequest, requests, concurrency)

    def features(
        self, states: Iterable[Mapping[str, Any]], *, concurrency: int | None = None
    ) -> Generator[Features | SaysoError, None, None]:
        """Yields what a learned fit reads of each state. It works as `decide_each` does, without questions.

        [found] = decider.features([{"state": "It arrived broken."}])
        """
        return self._in_order(StateRequest, states, concurrency)

    def _in_order(
        self, schema: type[StateRequest], bodies: Iterable[Mapping[str, Any]], concurrency: int | None
    ) -> Generator[Any, None, None]:
        """Reads `bodies` in the caller's thread, and hands them to the loop a few at a time."""
        if concurrency is not None and concurrency < 1:
            raise SettingsError("concurrency should be at least 1.")
        queries, pace = (_checked(schema, body) for body in bodies), Pace(concurrency)
        pending: deque[Future[list[RowResult]]] = deque()
        answer, ahead = partial(self._answer_some, pace=pace), 0
        try:
            while True:
                while ahead < AHEAD * pace.limit and (some := list(itertools.islice(queries, pace.batch_size))):
                    pending.append(self._background.submit(partial(_except_errors, answer, some)))
                    ahead += len(some)
                if not pending:
                    return
                ahead -= len(results := self._background.wait(pending.popleft()))
                yield from results
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        """Frees a Decider's model and ends its engine's processes, or closes a Client's connections."""
        atexit.unregister(self.close)
        self._background.close(self._release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


async def adecide_many(
    asking: BaseDecider, states: Iterable[Content], questions: QuestionMap
) -> list[Decision | SaysoError]:
    """`decide_many` for asyncio, where cancelling it drops its work. It is for `sayso mcp`, and is not public."""
    return await asking._background.arun(partial(_except_errors, asking._decide_many, _requests(states, questions)))


def decide_query(decider: BaseDecider, query: SystemOneRequest) -> Decision:
    """`decide` for a whole System One request. It is for `sayso ask`, and is not public."""
    if isinstance(result := decider._background.run(partial(decider._answer, query, Pace(1))), SaysoError):
        raise result
    return cast(Decision, result)


def probe(*, has_questions: bool) -> StateRequest:
    """Returns a request that a sound model answers, and that no cache has seen."""
    state = secrets.token_hex(8)
    if not has_questions:
        return StateRequest(state=state)
    return validate(SystemOneRequest, {"state": state, "questions": {"probe": Noul(instructions="Is it on?")}})


async def _except_errors(
    ask: Callable[[list[T]], Awaitable[list[R]]], rows: Sequence[T | SaysoError]
) -> list[R | SaysoError]:
    """Asks about the rows that are not errors already, and keeps each result in its place."""
    asked = [row for row in rows if not isinstance(row, SaysoError)]
    found = iter(await ask(asked) if asked else ())
    return [row if isinstance(row, SaysoError) else next(found) for row in rows]


def _checked(schema: type[StateRequest], body: Mapping[str, Any]) -> StateRequest | SaysoError:
    try:
        query = validate(schema, body)
    except InvalidRequestError as error:
        return error
    query.state = _own(query.state)
    return query


def _own(state: Content) -> Content:
    """Another thread reads a state later, and meanwhile the caller may change it."""
    return copy.deepcopy(state)


def _request(state: Content, questions: QuestionMap | type[BaseModel]) -> Request:
    return Request(_own(validate(StateOnly, {"state": state}).state), parse_questions(questions_of(questions)))


def _requests(states: Iterable[Content], questions: QuestionMap | type[BaseModel]) -> list[Request | SaysoError]:
    # A set has no order, and a data frame would give the names of its columns.
    is_no_list = isinstance(states, str | bytes | Mapping | set | frozenset) or hasattr(states, "columns")
    if is_no_list or not isinstance(states, Iterable):
        raise InvalidRequestError([Problem(loc=["states"], msg="Input should be a list", type="list_type")])
    # Its answers are not sent as one response, so their number needs no limit.
    requests = about_each(states, _request("", questions).changed(batch_size=1))
    return [each if isinstance(each, SaysoError) else _with_own_state(each) for each in requests]


def _with_own_state(request: Request) -> Request:
    return request if isinstance(request.state, str) else dataclasses.replace(request, state=_own(request.state))
