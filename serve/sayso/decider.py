"""The library's entry point: one model in this process, without Ray."""

import asyncio
import atexit
import copy
import dataclasses
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Self, TypeVar

from sayso.core.answers import Decision, answers, decision_of
from sayso.core.decision import Content, Provenance, Request, Result
from sayso.core.image_sources import ImageSource, read_sources
from sayso.core.questions import Choice, Noul, Query, Score, about_each, validate
from sayso.errors import InvalidRequestError, OverloadedError, Problem, SaysoError
from sayso.settings import DeciderSettings

T = TypeVar("T")
Questions = Mapping[str, Noul | Choice | Score | Mapping[str, Any]]
Images = Sequence[ImageSource] | Mapping[str, ImageSource]
_CLOSED_EARLY = "This Decider was closed before it answered."


class Decider:
    """Loads a checkpoint and answers questions about states.

    `model` is a hub name, a folder or an s3:// URL. `settings` are the model settings of docs/settings.md, such as
    `engine`, `revision` and `dtype`. A call has no deadline unless `deadline_seconds` is given.
    One Decider serves any number of threads and event loops.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        from sayso.replica.replica import Replica
        from sayso.scheduler.limits import Limits

        parsed = DeciderSettings.parse({"model": os.fspath(model), **settings})
        self._deadline = parsed.deadline_seconds
        # Engines belong to one event loop, and callers come from any, or from none.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="sayso", daemon=True)
        self._thread.start()
        try:
            self._replica = asyncio.run_coroutine_threadsafe(Replica.load(parsed, Limits()), self._loop).result()
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise
        self._lock = threading.Lock()
        self._closed = False
        atexit.register(self.close)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    @property
    def provenance(self) -> Provenance:
        return self._replica.provenance

    def decide(self, state: Content, questions: Questions, *, images: Images = ()) -> Decision:
        """Answers every question, or raises. Questions are `Noul`, `Choice`, `Score` or their JSON.

        An image is a file's bytes, its path or a Pillow image. A list of them opens the state. In a map, each one's
        key is the placeholder that stands for it in the state or in a question.
        """
        return _wait_for(self._submit(state, questions, images))

    def decide_many(self, states: Iterable[Content], questions: Questions) -> list[Decision | SaysoError]:
        """Answers the same questions about each state, in order. A state that fails has its error in its place.

        It raises only if the questions are at fault. `deadline_seconds` is for the whole call.
        """
        # A set has no order, and a data frame would give the names of its columns.
        is_no_list = isinstance(states, str | bytes | Mapping | set | frozenset) or hasattr(states, "columns")
        if is_no_list or not isinstance(states, Iterable):
            raise InvalidRequestError([Problem(loc=["states"], msg="Input should be a list", type="list_type")])
        requests = copy.deepcopy(
            about_each(states, validate(Query, {"state": "", "questions": questions}).to_request())
        )
        return _wait_for(self._start(partial(self._decide_many, requests)))

    async def adecide(self, state: Content, questions: Questions, *, images: Images = ()) -> Decision:
        """`decide` for asyncio. Concurrent calls are batched; cancelling one drops its work."""
        try:
            return await asyncio.wrap_future(self._submit(state, questions, images))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise SaysoError(_CLOSED_EARLY) from None

    def _submit(self, state: Content, questions: Questions, images: Images) -> Future[Decision]:
        # Another thread reads the request later, and meanwhile the caller may change its state, so it is copied.
        request = copy.deepcopy(validate(Query, {"state": state, "questions": questions}).to_request())
        return self._start(partial(self._decide, request, copy.copy(images)))

    def _start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if self._closed:
                raise SaysoError("This Decider is closed.")
            return asyncio.run_coroutine_threadsafe(work(), self._loop)

    async def _decide_many(self, requests: list[Request | SaysoError]) -> list[Decision | SaysoError]:
        asked = [request for request in requests if isinstance(request, Request)]
        found = await self._replica.decide_many(asked, self._deadline) if asked else []
        decided = (self._decision(r, o) if isinstance(o, Result) else o for r, o in zip(asked, found, strict=True))
        return [next(decided) if isinstance(request, Request) else request for request in requests]

    def _decision(self, request: Request, result: Result) -> Decision:
        return decision_of(self.provenance.model, request, result, answers(request, result))

    async def _decide(self, request: Request, images: Images) -> Decision:
        if not isinstance(images, list | tuple | Mapping | None) or images:
            files = await asyncio.to_thread(read_sources, images, self.provenance.max_images)
            request = dataclasses.replace(request, images=files)
        return self._decision(request, await self._result(request))

    async def _result(self, request: Request) -> Result:
        try:
            async with asyncio.timeout(self._deadline):
                return await self._replica.decide(request)
        except TimeoutError:
            raise OverloadedError(f"There was no answer within deadline_seconds, {self._deadline:g}.") from None

    def close(self) -> None:
        """Frees the model and ends the engine's processes."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        atexit.unregister(self.close)
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _stop(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


async def read_features(decider: Decider, request: Request) -> Sequence[float]:
    """Returns what a learned fit reads of a request's state. It is for `sayso learn`, and is not public."""
    request = dataclasses.replace(request, questions=(), wants_features=True)
    return (await asyncio.wrap_future(decider._start(partial(decider._result, request)))).features


def _wait_for(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise SaysoError(_CLOSED_EARLY) from None
    finally:
        future.cancel()
