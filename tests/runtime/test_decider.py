"""The library, as its users call it."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow
import pytest
from pydantic import ValidationError

from sayso import (
    Choice,
    Decider,
    Decision,
    InvalidRequestError,
    Noul,
    ResourceError,
    SaysoError,
    Score,
    SettingsError,
    TooLongError,
)
from sayso.runtime.scheduler import limits
from tests import samples
from tests.oracle import FLOAT32, assert_agrees
from tests.releases import edit_json


@pytest.fixture(scope="module")
def decider(jade_llama):
    with Decider(jade_llama, engine="transformers", repeat_cache_mib=0) as decider:
        yield decider


def test_typed_questions_and_their_json_get_the_same_answers(decider):
    typed = {
        "a": Noul(instructions="Wet?", criteria={"true": "damp"}),
        "b": Choice(criteria={"x": None, "y": "why"}),
        "c": Score(criteria=["low", "high"]),
    }
    plain = {name: question.model_dump() for name, question in typed.items()}
    assert decider.decide("A box.", typed).answers == decider.decide("A box.", plain).answers


async def test_one_decider_serves_threads_and_event_loops_at_once(decider, jade_llama, oracle_for):
    states, question = [samples.words(20, i) for i in range(8)], samples.choice(4)
    with ThreadPoolExecutor(4) as pool:
        threads = pool.map(lambda state: decider.decide(state, {"q": question}), states[:4])
        decisions = [*threads, *await asyncio.gather(*(decider.adecide(s, {"q": question}) for s in states[4:]))]
    for state, decision in zip(states, decisions, strict=True):
        assert_agrees(decision.answers["q"], oracle_for(jade_llama).probabilities(state, question), FLOAT32)


def test_a_thousand_questions_are_all_answered_over_one_state(decider):
    questions = samples.short_questions(1000, 0)
    decision = decider.decide(samples.words(100, "thousand"), questions)
    assert list(decision.answers) == list(questions)
    assert decision.usage.computed_tokens <= decision.usage.input_tokens


@pytest.mark.parametrize(
    "arguments", [{"instruction": "Wet?"}, {"criteria": {True: "damp"}}, {"criteria": {"true": "damp", "no": "dry"}}]
)
def test_a_misspelt_argument_of_a_question_is_an_error(arguments):
    with pytest.raises(ValidationError):
        Noul(**arguments)


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ({"instructions": "Wet?"}, "has no type"),
        ({"type": "noul", "criteria": {"yes": "damp", "no": "dry"}}, '"true"'),
        ({"type": "choice", "criteria": ["wet", "dry"]}, '"description"'),
    ],
)
def test_a_question_in_the_wrong_form_is_told_the_right_one(decider, question, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        decider.decide("A box.", {"q": question})


async def test_a_state_that_changes_after_the_call_is_read_as_it_was(decider):
    turns = ["The box is wet."]
    expected = await decider.adecide(turns, {"q": Noul()})
    # The Decider's own loop is held up, as it may be under load.
    decider._background.loop.call_soon_threadsafe(time.sleep, 0.2)
    call = asyncio.create_task(decider.adecide(turns, {"q": Noul()}))
    await asyncio.sleep(0)
    turns.append("And it is late.")
    assert (await call).usage.input_tokens == expected.usage.input_tokens


async def test_closing_ends_a_waiting_call_with_an_error_of_ours(llama):
    with Decider(llama, engine="transformers") as decider:
        call = asyncio.create_task(decider.adecide(samples.words(2000, 0), samples.short_questions(1000, 0)))
        await asyncio.sleep(0)
    with pytest.raises(SaysoError, match="closed before it answered"):
        await call


@pytest.mark.parametrize(
    ("settings", "reason"), [({"deadline_seconds": 0.1}, "within deadline_seconds"), ({}, "work and no answer")]
)
def test_a_frozen_engine_fails_a_call_at_its_deadline_or_else_through_the_watchdog(
    llama, monkeypatch, settings, reason
):
    monkeypatch.setattr(limits, "Limits", partial(limits.Limits, stall_seconds=1, stall_seconds_per_token=0))
    with Decider(llama, engine="transformers", **settings) as decider:
        monkeypatch.setattr(decider._replica.engine, "run", lambda job: asyncio.Event().wait())
        with pytest.raises(SaysoError, match=reason):
            decider.decide("A box.", {"q": samples.noul()})


def test_a_context_limit_with_no_room_is_named(llama):
    with pytest.raises(SettingsError, match="context_limit is 50"):
        Decider(llama, engine="transformers", context_limit=50)


def circular():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize("state", [None, 7, b"bytes", {"n": float("nan")}, {"s": {1}}, "\ud800", circular()])
def test_a_state_that_is_not_json_is_refused(decider, state):
    with pytest.raises(InvalidRequestError, match="state: "):
        decider.decide(state, {"q": Noul()})


def test_the_state_cache_keeps_the_recent_states_that_fit(jade_llama):
    # A state of 300 words takes a third of a MiB.
    with Decider(jade_llama, engine="transformers", cache_gib=0.8 / 1024, repeat_cache_mib=0) as decider:
        cached = [decider.decide(samples.words(300, i), {"q": Noul()}).usage.cached_tokens > 300 for i in "ABACAB"]
    assert cached == [False, False, True, False, True, False]


def test_a_closed_decider_says_so(llama):
    decider = Decider(llama, engine="transformers")
    decider.close()
    decider.close()
    with pytest.raises(SaysoError, match="closed"):
        decider.decide("A box.", {"q": Noul()})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"dtpye": "float32"}, "did you mean dtype"), ({"engine_args": {"seed": 1}}, "is for the vllm engine")],
)
def test_a_setting_that_would_be_ignored_is_refused(llama, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        Decider(llama, engine="transformers", **settings)


def test_a_model_too_large_for_memory_is_refused_before_it_is_loaded(llama, copy_of):
    folder = copy_of(llama)
    edit_json(folder / "config.json", intermediate_size=2**33)
    with pytest.raises(ResourceError, match=r"Too little memory.*dtype bfloat16"):
        Decider(folder, engine="transformers")


def test_the_library_answers_without_importing_ray(llama):
    code = (
        "import sys, sayso\n"
        "assert 'torch' not in sys.modules\n"
        f"sayso.Decider({str(llama)!r}, engine='transformers').decide('A box.', {{'q': sayso.Noul()}})\n"
        "assert 'ray' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_decide_many_answers_in_order_and_leaves_each_error_in_its_place(decider, jade_llama, oracle_for):
    states, question = ["A box.", 7, {"jug": "wet"}, samples.words(9000, 0)], samples.choice(4)
    found = decider.decide_many(iter(states), {"q": question})
    assert [type(each) for each in found] == [Decision, InvalidRequestError, Decision, TooLongError]
    for at in (0, 2):
        assert_agrees(found[at].answers["q"], oracle_for(jade_llama).probabilities(states[at], question), FLOAT32)
    assert decider.decide_many([], {"q": question}) == []


@pytest.mark.parametrize(
    ("states", "questions"),
    [
        *((states, {"q": samples.noul()}) for states in ("A box.", {"A box."}, pyarrow.table({"text": ["A box."]}))),
        (["A box."], {}),
    ],
)
def test_decide_many_raises_for_states_that_are_no_list_or_bad_questions(decider, states, questions):
    with pytest.raises(InvalidRequestError):
        decider.decide_many(states, questions)


def test_decide_each_hands_like_rows_over_together_and_asks_again_for_one_that_fails(decider, monkeypatch):
    sizes, decide = [], decider._replica.decide
    monkeypatch.setattr(decider._replica, "decide", lambda rows, time: sizes.append(len(rows)) or decide(rows, time))
    rows = [{"state": state, "questions": {"q": samples.noul()}} for state in ("A box.", "box " * 9000, "A jug.")]
    rows.append({"state": "A box.", "questions": {"other": samples.noul()}})
    found = list(decider.decide_each(rows, concurrency=8))
    assert [type(each) for each in found] == [Decision, TooLongError, Decision, Decision]
    assert list(found[3].answers) == ["other"] and sorted(sizes) == [1, 1, 3]
