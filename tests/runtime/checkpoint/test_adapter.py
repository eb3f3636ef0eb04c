"""Adapters that an engine would apply only in part are refused before any engine starts."""

import pytest
import torch
from safetensors.torch import load_file

from sayso import CheckpointError, Decider
from tests import samples
from tests.oracle import FLOAT32, Oracle, assert_agrees
from tests.releases import edit_adapter, edit_json, seal, without_patterns

HEAD_A = "base_model.model.lm_head.lora_A.weight"
HEAD_COPY = "base_model.model.lm_head.base_layer.weight"


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): value for key, value in tensors.items()}


def without(part):
    return lambda tensors: {key: value for key, value in tensors.items() if part not in key}


@pytest.mark.parametrize(
    ("release", "old", "new"),
    [
        ("jade_hybrid", "model.layers.", "model.language_model.layers."),
        ("jade_real_layout", "model.language_model.layers.", "language_model.model.layers."),
    ],
)
def test_each_spelling_that_vllm_reads_finds_the_same_layers(request, copy_of, open_checkpoint, release, old, new):
    original = request.getfixturevalue(release)
    respelt = open_checkpoint(edit_adapter(copy_of(original), renamed(old, new))).weights.adapter
    assert any(new in layer.key for layer in respelt.layers.values())
    assert respelt.layers.keys() == open_checkpoint(original).weights.adapter.layers.keys()


@pytest.mark.parametrize(
    ("release", "old", "new"),
    [
        ("jade_real_layout", "model.language_model.layers.", "model.layers."),
        ("jade_hybrid", "model.layers.", "language_model.model.layers."),
        ("jade_llama", "model.layers.", "model.language_model.layers."),
        ("jade_llama", "layers.1.mlp.up_proj", "layers.9.mlp.up_proj"),
    ],
)
def test_weights_that_vllm_would_silently_drop_are_refused(request, copy_of, release, old, new):
    folder = edit_adapter(copy_of(request.getfixturevalue(release)), renamed(old, new))
    with pytest.raises(CheckpointError, match="vLLM would silently drop"):
        Decider(folder, engine="vllm")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (without("lm_head"), "no weights for lm_head"),
        (without("in_proj_qkv"), "in_proj_z is adapted without in_proj_qkv"),
        (without("up_proj.lora_B"), r"up_proj.lora_B.weight should have the shape \(512, 8\)"),
        (without("up_proj.lora_A"), r"up_proj.lora_A.weight should have the shape \(8, 256\)"),
        (
            lambda tensors: tensors | {HEAD_A: tensors[HEAD_A][:4].clone()},
            r"lora_B.weight should have the shape \(49152, 4\)",
        ),
        (without("lora"), "no LoRA weights"),
        (lambda tensors: tensors | {"base_model.model.model.norm.weight": torch.ones(256)}, "not a LoRA weight"),
    ],
)
def test_an_incomplete_adapter_is_refused(jade_hybrid, copy_of, open_checkpoint, change, reason):
    with pytest.raises(CheckpointError, match=reason):
        open_checkpoint(edit_adapter(copy_of(jade_hybrid), change))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("modules_to_save", ["lm_head"]),
        ("use_dora", True),
        ("bias", "all"),
        ("init_lora_weights", "pissa"),
        ("r", 0),
        ("rank_pattern", ["lm_head"]),
        ("rank_pattern", {"lm_head": 1.5}),
        ("alpha_pattern", {"lm_head": "16"}),
    ],
)
def test_what_vllm_cannot_apply_is_refused_by_name(jade_llama, copy_of, open_checkpoint, field, value):
    folder = copy_of(jade_llama)
    edit_json(folder / "vllm-adapter/adapter_config.json", **{field: value})
    with pytest.raises(CheckpointError, match=f"adapter_config.json: .*{field}"):
        open_checkpoint(seal(folder))


@pytest.mark.parametrize(("base", "name"), [("llama", "lm_head.weight"), ("smol", "model.embed_tokens.weight")])
def test_a_saved_copy_of_the_head_passes_only_if_unchanged(request, copy_of, open_checkpoint, base, name):
    head = load_file(request.getfixturevalue(base) / "model.safetensors")[name].float()
    folder = edit_adapter(copy_of(request.getfixturevalue(f"jade_{base}")), lambda tensors: tensors | {HEAD_COPY: head})
    open_checkpoint(folder).weights.fetch()
    head[65, 0] += 1
    with pytest.raises(CheckpointError, match="differs from the base model's head"):
        open_checkpoint(edit_adapter(folder, lambda tensors: tensors | {HEAD_COPY: head})).weights.fetch()


@pytest.mark.parametrize("change", [{"use_rslora": True}, {"alpha_pattern": {"lm_head": 40, r"layers\.0\..*": 3}}])
def test_scales_are_those_of_peft(jade_llama, copy_of, change):
    folder = copy_of(jade_llama)
    edit_json(folder / "vllm-adapter/adapter_config.json", **change)
    with Decider(seal(folder), engine="transformers") as decider:
        answer = decider.decide("A box.", {"q": samples.choice(5)}).answers["q"]
    assert_agrees(answer, Oracle(folder).probabilities("A box.", samples.choice(5)), FLOAT32)


@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 16 / 8), (True, 16 / 8**0.5)])
def test_an_unlisted_rank_keeps_the_scale_of_the_config(jade_real_layout, copy_of, open_checkpoint, use_rslora, scale):
    folder = copy_of(jade_real_layout)
    edit_json(folder / "vllm-adapter/adapter_config.json", use_rslora=use_rslora)
    adapter = open_checkpoint(without_patterns(folder)).weights.adapter
    assert (adapter.rank, adapter.layers["lm_head"].rank) == (256, 256)
    assert {layer.scale for layer in adapter.layers.values()} == {scale}


def test_a_listed_rank_that_the_tensors_lack_is_refused(jade_llama, copy_of, open_checkpoint):
    folder = copy_of(jade_llama)
    edit_json(folder / "vllm-adapter/adapter_config.json", rank_pattern={"lm_head": 16})
    with pytest.raises(CheckpointError, match=r"lm_head.lora_A.weight should have the shape \(16, 64\)"):
        open_checkpoint(seal(folder))
