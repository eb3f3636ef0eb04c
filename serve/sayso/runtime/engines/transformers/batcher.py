"""The embedded engine's one queue, for encoders and language models alike."""

import asyncio
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from sayso.errors import EngineError, one_line
from sayso.runtime.engines.base import Engine

Item = TypeVar("Item")
Result = TypeVar("Result")
Loaded = TypeVar("Loaded")
_Entry = tuple[Item, asyncio.Future[Result]]


class Batcher(Engine, Generic[Item, Result]):
    """An engine that reads a batch at a time on each of its `lanes`. What arrives meanwhile joins later batches."""

    name = "transformers"

    def __init__(self, lanes: int = 1) -> None:
        self.lanes, self.busy_lanes = lanes, 0
        self._threads = ThreadPoolExecutor(lanes, thread_name_prefix="sayso-engine")
        self._waiting: list[_Entry[Item, Result]] = []
        # It guards `busy_lanes` and `_waiting`, which the event loop and the lanes all change.
        self._lock = threading.Lock()
        self._is_closed = False

    def on_thread(self, load: Callable[[], Loaded]) -> Loaded:
        """Runs `load` on the thread of an engine with one lane, which should be the only one that computes with torch.

        OpenMP keeps a team for each thread that does. With two teams, their threads sleep after every operation, and
        waking them takes a third of a small model's time.
        """
        return self._threads.submit(load).result()

    @abstractmethod
    def choose(self, waiting: Sequence[Item]) -> Sequence[int]:
        """Returns the positions of a free lane's batch in `waiting`. The oldest item is at 0, and must be among them.

        While another lane is busy, it may return none, and so leave the items to that lane.
        """

    @abstractmethod
    def read(self, batch: Sequence[Item]) -> Sequence[Result]:
        """Returns a result for each item."""

    @property
    def is_alone(self) -> bool:
        """Whether the batch that is being read is all the work that there is."""
        return self.busy_lanes == 1 and not self._waiting

    def is_quick(self, item: Item) -> bool:
        """Whether it takes so little time that an idle engine reads it on the event loop, and wakes no thread."""
        return False

    async def submit(self, items: Iterable[Item]) -> list[Result]:
        """Cancelling the call drops those of the items that still wait."""
        loop = asyncio.get_running_loop()
        entries: list[_Entry[Item, Result]] = [(item, loop.create_future()) for item in items]
        with self._lock:
            self._waiting += entries
        # What else arrives in this turn of the loop shares the batch.
        loop.call_soon(self._start)
        return await asyncio.gather(*(reply for _, reply in entries))

    def _start(self) -> None:
        with self._lock:
            is_lone = len(self._waiting) == 1 and not (self.busy_lanes or self._is_closed)
            batch = self._take([0]) if is_lone and self.is_quick(self._waiting[0][0]) else None
        if batch:
            _deliver(batch, self._results(batch))
        else:
            self._fill_lanes()

    def _fill_lanes(self) -> None:
        with self._lock:
            try:
                while self.busy_lanes < self.lanes and (places := self._choose()):
                    self._threads.submit(self._run_lane, self._take(places))
            except Exception as error:
                failed, self._waiting = self._waiting, []
                _hand_over(failed, error)

    def _choose(self) -> Sequence[int]:
        if self._is_closed:
            raise RuntimeError("It was closed.")
        self._waiting = [entry for entry in self._waiting if not entry[1].done()]
        return self.choose([item for item, _ in self._waiting]) if self._waiting else ()

    def _take(self, places: Sequence[int]) -> list[_Entry[Item, Result]]:
        batch = [self._waiting[at] for at in places]
        for at in sorted(places, reverse=True):
            del self._waiting[at]
        self.busy_lanes += 1
        return batch

    def _run_lane(self, batch: list[_Entry[Item, Result]]) -> None:
        """It starts the next batch without waiting for the event loop, which may be busy with other requests."""
        _hand_over(batch, self._results(batch))
        self._fill_lanes()

    def _results(self, batch: list[_Entry[Item, Result]]) -> Sequence[Result] | Exception:
        try:
            return self.read([item for item, _ in batch])
        except Exception as error:
            return error
        finally:
            with self._lock:
                self.progress, self.busy_lanes = self.progress + 1, self.busy_lanes - 1

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._threads.shutdown()


def _hand_over(batch: list[_Entry[Item, Result]], results: Sequence[Result] | Exception) -> None:
    if batch:
        batch[0][1].get_loop().call_soon_threadsafe(_deliver, batch, results)


def _deliver(batch: list[_Entry[Item, Result]], results: Sequence[Result] | Exception) -> None:
    for at, (_, reply) in enumerate(batch):
        if reply.done():
            continue
        if isinstance(results, Exception):
            reply.set_exception(EngineError(f"The model failed: {one_line(results)}"))
        else:
            reply.set_result(results[at])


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
