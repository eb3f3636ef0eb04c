"""The methods that a `Decider` and a `Client` share, so that a program can change from one to the other."""

import asyncio
import atexit
import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self, overload

from pydantic import BaseModel

from sayso.client.background import BackgroundLoop
from sayso.core.answers import Decision
from sayso.core.decision import Content, Provenance, Request
from sayso.core.image_sources import ImageSource
from sayso.core.questions import Query, about_each, validate
from sayso.core.typed import ModelT, QuestionMap, TypedDecision, questions_of, typed, typed_or_error
from sayso.errors import InvalidRequestError, OverloadedError, Problem, SaysoError

Images = Sequence[ImageSource] | Mapping[str, ImageSource]


class BaseDecider(ABC):
    """It serves any number of threads and event loops. The abstract methods run on its own loop."""

    _background: BackgroundLoop
    _deadline: float | None

    @property
    @abstractmethod
    def provenance(self) -> Provenance: ...

    @abstractmethod
    async def _decide(self, request: Request, images: Images) -> Decision: ...

    @abstractmethod
    async def _decide_many(self, requests: list[Request | SaysoError]) -> list[Decision | SaysoError]: ...

    @abstractmethod
    async def _release(self) -> None: ...

    @asynccontextmanager
    async def _within_deadline(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._deadline):
                yield
        except TimeoutError:
            raise OverloadedError(f"There was no answer within deadline_seconds, {self._deadline:g}.") from None

    @overload
    def decide(self, state: Content, questions: type[ModelT], *, images: Images = ()) -> TypedDecision[ModelT]: ...
    @overload
    def decide(self, state: Content, questions: QuestionMap, *, images: Images = ()) -> Decision: ...
    def decide(self, state: Content, questions: QuestionMap | type[BaseModel], *, images: Images = ()) -> Decision:
        """Answers every question, or raises. Questions are `Noul`, `Choice`, `Score` or their JSON, by name.

        With a pydantic model in their place, each field is a question, and the decision's `value` is an instance.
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
        outcomes = self._background.run(partial(self._decide_many, _requests(states, questions)))
        return [typed_or_error(questions, outcome) for outcome in outcomes]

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
    return await asking._background.arun(partial(asking._decide_many, _requests(states, questions)))


def _request(state: Content, questions: QuestionMap | type[BaseModel]) -> Request:
    # Another thread reads the request later, and meanwhile the caller may change its state, so it is copied.
    return copy.deepcopy(validate(Query, {"state": state, "questions": questions_of(questions)}).to_request())


def _requests(states: Iterable[Content], questions: QuestionMap | type[BaseModel]) -> list[Request | SaysoError]:
    # A set has no order, and a data frame would give the names of its columns.
    is_no_list = isinstance(states, str | bytes | Mapping | set | frozenset) or hasattr(states, "columns")
    if is_no_list or not isinstance(states, Iterable):
        raise InvalidRequestError([Problem(loc=["states"], msg="Input should be a list", type="list_type")])
    return copy.deepcopy(about_each(states, _request("", questions)))
