"""The limits on a request's work, and its deadline."""

import asyncio
import json

import pytest

from sayso.decision import MAX_QUESTION_CHARACTERS, MAX_QUESTIONS
from sayso.formats import tokenizer
from tests import samples


async def test_too_many_questions_are_a_422(ask):
    response = await ask({f"q{i}": {"type": "noul"} for i in range(MAX_QUESTIONS + 1)})
    assert response.status_code == 422 and "at most 4096 questions" in response.text


@pytest.mark.parametrize(
    ("state", "question", "count", "reason"),
    [
        ("wet box " * 3_750_000, "Is it?", 1, "at least"),
        ("A box.", "x" * 4096, MAX_QUESTION_CHARACTERS // 4096 + 1, "characters in all"),
    ],
    ids=["a 30 MB state", "megabytes of questions"],
)
async def test_what_is_far_too_long_is_refused_before_any_prompt_is_written(
    ask, checkpoint, monkeypatch, state, question, count, reason
):
    monkeypatch.setattr(type(checkpoint.writer), "write", None)
    response = await ask({f"q{i}": samples.noul(question) for i in range(count)}, state)
    assert response.status_code == 400 and reason in response.json()["detail"]["message"]


async def test_a_requests_tokens_are_bounded_in_all(ask, monkeypatch):
    monkeypatch.setattr(tokenizer, "MAX_TOKENS", 500)
    assert (await ask(samples.short_questions(4, 0))).status_code == 200
    response = await ask(samples.short_questions(20, 0))
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


@pytest.mark.parametrize("settings", [{"deadline_seconds": 3}])
async def test_at_the_deadline_the_work_is_dropped_and_the_answer_is_a_529(ask, backend):
    work = asyncio.get_running_loop().create_future()
    backend.decide = lambda request: work
    response = await ask({"q": samples.noul()})
    assert (response.status_code, response.headers["retry-after"], work.cancelled()) == (529, "1", True)


@pytest.mark.parametrize("settings", [{"deadline_seconds": 1}])
async def test_a_request_that_was_held_up_on_its_way_in_is_refused_before_any_work(client, backend):
    async def late():
        await asyncio.sleep(0.6)
        yield json.dumps({"state": "A box.", "questions": {"q": samples.noul()}}).encode()

    backend.decide = None
    assert (await client.post("/v1/systemone", content=late())).status_code == 529
