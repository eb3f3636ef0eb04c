"""The oracle tests can fail: each fault that they exist for lands outside even the bfloat16 bound."""

import math

import pytest

from sayso import Decider
from sayso.engines import chunks
from sayso.engines.transformers.engine import TransformersEngine
from tests import releases, samples
from tests.oracle import BFLOAT16, FLOAT32, agrees, vector

STATE = samples.words(200, 129)


def ask(release, question):
    with Decider(release, engine="transformers") as decider:
        return vector(decider.decide(STATE, {"q": question}).answers["q"])


@pytest.mark.parametrize("width", [129, 255])
def test_chunks_of_128_merge_into_the_oracles_answer(jade_hybrid, oracle_for, monkeypatch, width):
    monkeypatch.setattr(TransformersEngine, "max_labels", 128)
    question = samples.choice(width)
    assert agrees(ask(jade_hybrid, question), oracle_for(jade_hybrid).probabilities(STATE, question), FLOAT32)


@pytest.mark.parametrize(("width", "bounds"), [(129, BFLOAT16), (255, FLOAT32)])
def test_a_softmax_per_chunk_is_caught(jade_hybrid, oracle_for, monkeypatch, width, bounds):
    def normalised(reply, labels):
        total = math.log(sum(math.exp(reply.logprobs[label]) for label in labels))
        return [reply.logprobs[label] - total for label in labels]

    monkeypatch.setattr(TransformersEngine, "max_labels", 128)
    monkeypatch.setattr(chunks, "read_logprobs", normalised)
    question = samples.choice(width)
    assert not agrees(ask(jade_hybrid, question), oracle_for(jade_hybrid).probabilities(STATE, question), bounds)


@pytest.mark.parametrize("lost", ["lm_head", "layers.", "linear_attn", "self_attn", "mlp"])
def test_a_partly_applied_adapter_is_caught(jade_hybrid, oracle_for, copy_of, lost):
    partial = releases.edit_adapter(
        copy_of(jade_hybrid), lambda tensors: {key: value * (lost not in key) for key, value in tensors.items()}
    )
    question = samples.choice(129)
    assert not agrees(ask(partial, question), oracle_for(jade_hybrid).probabilities(STATE, question), BFLOAT16)


def test_the_wrong_state_is_caught(jade_hybrid, oracle_for):
    oracle, question = oracle_for(jade_hybrid), samples.choice(129)
    other = oracle.probabilities(samples.words(200, "another"), question)
    assert not agrees(other, oracle.probabilities(STATE, question), BFLOAT16)
