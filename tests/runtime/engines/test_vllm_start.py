"""A vLLM that would give wrong answers does not start, and the settings that its message names help."""

import re
from importlib import metadata
from unittest import mock

import pytest

from sayso import CheckpointError, Decider, EngineError, ResourceError
from sayso.runtime.engines.vllm import cache_check
from tests import samples, vllm_on_cpu
from tests.oracle import BFLOAT16, agrees, assert_agrees, vector

LONG = pytest.mark.long
FAULTY = "tests.runtime.engines.faulty_scheduler"


@pytest.mark.vllm
def test_the_tests_run_the_release_that_users_install():
    import vllm

    assert vllm.__version__ == vllm_on_cpu.VERSION


@pytest.mark.parametrize("installed", ["0.32.0", "0.35.0rc1", "0.35.1", "0.36.0+cpu"])
def test_a_vllm_that_has_not_been_tested_is_refused_before_it_starts(llama, monkeypatch, installed):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: installed if name == "vllm" else version(name))
    with pytest.raises(ResourceError, match=f"vLLM {re.escape(installed)} is installed.*vllm extra"):
        Decider(llama, engine="vllm")


@pytest.mark.vllm
@LONG
@pytest.mark.parametrize(
    "engine_args", [{"enable_lora_embedding_modules": False}, {"lora_target_modules": ["o_proj", "qkv_proj"]}], ids=min
)
def test_an_adapter_whose_head_vllm_leaves_out_stops_the_start(jade_llama, engine_args):
    with pytest.raises(CheckpointError, match=f"silently drop .* such as lm_head.*{min(engine_args)}"):
        Decider(jade_llama, engine="vllm", engine_args=engine_args)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("fault", "case"),
    [
        pytest.param("wrong_at_a_states_end", "a new state,", marks=LONG),
        pytest.param("wrong_in_the_next_step", "a new state,", marks=LONG),
        ("wrong_at_a_blocks_end", "a state that is cached up to a block's end"),
    ],
)
def test_checkpoints_at_wrong_positions_stop_the_start(hybrid, fault, case):
    with pytest.raises(EngineError, match=f'cache gives wrong answers here. For {case}.*"scheduler_cls": null'):
        Decider(hybrid, engine="vllm", engine_args={"scheduler_cls": f"{FAULTY}.{fault}"})


def answers_about_a_growing_state(release, oracle, **engine_args):
    """Pairs of an answer and the oracle's. The states part just after a block's end, and the last ones share it."""
    opening, question = samples.words(660, "opening").split(), samples.choice(17)
    states = [" ".join(opening[:200]), *(" ".join([*opening, samples.words(200, ending)]) for ending in "abc")]
    # This makes a block 640 tokens on every CPU.
    engine_args |= {"mamba_ssm_cache_dtype": "float32"}
    with Decider(release, engine="vllm", engine_args=engine_args) as decider:
        answers = [decider.decide(state, {"q": question}).answers["q"] for state in states]
    return zip(answers, (oracle.probabilities(state, question) for state in states), strict=True)


@pytest.mark.vllm
@LONG
def test_without_the_check_wrong_positions_give_wrong_answers(jade_hybrid, oracle_for, monkeypatch):
    monkeypatch.setattr(cache_check, "check", mock.AsyncMock())
    faulty = f"{FAULTY}.wrong_at_a_blocks_end"
    pairs = answers_about_a_growing_state(jade_hybrid, oracle_for(jade_hybrid), scheduler_cls=faulty)
    assert not all(agrees(vector(answer), expected, BFLOAT16) for answer, expected in pairs)


@pytest.mark.vllm
@LONG
@pytest.mark.parametrize("remedy", [{"scheduler_cls": None}, {"enable_prefix_caching": False}], ids=min)
def test_each_remedy_starts_and_matches_the_oracle(jade_hybrid, oracle_for, remedy):
    for answer, expected in answers_about_a_growing_state(jade_hybrid, oracle_for(jade_hybrid), **remedy):
        assert_agrees(answer, expected, BFLOAT16)
