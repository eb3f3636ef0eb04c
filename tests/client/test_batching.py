"""Rows go through a server's batch route, and a row that fails there is asked again alone."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from sayso import Client
from sayso.client import base
from sayso.client.pacing import Pace
from tests import samples

STATES = [f"row {number}" for number in range(200)]
QUESTIONS = {"q": samples.noul()}


def response(state):
    """It has the state in the place of the model's name."""
    return {"model": state, "answers": {"q": {"type": "noul", "noul": 0.5}}}


async def serve(batch_reply, work):
    """Returns what `work` returns for a client, the states that were sent alone, and the batches."""
    alone, batches = [], []

    async def single(request):
        alone.append(state := (await request.json())["state"])
        return web.json_response(response(state))

    async def batch(request):
        batches.append(body := await request.json())
        return batch_reply(body["states"])

    app = web.Application(client_max_size=2**22)
    app.add_routes([web.post("/v1/systemone", single), web.post("/v1/systemone/batch", batch)])
    async with TestServer(app) as server, Client(str(server.make_url("")), model="m") as client:
        return await asyncio.to_thread(work, client), alone, batches


def each(states=STATES, questions=lambda state: QUESTIONS):
    requests = [{"state": state, "questions": questions(state)} for state in states]
    return lambda client: [decision.model for decision in client.decide_each(requests, concurrency=64)]


def many(client):
    return [decision.model for decision in client.decide_many(STATES, QUESTIONS)]


def all_but_row_7(states):
    return web.json_response({"results": [{"error": {}} if s == "row 7" else response(s) for s in states]})


@pytest.mark.parametrize("work", [each(), many], ids=["decide_each", "decide_many"])
async def test_rows_share_requests_and_one_that_fails_is_sent_alone(work):
    echoed, alone, batches = await serve(all_but_row_7, work)
    assert echoed == STATES and "row 7" in alone
    assert len(alone) + len(batches) < len(STATES) / 4


async def test_only_rows_with_the_same_questions_share_a_request():
    echoed, _, batches = await serve(all_but_row_7, each(questions=lambda state: {"q": samples.noul(state[-1])}))
    assert echoed == STATES and batches
    assert all(state[-1] == body["questions"]["q"]["instructions"] for body in batches for state in body["states"])


async def test_long_states_go_in_smaller_batches():
    states = [letter * 400_000 for letter in "abcdefghi"]
    echoed, _, batches = await serve(all_but_row_7, each(states))
    assert echoed == states and [len(body["states"]) for body in batches] == [3, 3, 3]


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
    echoed, alone, batches = await serve(reply, each())
    assert echoed == STATES and sorted(alone) == sorted(STATES)
    assert sum(len(body["states"]) for body in batches) < len(STATES)


@pytest.mark.parametrize(
    ("status", "entry", "limit"), [(529, {}, 32), (200, {"status": 429}, 32), (200, {"status": 422}, 64)]
)
async def test_a_busy_server_halves_the_rows_in_flight(status, entry, limit, monkeypatch):
    pace = Pace(64)
    pace.answered = lambda replicas: None
    monkeypatch.setattr(base, "Pace", lambda concurrency: pace)
    await serve(lambda _: web.json_response({"results": [{"error": entry}] * 2}, status=status), each("ab"))
    assert pace.limit == limit
