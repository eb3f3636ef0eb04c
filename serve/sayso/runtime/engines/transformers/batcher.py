"""The embedded engine's one queue, for encoders and language models alike."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from sayso.errors import EngineError, one_line
from sayso.runtime.engines.base import Engine

Item = TypeVar("Item")
Result = TypeVar("Result")
Loaded = TypeVar("Loaded")


class Batcher(Engine, Generic[Item, Result]):
    """An engine that reads one batch at a time on a thread of its own. What arrives meanwhile joins later batches."""

    name = "transformers"

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-engine")
        # The event loop appends to it, and the engine's thread takes from it.
        self._arrived: deque[list[tuple[Item, asyncio.Future[Result]]]] = deque()
        self._is_closed = False
        self._worker: asyncio.Task[None] | None = None

    def on_thread(self, load: Callable[[], Loaded]) -> Loaded:
        """Runs `load` on the engine's thread, which should be the only one that computes with torch.

        OpenMP keeps a team for each thread that does. With two teams, their threads sleep after every operation, and
        waking them takes a third of a small model's time.
        """
        return self._thread.submit(load).result()

    @abstractmethod
    def choose(self, waiting: Sequence[Item]) -> Sequence[int]:
        """Returns the positions of the next batch in `waiting`. The oldest item is at 0, and must be among them."""

    @abstractmethod
    def read(self, batch: Sequence[Item]) -> Sequence[Result]:
        """Returns a result for each item. Like `choose`, it runs on the engine's thread."""

    async def submit(self, items: Iterable[Item]) -> list[Result]:
        """Cancelling the call drops those of the items that still wait."""
        loop = asyncio.get_running_loop()
        entries: list[tuple[Item, asyncio.Future[Result]]] = [(item, loop.create_future()) for item in items]
        self._arrived.append(entries)
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        return await asyncio.gather(*(reply for _, reply in entries))

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._arrived:
            await loop.run_in_executor(None if self._is_closed else self._thread, self._read_all, loop)

    def _read_all(self, loop: asyncio.AbstractEventLoop) -> None:
        """It starts each batch without waiting for the event loop, which may be busy with other requests."""
        waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        while True:
            while self._arrived:
                waiting += self._arrived.popleft()
            if not (waiting := [(item, reply) for item, reply in waiting if not reply.done()]):
                return
            places: Sequence[int] = [0]
            try:
                if self._is_closed:
                    raise RuntimeError("It was closed.")
                places = self.choose([item for item, _ in waiting])
                results: Sequence[Result | EngineError] = self.read([waiting[at][0] for at in places])
            except Exception as error:
                results = [EngineError(f"The model failed: {one_line(error)}") for _ in places]
            self.progress += 1
            loop.call_soon_threadsafe(_deliver, [waiting[at][1] for at in places], results)
            for at in sorted(places, reverse=True):
                del waiting[at]

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()


def _deliver(replies: list[asyncio.Future[Result]], results: Sequence[Result | EngineError]) -> None:
    for reply, result in zip(replies, results, strict=True):
        if reply.done():
            continue
        if isinstance(result, EngineError):
            reply.set_exception(result)
        else:
            reply.set_result(result)


def like_lengths(lengths: Sequence[int], tokens: int, padding: int) -> list[int]:
    """Groups rows by length, and returns the positions of the group that holds the first row.

    A group of several rows has at most `tokens` when it is padded to its longest, of which `padding` are padding.
    """
    group: list[int] = []
    real = 0
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        padded = len(group) * lengths[at]
        if group and (padded + lengths[at] > tokens or padded - real > padding):
            if 0 in group:
                break
            group, real = [], 0
        group.append(at)
        real += lengths[at]
    return group
