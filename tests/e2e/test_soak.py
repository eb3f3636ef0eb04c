"""The short form of `make soak`. tests/e2e/test_vllm_cluster.py has the faults of vLLM's own process."""

import pytest

from tests import soak


@pytest.mark.long
def test_no_call_through_the_sdk_fails_or_is_wrong_under_faults(llama, oracle_for):
    outcomes = soak.run(llama, oracle_for(llama), (*soak.PROXY, *soak.SHORT), engine="transformers", haproxy=False)
    assert {outcome.fault: outcome.problems for outcome in outcomes if outcome.problems} == {}
    assert all(outcome.tally.seconds for outcome in outcomes)
