"""Many short states with one question: the batch route against a request for each."""

import asyncio
from functools import partial

import aiohttp

from benchmarks import page, ratios, systems
from benchmarks.overhead import SETTINGS
from benchmarks.setup import Setup
from sayso.bench.workloads import Shape, generate
from tests import releases

QUESTIONS = {"refund": {"type": "noul", "instructions": "Does the customer want a refund?"}}
ROUTE_STATES, IN_FLIGHT = 256, 32


def _states(count: int, seed: object) -> list[str]:
    return [item.state for item in generate("unique", Shape(1, min_words=5, max_words=100), str(seed), count)]


def route(setup: Setup) -> str:
    async def post(session: aiohttp.ClientSession, path: str, **body: object) -> dict:
        async with session.post(f"{server.url}/v1/{path}", json=body | {"questions": QUESTIONS}) as reply:
            return await reply.json()

    async def together(states: list[str]) -> list[dict]:
        return (await post(session, "systemone/batch", states=states))["results"]

    async def singly(states: list[str]) -> list[dict]:
        waiting = iter(states)

        async def client() -> list[dict]:
            return [await post(session, "systemone", state=state) for state in waiting]

        return [reply for replies in await asyncio.gather(*(client() for _ in range(IN_FLIGHT))) for reply in replies]

    def way(ask, piece: int) -> tuple[int, float]:
        # Each way has states of its own, or one would find the other's answers in the repeat cache.
        states, replies = _states(ROUTE_STATES, (ask.__name__, piece)), []
        seconds = ratios.timed(lambda: replies.extend(runner.run(ask(states))))
        if sum("answers" in reply for reply in replies) != len(states):
            raise SystemExit("A state was not answered.")
        return len(states), seconds

    async def connect() -> aiohttp.ClientSession:
        return aiohttp.ClientSession()

    with (
        systems.variant("instant", releases.download(), **SETTINGS) as server,
        asyncio.Runner() as runner,
    ):
        session = runner.run(connect())
        way(together, 0), way(singly, 0)
        [ratio] = ratios.compare(partial(way, together), partial(way, singly))
        runner.run(session.close())
    speed = page.speed(f"One request of {ROUTE_STATES} states", f"a request for each, {IN_FLIGHT} in flight", ratio)
    return (
        f"{speed}\n\n{setup.describe(method=f'HAProxy mode; two replicas whose engine takes no time; {ratios.METHOD}')}"
    )
