"""Both engines against the oracle. One engine is alive at a time, and every test runs on each."""

import asyncio
from dataclasses import dataclass
from unittest import mock

import pytest

from sayso import Decider
from sayso.runtime.engines.vllm import cache_check
from tests import samples
from tests.features import read_features
from tests.oracle import BFLOAT16, FLOAT32, Oracle, assert_agrees, vector

# Of a hybrid model in vLLM. A checkpoint takes four.
BLOCKS = 120
# Its tokens in a block. That follows the recurrent state's type, which vLLM would choose by the CPU's instructions.
BLOCK = 640
SMALL_CACHE = {"num_gpu_blocks_override": BLOCKS, "mamba_ssm_cache_dtype": "float32"}


@dataclass
class Subject:
    decider: Decider
    oracle: Oracle
    bounds: tuple
    is_hybrid: bool

    def check(self, state, questions, decision):
        assert list(decision.answers) == list(questions)
        for name, question in questions.items():
            assert_agrees(decision.answers[name], self.oracle.probabilities(state, question), self.bounds)

    def ask(self, state, questions):
        decision = self.decider.decide(state, questions)
        self.check(state, questions, decision)
        return decision.usage


@pytest.fixture(
    scope="module",
    ids=" ".join,
    params=[
        pytest.param(("transformers", "jade_smol", "float32"), marks=pytest.mark.long),
        ("transformers", "jade_hybrid", "float32"),
        pytest.param(("transformers", "jade_hybrid", "bfloat16"), marks=pytest.mark.long),
        pytest.param(("vllm", "jade_smol", "float32"), marks=[pytest.mark.vllm, pytest.mark.long]),
        pytest.param(("vllm", "jade_hybrid", "bfloat16"), marks=pytest.mark.vllm),
    ],
)
def subject(request, oracle_for):
    engine, release, dtype = request.param
    folder = request.getfixturevalue(release)
    # Without the repeat cache, so that a second asking reaches the engine.
    small = SMALL_CACHE if (engine, release) == ("vllm", "jade_hybrid") else {}
    with Decider(folder, engine=engine, dtype=dtype, repeat_cache_mib=0, engine_args=small) as decider:
        yield Subject(decider, oracle_for(folder), FLOAT32 if dtype == "float32" else BFLOAT16, "hybrid" in release)


@pytest.mark.parametrize("width", samples.WIDTHS)
def test_a_choice_matches_cold_and_cached(subject, width):
    state, questions = samples.words(200, width), {"q": samples.choice(width)}
    cold = subject.ask(state, questions)
    cached = subject.ask(state, questions)
    assert cold.cached_tokens < 64
    assert cached.cached_tokens >= 200


def test_every_type_matches_about_a_json_state(subject):
    subject.ask([{"from": "客户", "text": "箱子湿了 😞", "n": None}, 1.5], samples.mixed())


async def test_the_features_that_a_learned_fit_reads_match(subject):
    state = samples.words(200, "features")
    found = await read_features(subject.decider, state)
    assert abs(subject.oracle.features(state) - found).max() < subject.bounds[1]


def test_a_new_question_rides_the_cached_state(subject):
    state = samples.words(300, "follow-up")
    subject.ask(state, {"q": samples.noul()})
    usage = subject.ask(state, {"q": samples.score()})
    assert usage.cached_tokens >= 300


