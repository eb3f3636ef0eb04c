"""Every way to ask that benchmarks/interfaces.py times. Each takes states, and fails unless all are answered."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
import mcp
import typesafe_sdk
from anyio.from_thread import start_blocking_portal

from benchmarks.interfaces_tasks import Task
from sayso import Client, Decider, SaysoError
from tests.commands import SAYSO, Server, environment

IN_FLIGHT = 32
KEY = "bench"
Ask = Callable[[list[str]], object]


async def _in_flight(ask: Callable[[str], Awaitable[object]], states: list[str]) -> None:
    waiting = iter(states)

    async def client() -> None:
        for state in waiting:
            await ask(state)

    await asyncio.gather(*(client() for _ in states[:IN_FLIGHT]))


def _in_threads(ask: Callable[[str], object], states: list[str]) -> None:
    if len(states) == 1:
        ask(*states)
        return
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(ask, states))


def _check(results: Iterable[object]) -> None:
    for result in results:
        if isinstance(result, SaysoError) or (isinstance(result, dict) and "error" in result):
            raise SystemExit(f"A state was not answered: {result}")


METHODS = ("decide", "adecide", "decide_many", "decide_each", "features")


def method(decider: Decider | Client, name: str, task: Task, runner: asyncio.Runner) -> Ask:
    questions = task.questions
    return {
        "decide": partial(_in_threads, lambda state: decider.decide(state, questions)),
        "adecide": lambda states: runner.run(_in_flight(lambda state: decider.adecide(state, questions), states)),
        "decide_many": lambda states: _check(decider.decide_many(states, questions)),
        "decide_each": lambda states: _check(decider.decide_each({"state": s, "questions": questions} for s in states)),
        "features": lambda states: _check(decider.features({"state": state} for state in states)),
    }[name]


def _decisions(state: str, questions: dict[str, Any]) -> dict[str, Any]:
    [question] = questions.values()
    choices = [{"value": name} for name in question["criteria"]]
    return {
        "input": state,
        "questions": [{"type": "choice", "instructions": question["instructions"], "choices": choices}],
    }


def _decide(state: str, questions: dict[str, Any]) -> dict[str, Any]:
    [question] = questions.values()
    return {"state": state, "kind": "choice", "question": question["instructions"], "options": [*question["criteria"]]}


# By route, the body for one state. A route without a body is asked once for each state too.
BODIES: dict[str, Callable[[str, dict[str, Any]], dict[str, Any] | None]] = {
    "/v1/systemone": lambda state, questions: {"state": state, "questions": questions},
    "/v1/decisions": _decisions,
    "/v1/decide": _decide,
    "/v1/features": lambda state, _: {"state": state},
    "/v1/warm": lambda state, _: {"state": state},
    "/v1/feedback": lambda state, _: {"request_id": "0" * 32, "labels": {"intent": state}},
    "/v1/models": lambda *_: None,
    "/health": lambda *_: None,
}
WITHOUT_ENGINE = ("/v1/feedback", "/v1/models", "/health")
BATCH_ROUTE, SDK = "/v1/systemone/batch", "the official SDK"


@dataclass(frozen=True)
class Connected:
    """A server's clients, which keep their connections."""

    task: Task
    runner: asyncio.Runner
    session: aiohttp.ClientSession
    client: Client
    sdk: typesafe_sdk.TypeSafeClient

    def way(self, name: str) -> Ask:
        """`name` is a route, a method of `Client`, or the SDK."""
        questions, run = self.task.questions, self.runner.run
        if name in BODIES:
            return lambda states: run(_in_flight(lambda s: self._send(name, BODIES[name](s, questions)), states))
        if name == BATCH_ROUTE:
            return lambda states: _check(run(self._send(name, {"states": states, "questions": questions}))["results"])
        if name == SDK:
            return partial(_in_threads, lambda state: self.sdk.system_one(state=state, questions=questions))
        return method(self.client, name.removeprefix("Client."), self.task, self.runner)

    async def _send(self, route: str, body: dict[str, Any] | None) -> Any:
        async with self.session.request("POST" if body else "GET", route, json=body) as reply:
            if not reply.ok:
                raise SystemExit(f"{route} answered {reply.status}: {await reply.text()}")
            return json.loads(await reply.read())


@contextmanager
def connected(server: Server, task: Task) -> Iterator[Connected]:
    async def connect() -> aiohttp.ClientSession:
        return aiohttp.ClientSession(server.url, headers={"authorization": f"Bearer {KEY}"})

    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        session = runner.run(connect())
        stack.callback(lambda: runner.run(session.close()))
        client = stack.enter_context(Client(server.url, key=KEY))
        sdk = stack.enter_context(typesafe_sdk.TypeSafeClient(base_url=server.url, api_key=KEY))
        yield Connected(task, runner, session, client, sdk)


TOOLS = ("decide", "decide_many")


@contextmanager
def agent(task: Task) -> Iterator[dict[str, Ask]]:
    """Yields the tools of `sayso mcp`, with the model in its process."""
    arguments = ["mcp", "--model", *map(str, [task.model, *task.flags])]
    command = mcp.StdioServerParameters(command=SAYSO[0], args=arguments, env=environment())

    async def call(tool: str, **states: object) -> Any:
        if (result := await client.call_tool(tool, states | {"questions": task.questions})).is_error:
            raise SystemExit(result.content[0].text)
        return result.structured_content

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(mcp.Client(command)) as client:
        yield {
            "decide": lambda states: portal.call(_in_flight, lambda state: call("decide", state=state), states),
            "decide_many": lambda states: _check(portal.call(partial(call, "decide_many", states=states))["results"]),
        }
