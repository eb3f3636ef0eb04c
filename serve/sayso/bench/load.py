"""Sends a workload to a server and records what came back."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Self

from sayso.bench.workloads import Item
from sayso.client.pacing import Pace
from sayso.client.retries import send_patiently
from sayso.client.transport import BROKEN, BUSY, MALFORMED, NOT_SYSTEM_ONE, REFUSED, TIMED_OUT, Transport

_FAILURES = {REFUSED: "connection", BROKEN: "connection", TIMED_OUT: "timeout", MALFORMED: "malformed"}


@dataclass(frozen=True, slots=True)
class Sample:
    """The outcome of one request."""

    questions: int
    known_words: int
    # The time counts from when the request was due, so a generator that falls behind hides no waiting.
    seconds: float
    # A short name for the failure, and its whole message.
    error: str | None = None
    reason: str = ""
    input_tokens: int | None = None
    # These come from Sayso's headers, which other servers do not send.
    computed_tokens: int | None = None
    cached_tokens: int | None = None
    replica: str | None = None


class ServerUnderLoad:
    """It sends each request once and at once, because retries or pacing would hide what is being measured."""

    def __init__(self, url: str, model: str, key: str | None, timeout: float) -> None:
        self._transport, self._model = Transport(url, key, timeout), model

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._transport.close()

    async def send(self, item: Item, due: float | None = None, *, waits_if_busy: bool = False) -> Sample:
        """`waits_if_busy` is for a request that is no part of the measurement."""
        body = json.dumps({"model": self._model, "state": item.state, "questions": item.questions}).encode()
        began = time.perf_counter() if due is None else due
        reply = await self._transport.send("systemone", body, "answers")
        if waits_if_busy and reply.status in BUSY:
            reply, _ = await send_patiently(partial(self._transport.send, "systemone", body, "answers"), Pace(1))
        seconds, response = time.perf_counter() - began, reply.body
        failed = partial(Sample, len(item.questions), item.known_words, seconds)
        if reply.status != 200:
            return failed(_FAILURES.get(reply.status, str(reply.status)), reply.reason)
        try:
            if response["answers"].keys() != item.questions.keys():
                return failed("incomplete", "The server's answers are not those of the questions asked.")
            tokens = (response.get("usage") or {}).get("input_tokens")
            headers = [reply.headers.get(f"x-sayso-{name}-tokens") for name in ("computed", "cached")]
            tokens, computed, cached = (None if count is None else int(count) for count in (tokens, *headers))
        except (ValueError, KeyError, TypeError, AttributeError):
            return failed("malformed", NOT_SYSTEM_ONE)
        replica = reply.headers.get("x-sayso-replica")
        return Sample(len(item.questions), item.known_words, seconds, None, "", tokens, computed, cached, replica)


async def closed_loop(
    target: ServerUnderLoad, items: Iterable[Item], concurrency: int, tick: Callable[[], None]
) -> list[Sample]:
    """Keeps `concurrency` requests in flight."""
    waiting, samples = iter(items), []

    async def work() -> None:
        for item in waiting:
            samples.append(await target.send(item))
            tick()

    await asyncio.gather(*(work() for _ in range(concurrency)))
    return samples


async def open_loop(
    target: ServerUnderLoad, items: Iterable[Item], rate: float, seed: str, tick: Callable[[], None]
) -> list[Sample]:
    """Sends `rate` requests a second, at random moments, whether or not earlier ones are answered."""
    arrivals, due = random.Random(seed), time.perf_counter()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for item in items:
            await asyncio.sleep(max(0, due - time.perf_counter()))
            tasks.append(group.create_task(target.send(item, due)))
            tasks[-1].add_done_callback(lambda _: tick())
            due += arrivals.expovariate(rate)
    return [task.result() for task in tasks]
