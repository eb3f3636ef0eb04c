"""The embedded engine's one queue, for encoders and language models alike."""

import asyncio
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from sayso.errors import EngineError, one_line
from sayso.runtime.engines.base import Engine

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Engine, Generic[Item, Result]):
    """An engine that reads one batch at a time on a thread of its own. What arrives meanwhile joins later batches."""

    name = "transformers"

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sayso-engine")
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    @abstractmethod
    def choose(self, waiting: Sequence[Item]) -> Sequence[int]:
        """Returns the positions of the next batch in `waiting`. The oldest item is at 0, and must be among them."""

    @abstractmethod
    def read(self, batch: Sequence[Item]) -> Sequence[Result]:
        """Returns a result for each item. It runs on the engine's thread, and never at the same time as `choose`."""

    async def submit(self, items: Iterable[Item]) -> list[Result]:
        """Cancelling the call drops those of the items that still wait."""
        loop = asyncio.get_running_loop()
        entries = [(item, loop.create_future()) for item in items]
        self._waiting += entries
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        return await asyncio.gather(*(reply for _, reply in entries))

    async def _work(self) -> None:
        while True:
            self._waiting = waiting = [(item, reply) for item, reply in self._waiting if not reply.done()]
            if not waiting:
                return
            batch, replies = zip(*(waiting[at] for at in self.choose([item for item, _ in waiting])), strict=True)
            try:
                results = await asyncio.get_running_loop().run_in_executor(self._thread, self.read, batch)
                for reply, result in zip(replies, results, strict=True):
                    if not reply.done():
                        reply.set_result(result)
            except Exception as error:
                for reply in replies:
                    if not reply.done():
                        reply.set_exception(EngineError(f"The model failed: {one_line(error)}"))
            self.progress += 1

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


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
