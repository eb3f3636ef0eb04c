"""The oracle tests can fail: each fault that they exist for lands outside even the bfloat16 bound."""

import math

import pytest

from sayso import Decider
from sayso.runtime.engines import replies
from sayso.runtime.engines.base import Job, Output
from sayso.runtime.engines.completions import CompletionEngine
from sayso.runtime.engines.transformers.engine import TransformersEngine
from tests import releases, samples
from tests.oracle import BFLOAT16, FLOAT32, agrees, vector

STATE = samples.words(200, 129)


def ask(release, question):
    with Decider(release, engine="transformers") as decider:
        return vector(decider.decide(STATE, {"q": question}).answers["q"])


class InChunks(CompletionEngine):
    """The transformers engine, asked as vLLM is: for at most 128 labels in a call."""

    name, normalises = "chunks", False

    def __init__(self, *arguments):
        super().__init__(128, None)
        self.model = TransformersEngine(*arguments)

    async def complete(self, prompt, *, keep=0):
        [output] = (await self.model.run(Job([prompt]))).outputs
        total = math.log(sum(map(math.exp, output.logprobs))) if self.normalises else 0
        return Output([p - total for p in output.logprobs], computed_tokens=len(prompt))

    def close(self):
        self.model.close()


@pytest.fixture
def in_chunks(monkeypatch):
    monkeypatch.setattr("sayso.runtime.engines.transformers.engine.TransformersEngine", InChunks)


@pytest.mark.parametrize("width", [129, 255])
def test_chunks_of_128_merge_into_the_oracles_answer(jade_hybrid, oracle_for, in_chunks, width):
    question = samples.choice(width)
    assert agrees(ask(jade_hybrid, question), oracle_for(jade_hybrid).probabilities(STATE, question), FLOAT32)


@pytest.mark.parametrize(("width", "bounds"), [(129, BFLOAT16), (255, FLOAT32)])
def test_a_softmax_per_chunk_is_caught(jade_hybrid, oracle_for, in_chunks, monkeypatch, width, bounds):
    monkeypatch.setattr(InChunks, "normalises", True)
    # The replica's own check would refuse these outputs before the oracle saw them.
    monkeypatch.setattr(replies, "CHUNKED_MASS_TOLERANCE", math.inf)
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
