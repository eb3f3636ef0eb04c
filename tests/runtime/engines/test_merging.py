"""An adapter that is merged into its base model, and one that is not."""

import dataclasses

import pytest
import torch

from sayso import Decider, SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import merging
from tests import releases, samples
from tests.oracle import BFLOAT16, FLOAT32, agrees, assert_agrees

VLLM = [pytest.mark.vllm, pytest.mark.long]


@pytest.fixture
def jade_tied(tmp_path):
    """As the small Qwen3.5 models are: the head is the embeddings, which the adapter must leave as they are."""
    base = releases.tiny_hybrid(tmp_path / "base", multimodal=True, tie_word_embeddings=True)
    return releases.jade(tmp_path / "jade", base, head_rank=256)


def test_an_adapter_is_merged_unless_the_user_says_no(checkpoint):
    settings = [ModelSettings(model="m", dtype="bfloat16", merge_adapter=merge) for merge in (None, False)]
    assert [merging.should_merge(checkpoint.weights, each) for each in settings] == [True, False]


def test_a_weight_is_rounded_once_however_it_is_cut_into_blocks(monkeypatch):
    monkeypatch.setattr(merging, "_BLOCK_WEIGHTS", 100)
    draw = torch.Generator().manual_seed(0)
    # Small integers and powers of two, so that float32 is exact and only the last rounding is left.
    weight, a, b = (torch.randint(-99, 99, shape, generator=draw) for shape in ((37, 24), (4, 24), (37, 4)))
    found = merging.merged(weight.bfloat16(), a / 64, b / 64, torch.bfloat16)
    assert found.equal((weight + b.double() @ a.double() / 4096).bfloat16())


@pytest.mark.parametrize(
    ("engine", "release", "merge", "bounds"),
    [
        ("transformers", "jade_llama", False, FLOAT32),
        pytest.param("vllm", "jade_tied", True, BFLOAT16, marks=VLLM),
        pytest.param("vllm", "jade_large_logits", False, BFLOAT16, marks=pytest.mark.vllm),
        pytest.param("vllm", "jade_large_logits", True, BFLOAT16, marks=VLLM),
        ("transformers", "jade_large_logits", True, BFLOAT16),
    ],
)
def test_either_way_matches_the_oracle(request, oracle_for, engine, release, merge, bounds):
    folder, question = request.getfixturevalue(release), samples.choice(17)
    dtype = "float32" if bounds is FLOAT32 else "bfloat16"
    with Decider(folder, engine=engine, dtype=dtype, merge_adapter=merge) as decider:
        answer = decider.decide("The box was wet.", {"q": question}).answers["q"]
    assert_agrees(answer, oracle_for(folder).probabilities("The box was wet.", question), bounds)


def test_rounding_large_logits_to_bfloat16_would_break_that_bound(oracle_for, jade_large_logits):
    oracle, question = oracle_for(jade_large_logits), samples.choice(17)
    tokens, codes = oracle.prompt("The box was wet.", question)
    logits = oracle.logits(tokens)[oracle.tokenizer.convert_tokens_to_ids(codes)]
    rounded = (logits.bfloat16().double() / oracle.temperature).softmax(-1).tolist()
    assert logits.min() > 30
    assert not agrees(rounded, oracle.probabilities("The box was wet.", question), BFLOAT16)


@pytest.mark.parametrize(
    ("is_quantized", "engine_args", "obstacle"),
    [
        (True, {}, "a quantized base"),
        (False, {"quantization": "fp8"}, "quantization"),
        (False, {"max_loras": 1}, "lora"),
    ],
)
def test_what_rules_merging_out_turns_the_default_off_and_refuses_the_setting(
    checkpoint, caplog, is_quantized, engine_args, obstacle
):
    backbone = dataclasses.replace(checkpoint.weights.backbone, quantized=is_quantized)
    weights = dataclasses.replace(checkpoint.weights, backbone=backbone)
    settings = ModelSettings(model="m", engine_args=engine_args)
    merging.check(weights, settings)
    assert not merging.should_merge(weights, settings)
    assert caplog.text.count(obstacle) == 1
    with pytest.raises(SettingsError, match=obstacle):
        merging.check(weights, ModelSettings(model="m", engine_args=engine_args, merge_adapter=True))