@pytest.mark.only("hybrid")
def test_questions_about_one_state_do_not_push_another_out_of_the_cache(subject):
    quiet, busy = samples.words(300, "quiet"), samples.words(150, "busy")
    subject.decider.decide(quiet, {"q": samples.noul()})
    for turn in range(BLOCKS // 8):
        subject.decider.decide(busy, samples.short_questions(4, f"busy {turn}"))
    assert subject.ask(quiet, {"q": samples.score()}).computed_tokens < 100


@pytest.mark.only("vllm jade_hybrid")
def test_states_that_fill_half_of_the_cache_stay_there_while_many_questions_run(subject):
    # A little over half, so that the replica's record doubts each one when its turn comes.
    states = [samples.words(150, f"resident {i}") for i in range(BLOCKS // 7)]
    for visit in range(3):
        for index, state in enumerate(states):
            questions = samples.short_questions(1 if index else BLOCKS // 4, f"visit {visit}")
            usage = subject.decider.decide(state, questions).usage
            assert not visit or usage.computed_tokens < usage.input_tokens - 150 + 16 * len(questions) + 1


@pytest.mark.only("hybrid")
async def test_a_burst_that_is_larger_than_the_cache_still_computes_each_state_once(subject):
    asked = [(samples.words(100, f"burst {i}"), samples.short_questions(2, i)) for i in range(BLOCKS // 4 + 2)]
    usages = [decision.usage for decision in await asyncio.gather(*(subject.decider.adecide(*a) for a in asked))]
    assert all(usage.computed_tokens <= usage.input_tokens + (2 + 1) * 16 for usage in usages)


def test_a_transcript_that_grows_computes_little_more_than_its_new_turn(subject):
    turns = [{"text": samples.words(200, "first turn")}]
    subject.ask(turns, {"q": samples.noul()})
    usage = subject.ask([*turns, {"text": samples.words(30, "second turn")}], {"q": samples.noul()})
    assert usage.cached_tokens >= 200


@pytest.mark.only("vllm jade_hybrid")
def test_states_that_part_just_after_a_block_resume_from_the_right_place(subject):
    opening, question = samples.words(BLOCK + 20, "opening").split(), {"q": samples.noul()}
    # The second state is continued from the first, across the block's end, and the others share that block with it.
    subject.ask(" ".join(opening[:200]), question)
    for ending in ("a", "b", "c"):
        usage = subject.ask(" ".join([*opening, samples.words(200, ending)]), {"q": samples.choice(17)})
    assert usage.cached_tokens >= BLOCK


@pytest.mark.only("vllm jade_hybrid")
def test_states_that_share_an_opening_resume_from_its_end(subject):
    opening, questions = samples.words(300, "shared opening"), {"q": samples.choice(17)}
    states = [f"{opening} {samples.words(220, ending)}" for ending in "abc"]
    decisions = subject.decider.decide_many(states[:2], questions)
    for state, decision in zip(states, decisions, strict=False):
        subject.check(state, questions, decision)
    assert subject.ask(states[2], questions).cached_tokens >= 300


@pytest.mark.only("vllm jade_hybrid")
def test_questions_match_when_a_new_turn_runs_past_a_blocks_end(subject):
    words = samples.words(BLOCK + 60, "past the end").split()
    for length in (BLOCK - 150, BLOCK - 75, BLOCK + 60):
        usage = subject.ask(" ".join(words[:length]), samples.mixed())
    assert usage.computed_tokens < usage.input_tokens - BLOCK + 150


@pytest.mark.parametrize("length", [213, 767, 1290])
def test_no_request_computes_more_than_its_floor_and_a_cache_unit_for_each_prompt(subject, length):
    usage = subject.decider.decide(samples.words(length, "floor"), samples.short_questions(8, length)).usage
    # On a CPU, an attention-only model's block is 32 tokens and a hybrid model's unit is 8.
    assert usage.computed_tokens <= usage.input_tokens + (8 + 1) * (8 if subject.is_hybrid else 32)


def test_short_states_of_mixed_length_match_when_they_are_asked_together(subject):
    states, questions = [samples.words(3 + 11 * i, f"mixed {i}") for i in range(12)], {"q": samples.choice(5)}
    for state, decision in zip(states, subject.decider.decide_many(states, questions), strict=True):
        subject.check(state, questions, decision)


@pytest.mark.only("transformers")
def test_short_new_states_share_passes_and_one_that_comes_back_is_kept(subject):
    states = [samples.words(60, f"pooled {i}") for i in range(24)]
    reader = subject.decider._replica.engine._reader
    with mock.patch.object(reader, "_model", mock.Mock(wraps=reader._model)) as model:
        subject.decider.decide_many(states, {"q": samples.noul()})
    assert 0 < model.call_count < len(states)
    subject.decider.decide_many(states, {"q": samples.noul("Is it wet?")})
    third = subject.decider.decide_many(states, {"q": samples.noul("Is it late?")})
    assert all(decision.usage.cached_tokens >= 60 for decision in third)


@pytest.mark.only("transformers")
def test_an_opening_that_states_share_is_kept_when_they_come_one_at_a_time(subject):
    opening, questions = samples.words(100, "opening"), {"q": samples.noul()}
    *_, third = [subject.ask(f"{opening} {samples.words(20, seed)}", questions) for seed in range(3)]
    assert third.cached_tokens >= 100


def test_later_chunks_do_not_compute_the_option_list_again(subject):
    usage = subject.ask(samples.words(100, "wide"), {"q": samples.choice(255)})
    assert usage.computed_tokens <= 1.05 * usage.input_tokens


async def test_narrow_and_wide_questions_sent_together_match_their_answers_alone(subject):
    states = [samples.words(150, "together"), samples.words(40, "apart")]
    asked = [(states[i % 2], {"q": samples.choice(width)}) for i, width in enumerate([2, 255, 129, 3, 1, 17])]
    asked.append((states[0], {"wide": samples.choice(130), "narrow": samples.noul()}))
    together = await asyncio.gather(*(subject.decider.adecide(*request) for request in asked))
    for (state, questions), decision in zip(asked, together, strict=True):
        subject.check(state, questions, decision)
        for name, question in questions.items():
            alone = await subject.decider.adecide(state, {name: question})
            assert_agrees(decision.answers[name], vector(alone.answers[name]), subject.bounds)


@pytest.mark.long
@pytest.mark.only("vllm")
def test_the_parts_of_the_start_that_only_a_gpu_runs_pass_and_use_the_cache(subject, monkeypatch):
    replica = subject.decider._replica
    engine, checkpoint, generate = replica.engine, replica.checkpoint, replica.engine._llm.generate
    counts = []

    def counting(request, params, *args, **kwargs):
        counts.append(len(params.logprob_token_ids))
        return generate(request, params, *args, **kwargs)

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, subject.decider._background.loop).result()

    monkeypatch.setattr(engine._llm, "generate", counting)
    run(engine._compile_label_kernels())
    compiled = set(counts)
    for width in (2, 9, 33, 150):
        subject.decider.decide("A box.", {"q": samples.choice(width)})
    assert set(counts) == compiled

    with mock.patch.object(engine, "record_request") as note:
        run(cache_check.check(engine, checkpoint.weights, checkpoint.family.tokenizer, engine._llm.vllm_config, "cuda"))
    block, unit = engine.block_size, engine.snapshot_unit or engine.block_size
    hits = {cached_tokens for _, cached_tokens in (call.args for call in note.call_args_list)}
    # A state that grows across a block's end takes one step, so it leaves no snapshot at that end.
    assert hits == {0, max(block - unit, unit), block + unit, 6 * block, 6 * block + unit}
