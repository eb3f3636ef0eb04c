"""A rank-256 adapter with its head, on the layout of JADE's real base."""

import pytest

from sayso import CheckpointError, Decider
from tests import samples
from tests.oracle import BFLOAT16, FLOAT32, assert_agrees

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("engine", "bounds"), [("transformers", FLOAT32), pytest.param("vllm", BFLOAT16, marks=pytest.mark.vllm)]
)
def test_rank_256_matches_the_oracle(jade_real_layout, oracle_for, engine, bounds):
    question = samples.choice(8)
    with Decider(jade_real_layout, engine=engine) as decider:
        answer = decider.decide("The box was wet.", {"q": question}).answers["q"]
    assert_agrees(answer, oracle_for(jade_real_layout).probabilities("The box was wet.", question), bounds)


@pytest.mark.vllm
def test_layers_that_the_running_vllm_leaves_out_stop_the_start(jade_hybrid):
    with pytest.raises(CheckpointError, match="vLLM would silently drop"):
        Decider(jade_hybrid, engine="vllm", engine_args={"lora_target_modules": ["o_proj"]})
