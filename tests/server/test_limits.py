"""The limits on a request's work, and its deadline."""

import asyncio
import json

import pytest

from sayso.core.decision import MAX_QUESTION_CHARACTERS, MAX_QUESTIONS
from sayso.runtime.formats.prompts import tokenizer
from tests import samples


async def test_too_many_questions_are_a_422(ask):
    response = await ask({f"q{i}": {"type": "noul"} for i in range(MAX_QUESTIONS + 1)})
    assert response.status_code == 422 and "at most 4096 questions" in response.text


@pytest.mark.parametrize(
    ("state", "question", "count", "reason"),
    [
        ("wet box " * 3_750_000, "Is it?", 1, "needs about"),
        ("A box.", "x" * 4096, MAX_QUESTION_CHARACTERS // 4096 + 1, "characters in all"),
    ],
    ids=["a 30 MB state", "megabytes of questions"],
)
async def test_what_is_far_too_long_is_refused_before_any_prompt_is_written(
    ask, checkpoint, monkeypatch, state, question, count, reason
):
    monkeypatch.setattr(type(checkpoint.family), "write", None)
    response = await ask({f"q{i}": samples.noul(question) for i in range(count)}, state)
    assert response.status_code == 400 and reason in response.json()["detail"]["message"]


@pytest.fixture
def tokenized(checkpoint, monkeypatch):
    """The number of tokens in each text that is tokenized."""
    counts, encode = [], checkpoint.family.tokenizer._encoder

    def counting(texts):
        encoded = encode(texts)
        counts.extend(map(len, encoded))
        return encoded

    monkeypatch.setattr(checkpoint.family.tokenizer, "_encoder", counting)
    return counts


@pytest.mark.parametrize("unit", ["箱子湿了", "коробка ", "\N{GRINNING FACE}", "बक्सा ", "7", "wet box "], ids=ascii)
@pytest.mark.parametrize("where", ["state", "question"])
async def test_text_that_cannot_fit_is_refused_after_little_of_it_is_tokenized(ask, checkpoint, tokenized, unit, where):
    # As many characters as the context could hold if each token were a long one.
    text = unit * (30 * checkpoint.weights.context_limit // len(unit))
    response = await (ask({"q": samples.noul()}, text) if where == "state" else ask({"q": samples.noul(text)}))
    assert response.status_code == 400 and "maximum context length" in response.text
    [whole] = checkpoint.family.tokenizer._encoder([text])
    assert 0 < sum(tokenized[:-1]) < len(whole) / 4


async def test_questions_that_are_too_many_tokens_in_all_are_not_all_tokenized(ask, tokenized, monkeypatch):
    monkeypatch.setattr(tokenizer, "MAX_TOKENS", 10_000)
    response = await ask({f"q{i}": samples.noul("箱" * 500) for i in range(1000)})
    assert "tokens in all" in response.text and len(tokenized) < 200


@pytest.mark.parametrize("unit", [" ", "\n", "=", "ab", "internationalization "], ids=ascii)
def test_text_of_long_tokens_that_just_fits_is_not_refused(checkpoint, monkeypatch, unit):
    vocabulary, text = checkpoint.family.tokenizer, unit * (30_000 // len(unit))
    expected = vocabulary.encode_trusted(text)
    monkeypatch.setattr(vocabulary, "context_limit", len(expected))
    assert vocabulary.encode_user_text([text]) == [expected]


async def test_a_requests_tokens_are_bounded_in_all(ask, monkeypatch):
    monkeypatch.setattr(tokenizer, "MAX_TOKENS", 500)
    assert (await ask(samples.short_questions(4, 0))).status_code == 200
    response = await ask(samples.short_questions(20, 0))
    assert (response.status_code, response.json()["detail"]["error_type"]) == (400, "max_tokens_exceeded")


@pytest.mark.parametrize("settings", [{"deadline_seconds": 3}])
async def test_at_the_deadline_the_work_is_dropped_and_the_answer_is_a_529(ask, backend):
    work = asyncio.get_running_loop().create_future()
    backend.replica.engine.run = lambda job: work
    response = await ask({"q": samples.noul()})
    assert (response.status_code, response.headers["retry-after"], work.cancelled()) == (529, "1", True)
    assert "deadline_seconds, 3." in response.text


@pytest.mark.parametrize("settings", [{"deadline_seconds": 1}])
async def test_a_request_that_was_held_up_on_its_way_in_is_refused_before_any_work(client, backend):
    async def late():
        await asyncio.sleep(0.6)
        yield json.dumps({"state": "A box.", "questions": {"q": samples.noul()}}).encode()

    backend.decide = None
    assert (await client.post("/v1/systemone", content=late())).status_code == 529
