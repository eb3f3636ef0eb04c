"""The embedded engine's queue, with a model that doubles numbers."""

import asyncio
import threading

import pytest

from sayso.errors import EngineError
from sayso.runtime.engines.transformers.batcher import Batcher, like_lengths


class Doubler(Batcher):
    """It takes three numbers at a time, and holds each batch until `go` is set."""

    def __init__(self, lanes=1):
        super().__init__(lanes)
        self.threads = set()
        self.batches, self.began, self.go = [], threading.Event(), threading.Event()

    def choose(self, waiting):
        return range(min(3, len(waiting)))

    def is_quick(self, item):
        return item == 0

    def read(self, batch):
        self.threads.add(threading.current_thread())
        self.batches.append(list(batch))
        self.began.set()
        self.go.wait(60)
        return [2 * int(item) for item in batch]

    async def run(self, job):
        return await self.submit(job)


async def busy_with(first, *later):
    """Returns an engine that is reading `first` while the others wait, and a task for each."""
    engine = Doubler()
    tasks = [asyncio.create_task(engine.run(first))]
    await asyncio.to_thread(engine.began.wait, 60)
    tasks += [asyncio.create_task(engine.run(job)) for job in later]
    await asyncio.sleep(0)
    return engine, tasks


async def test_what_arrives_during_a_batch_shares_the_next_unless_its_caller_has_gone():
    engine, tasks = await busy_with([1], [2, 3], [4], [5, 6])
    tasks.pop(2).cancel()
    engine.go.set()
    assert await asyncio.gather(*tasks) == [[2], [4, 6], [10, 12]]
    assert engine.batches == [[1], [2, 3, 5], [6]]


async def test_two_lanes_read_side_by_side():
    engine = Doubler(lanes=2)
    # Each batch waits for another to be under way.
    engine.go = threading.Barrier(2)
    assert await engine.run(range(1, 7)) == [2, 4, 6, 8, 10, 12]
    assert sorted(engine.batches) == [[1, 2, 3], [4, 5, 6]]


async def test_only_a_quick_item_that_is_alone_is_read_on_the_event_loop():
    engine, tasks = await busy_with([1], [0])
    engine.go.set()
    await asyncio.gather(*tasks)
    assert await asyncio.gather(engine.run([0]), engine.run([0])) == [[0], [0]]
    assert engine.batches == [[1], [0], [0, 0]]
    assert threading.current_thread() not in engine.threads
    assert await engine.run([0]) == [0]
    assert threading.current_thread() in engine.threads


async def test_a_batch_that_fails_leaves_the_next_to_be_answered():
    engine, (bad, good) = await busy_with(["one"], [2])
    engine.go.set()
    with pytest.raises(EngineError, match="The model failed"):
        await bad
    assert await good == [4]


async def test_a_closed_engine_fails_what_it_is_given():
    engine = Doubler()
    engine.close()
    with pytest.raises(EngineError, match="closed"):
        await engine.run([1])


def test_the_first_row_goes_with_rows_of_like_length():
    lengths = [50, 10, 48, 11, 200, 52]
    assert like_lengths(lengths, tokens=1000, padding=8) == [2, 0, 5]
    assert like_lengths(lengths, tokens=100, padding=8) == [2, 0]
    assert like_lengths(lengths, tokens=1, padding=0) == [0]
