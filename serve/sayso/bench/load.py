"""Sends a workload to a server and records what came back."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import aiohttp

from sayso.bench.workloads import Item
from sayso.client import transport as client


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
    """A server under load."""

    def __init__(self, url: str, model: str, key: str | None, timeout: float) -> None:
        self._url = client.endpoint(url)
        self._model = model
        self._timeout = timeout
        self._key = key

    async def __aenter__(self) -> Self:
        self._session = client.session(self._url, self._timeout, self._key)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def send(self, item: Item, due: float | None = None) -> Sample:
        body = json.dumps({"model": self._model, "state": item.state, "questions": item.questions}).encode()
        began = time.perf_counter() if due is None else due

        def failed(error: str, reason: str) -> Sample:
            return Sample(len(item.questions), item.known_words, time.perf_counter() - began, error, reason)

        try:
            async with self._session.post(str(self._url), data=body, allow_redirects=False) as reply:
                content = await reply.read()
        except TimeoutError:
            return failed("timeout", f"The server did not answer in {self._timeout:g} s.")
        except aiohttp.ClientError as error:
            return failed("connection", client.unreachable(self._url, error))
        seconds = time.perf_counter() - began
        if reply.status != 200:
            return failed(str(reply.status), client.refusal(reply.status, content.decode(errors="replace")))
        try:
            response = json.loads(content)
            if response["answers"].keys() != item.questions.keys():
                return failed("incomplete", "The server's answers are not those of the questions asked.")
            tokens = (response.get("usage") or {}).get("input_tokens")
            headers = [reply.headers.get(f"x-sayso-{name}-tokens") for name in ("computed", "cached")]
            tokens, computed, cached = (None if count is None else int(count) for count in (tokens, *headers))
        except (ValueError, KeyError, TypeError, AttributeError):
            return failed("malformed", "The server's reply is not a System One response.")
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
