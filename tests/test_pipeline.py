"""Prefix requests, chunks and faults, on a scripted engine."""

import asyncio
import math

import pytest

from sayso import EngineError, TooLongError
from sayso.engines.base import Reply
from sayso.replica.pipeline import Pipeline
from sayso.scheduler.share import MAX_PROMPTS, MAX_TOKENS
from sayso.settings import ModelSettings
from tests import samples
from tests.scripted import ScriptedEngine, until

STATE = samples.words(500, 0)


@pytest.fixture
def engine():
    return ScriptedEngine(snapshot_unit=16)


@pytest.fixture
def repeat_cache_mib():
    return 0


@pytest.fixture
def pipeline(checkpoint, engine, repeat_cache_mib):
    return Pipeline(checkpoint, engine, ModelSettings(model="unused", repeat_cache_mib=repeat_cache_mib))


@pytest.fixture
def decide(pipeline, make_request):
    return lambda questions, state=STATE: asyncio.ensure_future(pipeline.decide(make_request(state, questions)))


def prefix_requests(engine):
    return [length for length, _, labels in engine.calls if labels == 1]


async def test_concurrent_requests_wait_for_one_prefix_request(decide, engine):
    engine.gate.clear()
    tasks = [decide({name: question}) for name, question in samples.short_questions(8, 0).items()]
    await until(lambda: engine.calls)
    engine.gate.set()
    results = await asyncio.gather(*tasks)
    [length] = prefix_requests(engine)
    assert [cached for _, cached, _ in engine.calls] == [0] + [length - 1] * 8
    assert sum(r.usage.computed_tokens for r in results) == sum(total - cached for total, cached, _ in engine.calls)


async def test_the_first_callers_leaving_does_not_cancel_the_prefix_request(pipeline, decide, engine):
    engine.gate.clear()
    first = decide({"q": samples.noul()})
    await until(lambda: engine.calls)
    second = decide({"q": samples.score()})
    [flight] = pipeline._prefixes._flights.values()
    await until(lambda: flight.callers == 2)
    first.cancel()
    await asyncio.wait([first])
    engine.gate.set()
    assert (await second).usage.computed_tokens == sum(total - cached for total, cached, _ in engine.calls)
    assert len(prefix_requests(engine)) == 1


async def test_the_last_callers_leaving_drops_the_prefix_request(decide, engine):
    engine.gate.clear()
    only = decide({"q": samples.noul()})
    await until(lambda: engine.running)
    only.cancel()
    await until(lambda: not engine.running)
    engine.gate.set()
    await decide({"q": samples.noul()})
    assert len(prefix_requests(engine)) == 2


async def test_a_warm_state_needs_no_prefix_request(decide, engine):
    await decide({"q": samples.noul()})
    await decide({"q": samples.score()})
    assert len(prefix_requests(engine)) == 1


async def test_a_reported_miss_corrects_the_belief_that_a_state_is_warm(decide, engine):
    await decide({"q": samples.noul()})
    engine.checkpoints.clear()
    await decide({"q": samples.score()})
    assert len(prefix_requests(engine)) == 1
    await decide(samples.short_questions(8, 0))
    assert len(prefix_requests(engine)) == 2


async def test_a_state_that_is_evicted_in_the_middle_of_a_request_is_put_back(decide, engine):
    await decide({"q": samples.noul()})
    engine.checkpoints.clear()
    usage = (await decide(samples.short_questions(4 * MAX_PROMPTS, 0))).usage
    assert len(prefix_requests(engine)) == 2
    assert sum(not cached for _, cached, labels in engine.calls if labels > 1) == MAX_PROMPTS
    assert usage.computed_tokens == sum(total - cached for total, cached, _ in engine.calls[2:])


async def test_a_burst_enters_only_as_fast_as_the_cache_has_room_and_a_caller_may_leave_the_queue(
    pipeline, decide, engine
):
    # Each request takes a little over a fifth, so three fit in three quarters.
    engine.cache_tokens = 2700
    engine.gate.clear()
    tasks = [decide({"q": samples.noul()}, samples.words(500, index)) for index in range(10)]
    await until(lambda: pipeline.backlog._requests == 10 and engine.running >= 3)
    assert engine.running == 3
    for leaving in (tasks.pop(3), tasks.pop(0)):
        leaving.cancel()
    await until(lambda: len(engine.calls) == 4)
    engine.gate.set()
    assert len(await asyncio.gather(*tasks)) == 8
    assert pipeline._admission._taken == pytest.approx(0)


async def test_large_requests_do_not_keep_the_next_caller_out_until_they_end(decide, engine):
    engine.cache_tokens = 2700
    large = [decide(samples.short_questions(1000, index)) for index in range(2)]
    await until(lambda: len(engine.calls) > 2 * MAX_PROMPTS)
    await decide({"q": samples.noul()}, "Wet.")
    assert not all(task.done() for task in large)
    await asyncio.gather(*large)


async def test_a_state_that_may_have_been_evicted_is_not_trusted(decide, engine):
    await decide({"q": samples.noul()})
    engine.checkpoints.clear()
    engine.turnover += 1
    usage = (await decide(samples.short_questions(8, 0))).usage
    assert usage.computed_tokens < 1.15 * usage.input_tokens


async def test_a_state_is_trusted_until_other_states_have_used_half_of_the_cache(decide, engine):
    engine.cache_tokens = 4000
    states = [samples.words(500, index) for index in range(5)]
    for state in states[:4] * 5:
        await decide(samples.short_questions(4, 0), state)
    assert len(prefix_requests(engine)) == 4
    await decide({"q": samples.noul()}, states[4])
    await decide({"q": samples.noul()}, states[1])
    assert len(prefix_requests(engine)) == 5
    await decide({"q": samples.noul()}, states[0])
    assert len(prefix_requests(engine)) == 6


