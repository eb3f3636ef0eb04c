"""Rows go through a server's batch route, and a row that fails there is asked again alone."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sayso.client import pacing
from sayso.data import targets
from tests import samples

STATES = [f"row {number}" for number in range(200)]


def response(state):
    return {"model": "m", "answers": {"q": {"type": "noul", "noul": 0.5}}, "echo": state}


async def ask_all(batch_reply, questions=lambda state: {"q": samples.noul()}):
    """Returns the states that the responses echo, the states that were sent alone, and the batches."""
    alone, batches, echoed = [], [], []

    async def single(request):
        alone.append(state := (await request.json())["state"])
        return web.json_response(response(state))

    async def batch(request):
        batches.append(body := await request.json())
        return batch_reply(body["states"])

    app = web.Application()
    app.add_routes([web.post("/v1/systemone", single), web.post("/v1/systemone/batch", batch)])
    async with TestServer(app) as server, targets.connect(str(server.make_url("")), "m", None, 30, 64) as target:

        def ask(state):
            return target.respond({"state": state, "questions": questions(state)})

        await pacing.in_order(STATES, ask, lambda reply: echoed.append(reply["echo"]), target.pace)
    return echoed, alone, batches


def all_but_row_7(states):
    return web.json_response({"results": [{"error": {}} if s == "row 7" else response(s) for s in states]})


async def test_rows_share_requests_and_one_that_fails_is_sent_alone():
    echoed, alone, batches = await ask_all(all_but_row_7)
    assert echoed == STATES and "row 7" in alone
    assert len(alone) + len(batches) < len(STATES) / 4


async def test_only_rows_with_the_same_questions_share_a_request():
    echoed, _, batches = await ask_all(all_but_row_7, lambda state: {"q": samples.noul(state[-1])})
    assert echoed == STATES and batches
    assert all(state[-1] == body["questions"]["q"]["instructions"] for body in batches for state in body["states"])


@pytest.mark.parametrize(
    "reply",
    [
        lambda _: web.Response(status=404),
        lambda _: web.Response(text="<html>"),
        lambda states: web.json_response({"results": list(map(response, states[1:]))}),
    ],
    ids=["no route", "no JSON", "too few results"],
)
async def test_a_server_without_a_usable_route_gets_every_row_alone(reply):
    echoed, alone, batches = await ask_all(reply)
    assert echoed == STATES and sorted(alone) == sorted(STATES)
    assert sum(len(body["states"]) for body in batches) < len(STATES)


@pytest.mark.parametrize(
    ("status", "entry", "limit"), [(529, {}, 32), (200, {"status": 429}, 32), (200, {"status": 422}, 64)]
)
async def test_a_busy_server_halves_the_rows_in_flight(status, entry, limit):
    async def batch(request):
        return web.json_response({"results": [{"error": entry}] * 2}, status=status)

    async def single(request):
        return web.Response(status=422)

    app = web.Application()
    app.add_routes([web.post("/v1/systemone", single), web.post("/v1/systemone/batch", batch)])
    async with TestServer(app) as server, targets.connect(str(server.make_url("")), "m", None, 30, 64) as target:
        asked = (target.respond({"state": state, "questions": {"q": samples.noul()}}) for state in "ab")
        await asyncio.gather(*asked, return_exceptions=True)
        assert target.pace.limit == limit
