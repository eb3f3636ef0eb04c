"""An adapter of rank 8 with a head of rank 256, on the layout of JADE's real base."""

import pytest

from sayso import Decider
from tests import releases, samples
from tests.oracle import BFLOAT16, FLOAT32, assert_agrees


@pytest.mark.parametrize(
    ("engine", "bounds"),
    [("transformers", FLOAT32), pytest.param("vllm", BFLOAT16, marks=[pytest.mark.vllm, pytest.mark.long])],
)
def test_a_rank_that_the_config_does_not_list_gets_the_configs_scale(
    jade_real_layout, oracle_for, copy_of, engine, bounds
):
    question = samples.choice(8)
    with Decider(releases.without_patterns(copy_of(jade_real_layout)), engine=engine, merge_adapter=False) as decider:
        answer = decider.decide("The box was wet.", {"q": question}).answers["q"]
    assert_agrees(answer, oracle_for(jade_real_layout).probabilities("The box was wet.", question), bounds)
