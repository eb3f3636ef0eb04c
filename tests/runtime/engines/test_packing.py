"""The packed pass, and the arithmetic of `dtype: auto` on a CPU with bfloat16."""

import asyncio
import random
from contextlib import contextmanager

import pytest

from sayso import Decider
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.base import Job
from sayso.runtime.prompts import Prefix, Prompt
from tests import pictures, samples
from tests.oracle import BFLOAT16, assert_agrees, vector

# The bounds of `dtype: auto` on SmolLM2-135M, in the form of those in tests/oracle.py.
AUTO = (0.025, 0.12)


@pytest.fixture(scope="module")
def decider(llama):
    with Decider(llama, engine="transformers", dtype="float32", repeat_cache_mib=0) as decider:
        yield decider


@contextmanager
def rows_into(module):
    """Yields the batch size and the length of each input that `module` gets."""
    shapes = []
    with module.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape[:2]))):
        yield shapes


def test_a_new_state_and_its_questions_take_one_pass_whose_last_layer_computes_only_the_answers(decider):
    layers = decider._replica.engine._reader._model.model.layers
    for seed in range(2):
        decider.decide(samples.words(20, seed), {"q": samples.noul()})
    with rows_into(layers[0].mlp.down_proj) as first, rows_into(layers[-1].mlp.down_proj) as last:
        usage = decider.decide(samples.words(300, "one pass"), samples.short_questions(8, 0)).usage
    assert first == [(1, usage.computed_tokens)]
    assert usage.computed_tokens <= usage.input_tokens
    assert last == [(1, 8)]


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 0.1)])
async def test_states_that_begin_alike_in_any_way_are_read_together_as_each_is_alone(
    llama, open_checkpoint, dtype, bound
):
    import torch
    from transformers import AutoModelForCausalLM

    from sayso.runtime.engines.transformers.engine import TransformersEngine

    weights, draw = open_checkpoint(llama).weights, random.Random(0)
    labels, plain = weights.labels[:8], AutoModelForCausalLM.from_pretrained(llama, dtype="float32")
    engine = TransformersEngine(weights, ModelSettings(model=str(llama), dtype=dtype), "cpu")

    def tokens(most):
        return draw.choices(range(100, 5000), k=draw.randint(1, most))

    states = [tokens(40)]
    for _ in range(4):
        for _ in range(8):
            earlier = draw.choice(states)
            states.append(earlier[: draw.randint(0, 2 * len(earlier))] + tokens(draw.choice([1, 40, 300])))
        prefixes = map(Prefix, draw.sample(states, 8))
        jobs = [Job([Prompt(prefix, tokens(90), labels) for _ in range(draw.randint(1, 4))]) for prefix in prefixes]
        for job, result in zip(jobs, await asyncio.gather(*map(engine.run, jobs)), strict=True):
            for prompt, output in zip(job.prompts, result.outputs, strict=True):
                logits = plain(torch.tensor([prompt.tokens]), logits_to_keep=1).logits[0, -1, labels]
                assert output.features == pytest.approx((logits - logits.mean()).tolist(), abs=bound)
    engine.close()


def test_auto_is_float32_on_a_cpu_without_bfloat16(llama, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bw": True})
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX512")
    with Decider(llama, engine="transformers", device="cpu") as decider:
        assert decider._replica.engine.precision == "float32"


def test_auto_multiplies_in_bfloat16_sums_in_float32_and_stays_near_the_oracle(smol, oracle_for, cpu_with_bfloat16):
    import torch

    questions, seen = {"a": samples.noul(), "b": samples.choice(8), "c": samples.score()}, set()
    with Decider(smol, engine="transformers", device="cpu") as decider:
        model = decider._replica.engine._reader._model.model
        for module in (model.layers[1].mlp.down_proj, model.layers[1], model.norm):
            module.register_forward_hook(lambda module, _, output: seen.add((type(module).__name__, output.dtype)))
        state = samples.words(100, "auto")
        for name, answer in decider.decide(state, questions).answers.items():
            assert_agrees(answer, oracle_for(smol).probabilities(state, questions[name]), AUTO)
    assert seen == {("Linear", torch.bfloat16), ("LlamaDecoderLayer", torch.float32), ("LlamaRMSNorm", torch.float32)}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("jev", {}),
        ("kev-attention", {}),
        ("lora", {"merge_adapter": False}),
        *(pytest.param(name, {}, marks=pytest.mark.long) for name in ("kev", "clef", "d3", "decider-images")),
    ],
)
def test_auto_stays_near_float32_with_images_scorers_and_adapters(release_of, cpu_with_bfloat16, name, settings):
    def answers(dtype):
        with Decider(release_of(name), engine="transformers", device="cpu", dtype=dtype, **settings) as decider:
            images = [pictures.shape()] if decider.provenance.max_images else []
            questions = {"a": samples.noul(), "b": samples.choice(5)}
            found = decider.decide(samples.words(60, "auto"), questions, images=images).answers.values()
            return list(found), decider._replica.engine._reader.layout

    (found, layout), (exact, exact_layout) = answers("auto"), answers("float32")
    assert layout == exact_layout
    for answer, expected in zip(found, exact, strict=True):
        assert_agrees(answer, vector(expected), BFLOAT16)
