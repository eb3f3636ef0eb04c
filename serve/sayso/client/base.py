"""The methods that a `Decider` and a `Client` share, so that a program can change from one to the other."""

import asyncio
import atexit
import copy
import itertools
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar, overload

from pydantic import BaseModel

from sayso.client.background import BackgroundLoop
from sayso.client.pacing import AHEAD, MAX_BATCH, Pace, all_or_none
from sayso.core.answers import Decision, Features
from sayso.core.decision import Content, Provenance, Request, as_text, own_copy
from sayso.core.image_sources import ImageSource
from sayso.core.questions import Noul, about_each, parse_questions, validate
from sayso.core.requests import StateRequest, SystemOneRequest
from sayso.core.saved import SavedQuestion
from sayso.core.typed import ModelT, QuestionMap, TypedDecision, questions_of, typed, typed_or_error
from sayso.errors import InvalidRequestError, Problem, SaysoError, SettingsError

T = TypeVar("T")
R = TypeVar("R")
Q = TypeVar("Q", bound=StateRequest)
Images = Sequence[ImageSource] | Mapping[str, ImageSource]
RowResult = Decision | Features | SaysoError
# The results so far, each under the `id` of its query.
Found = dict[int, RowResult]
_MAX_BATCH_ANSWERS = 1024
_MAX_BATCH_BYTES = 2**20


class BaseDecider(ABC):
    """Base class of Client and Decider. Safe to call from any thread or event loop.

    The abstract methods run on its own loop.
    """

    _background: BackgroundLoop

    @property
    @abstractmethod
    def provenance(self) -> Provenance: ...

    @abstractmethod
    def questions(self) -> list[SavedQuestion]:
        """Lists the saved questions, which a request may ask by name: `decide(state, {"topic": "intent"})`."""

    @abstractmethod
    async def _decide(self, query: SystemOneRequest, images: Images) -> Decision: ...

    @abstractmethod
    async def _decide_many(self, requests: list[Request]) -> list[Decision | SaysoError]: ...

    @abstractmethod
    async def _alone(self, query: StateRequest, pace: Pace) -> RowResult:
        """Returns features if there are no questions. It returns an error that is this row's, and raises any other."""

    @abstractmethod
    async def _together(self, queries: list[StateRequest], pace: Pace) -> Found:
        """Answers queries that differ only in their states. It never retries or blames, and leaves out what fails."""

    @abstractmethod
    async def _release(self) -> None: ...

    async def _answer(
        self, queries: list[StateRequest], pace: Pace, found: Found, alone: Callable[..., Awaitable[RowResult]]
    ) -> list[RowResult]:
        """Asks in batches, and then `alone` for each row that is left. If it raises, `found` has what was answered."""

        async def ask_alone(query: StateRequest) -> None:
            found[id(query)] = await alone(query, pace)

        async def ask(batch: list[StateRequest]) -> None:
            found.update(await self._together(batch, pace) if len(batch) > 1 else {})
            await all_or_none(ask_alone(query) for query in batch if id(query) not in found)

        await all_or_none(map(ask, _batches(queries)))
        return [found[id(query)] for query in queries]

    @overload
    def decide(self, state: Content, questions: type[ModelT], *, images: Images = ()) -> TypedDecision[ModelT]: ...
    @overload
    def decide(self, state: Content, questions: QuestionMap, *, images: Images = ()) -> Decision: ...
    def decide(self, state: Content, questions: QuestionMap | type[BaseModel], *, images: Images = ()) -> Decision:
        """Answers every question, or raises. Questions are `Noul`, `Choice`, `Score`, `Set` or their JSON, by name.

        A string stands for the saved question of that name.
        With a pydantic model in place of the questions, each field is one, and the decision's `value` is an instance.
        An image is a file's bytes, its path or a Pillow image. A list of them opens the state. In a map, each one's
        key is the placeholder that stands for it in the state or in a question.
        """
        work = partial(self._decide, _query(state, questions), copy.copy(images))
        return typed(questions, self._background.run(work))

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
        work = partial(self._decide, _query(state, questions), copy.copy(images))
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
        ahead = 0
        try:
            while True:
                while ahead < AHEAD * pace.limit and (some := list(itertools.islice(queries, pace.batch_size))):
                    answer = partial(self._answer, pace=pace, found={}, alone=self._alone)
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
    return decider._background.run(partial(decider._decide, query, ()))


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


def _checked(schema: type[Q], body: Mapping[str, Any]) -> Q | SaysoError:
    """The query gets its own state, because another thread reads that later."""
    try:
        query = validate(schema, body)
    except InvalidRequestError as error:
        return error
    query.state = own_copy(query.state)
    return query


def _query(state: Content, questions: QuestionMap | type[BaseModel]) -> SystemOneRequest:
    if isinstance(
        query := _checked(SystemOneRequest, {"state": state, "questions": questions_of(questions)}), SaysoError
    ):
        raise query
    return query


def _requests(states: Iterable[Content], questions: QuestionMap | type[BaseModel]) -> list[Request | SaysoError]:
    # A set has no order, and a data frame would give the names of its columns.
    is_no_list = isinstance(states, str | bytes | Mapping | set | frozenset) or hasattr(states, "columns")
    if is_no_list or not isinstance(states, Iterable):
        raise InvalidRequestError([Problem(loc=["states"], msg="Input should be a list", type="list_type")])
    requests = about_each(states, Request("", parse_questions(questions_of(questions)), in_batch=True))
    return [each if isinstance(each, SaysoError) else each.changed(state=own_copy(each.state)) for each in requests]


def _batches(queries: Sequence[StateRequest]) -> Iterator[list[StateRequest]]:
    """Groups the queries that have the same model and questions, and nothing else but a state."""
    groups: dict[Hashable, list[StateRequest]] = defaultdict(list)
    for query in queries:
        has_more = query.images or query.assets or query.prompt_cache_key
        questions = ((each.name, each.saved, each.sha256) for each in query.asked)
        groups[id(query) if has_more else (query.model, *questions)].append(query)
    for group in groups.values():
        batch, size = list[StateRequest](), 0
        for query in group:
            batch.append(query)
            size += len(as_text(query.state).encode())
            answers = len(batch) * len(query.asked)
            if len(batch) == MAX_BATCH or size > _MAX_BATCH_BYTES or answers >= _MAX_BATCH_ANSWERS:
                yield batch
                batch, size = [], 0
        yield batch