async def test_a_short_state_gets_a_prefix_request_only_when_many_questions_share_it(decide, engine):
    await decide({"q": samples.noul()}, "Wet.")
    assert not prefix_requests(engine)
    await decide(samples.short_questions(8, 0), "Wet.")
    assert len(prefix_requests(engine)) == 1


async def test_an_attention_only_model_gets_no_prefix_request(decide, engine):
    engine.snapshot_unit = None
    await decide(samples.short_questions(8, 0))
    assert len(engine.calls) == 8


async def test_a_failed_prefix_request_is_tried_again_by_the_next_caller(decide, engine):
    def fail(_):
        raise EngineError("gone")

    engine.fault = fail
    with pytest.raises(EngineError, match="gone"):
        await decide({"q": samples.noul()})
    engine.fault = None
    await decide({"q": samples.noul()})
    # The first caller tried twice, the second time under a new salt.
    assert len(prefix_requests(engine)) == 3


@pytest.mark.parametrize(("width", "sizes"), [(2, [2]), (128, [128]), (129, [128, 1]), (255, [128, 127])])
async def test_options_go_in_chunks_and_later_ones_ride_the_cache(decide, engine, width, sizes):
    [p] = (await decide({"q": samples.choice(width)}, "Wet.")).probabilities
    assert [labels for _, _, labels in engine.calls] == sizes
    assert all(total - cached <= 16 for total, cached, _ in engine.calls[1:])
    assert len(p) == width and math.isclose(sum(p), 1)


@pytest.mark.parametrize("value", [None, math.nan, -math.inf, math.inf, 0.5, -9999.0, True, "-1", 0.0])
async def test_a_reply_that_is_no_set_of_logprobs_is_an_error(decide, engine, value):
    engine.fault = lambda reply: Reply(dict.fromkeys(reply.logprobs, value), 0)
    with pytest.raises(EngineError):
        await decide({"q": samples.noul()}, "Wet.")


async def test_a_request_with_one_question_too_long_reaches_no_engine(decide, engine):
    with pytest.raises(TooLongError):
        await decide({"fits": samples.noul(), "too long": samples.noul(samples.words(8000, 0))})
    assert not engine.calls


async def test_a_large_request_holds_only_its_share_and_drops_it_when_cancelled(decide, engine):
    engine.snapshot_unit = None
    engine.gate.clear()
    large = decide(samples.short_questions(1000, 0))
    await until(lambda: engine.running == MAX_PROMPTS)
    small = decide({"q": samples.noul()})
    await until(lambda: engine.running == MAX_PROMPTS + 1)
    large.cancel()
    await until(lambda: engine.running == 1)
    engine.gate.set()
    await small
    assert len(engine.calls) == MAX_PROMPTS + 1


@pytest.mark.parametrize(("length", "together"), [(MAX_TOKENS // 4, 3), (MAX_TOKENS // 2, 1)])
async def test_long_questions_get_a_share_in_tokens(decide, engine, length, together):
    engine.snapshot_unit = None
    most = []
    engine.fault = lambda reply: most.append(engine.running + 1) or reply
    result = await decide({f"q{i}": samples.noul(samples.words(length, i)) for i in range(6)})
    assert len(result.probabilities) == 6
    assert max(most) == together


@pytest.mark.parametrize("repeat_cache_mib", [1])
class TestRepeats:
    async def test_an_exact_repeat_reaches_no_engine(self, decide, engine):
        first = await decide({"wide": samples.choice(255), "narrow": samples.noul()})
        engine.calls.clear()
        engine.turnover += 1
        again = await decide({"renamed": samples.noul(), "wide": samples.choice(255)})
        assert not engine.calls
        assert again.probabilities == first.probabilities[::-1]
        assert (again.usage.computed_tokens, again.usage.input_tokens) == (0, first.usage.input_tokens)

    async def test_repeated_and_new_questions_keep_their_places(self, decide, engine):
        await decide({"b": samples.choice(3), "d": samples.choice(5)})
        engine.calls.clear()
        result = await decide({name: samples.choice(width) for width, name in enumerate("abcde", 2)})
        assert [len(p) for p in result.probabilities] == [2, 3, 4, 5, 6]
        assert [labels for _, _, labels in engine.calls] == [2, 4, 6]

    async def test_another_state_or_wording_is_no_repeat(self, decide):
        await decide({"q": samples.noul()})
        for question, state in [(samples.noul(), STATE + " more"), (samples.noul("Is this praise?"), STATE)]:
            assert (await decide({"q": question}, state)).usage.computed_tokens > 0

    async def test_a_refused_reply_is_not_kept(self, decide, engine):
        engine.fault = lambda reply: Reply({}, 0) if len(reply.logprobs) == 3 else reply
        with pytest.raises(EngineError):
            await decide({"q": samples.choice(3)}, "Wet.")
        engine.fault = None
        assert (await decide({"q": samples.choice(3)}, "Wet.")).usage.computed_tokens > 0


@pytest.mark.parametrize(("repeat_cache_mib", "free"), [(0, [False, False]), (0.004, [True, False])])
async def test_the_repeat_cache_keeps_only_the_latest_answers_that_fit(decide, free):
    for index in range(20):
        await decide({"q": samples.noul()}, f"ticket {index}")
    again = [await decide({"q": samples.noul()}, f"ticket {index}") for index in (19, 0)]
    assert [result.usage.computed_tokens == 0 for result in again] == free
