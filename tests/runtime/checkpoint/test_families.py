"""How a release of JEV, Bonsai, pplx, d3 or decider is recognised, and each way in which one is refused."""

import json
import shutil

import pytest

from sayso import CheckpointError, Decider, SettingsError
from tests import families
from tests.releases import edit_json, seal

READOUT, JEV, BONSAI = "decision_config.json", "adapter_vllm/decision_head.json", "decision.json"
DECIDER = "decider_config.json"


@pytest.fixture
def copy(release_of, copy_of):
    return lambda name: copy_of(release_of(name))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("jev", ("jev", 255, "text+image", True, {"noul": 0.5, "choice": 0.7, "score": 1})),
        ("bonsai", ("bonsai", 16, "text", True, {"noul": 0.6, "choice": 0.5, "score": 0.8})),
        ("pplx", ("pplx", 255, "text+image", True, 0.8)),
        ("pplx-noncausal", ("pplx", 255, "text+image", False, 0.8)),
        ("d3", ("d3", 255, "text+image", False, 1)),
        ("decider", ("decider", 255, "text", True, {"noul": 0.5, "choice": 0.7, "score": 0.3})),
    ],
)
def test_the_files_decide_the_format(checkpoint_of, name, expected):
    p = checkpoint_of(name).provenance("vllm")
    assert (p.format, p.max_options, p.input_mode, p.shares_prefixes, p.temperature) == expected


@pytest.mark.parametrize(
    ("name", "file", "field", "value"),
    [
        ("pplx", READOUT, "format_version", 2),
        ("pplx", READOUT, "attention_mode", "prefix_bidir"),
        ("pplx", READOUT, "pooling", "mean"),
        ("pplx", READOUT, "prompt_layout", "header-v1"),
        ("pplx", READOUT, "temperature_by_questions", {"1": 0.5}),
        ("pplx", READOUT, "format_id", "another-v1"),
        ("pplx", READOUT, "temperature", None),
        ("pplx", "config.json", "architectures", ["Qwen3_5ForConditionalGeneration"]),
        ("d3", READOUT, "prompt", None),
        ("d3", READOUT, "attention_mode", "causal"),
        ("d3", READOUT, "pooling", None),
        ("d3", READOUT, "max_length", "long"),
        ("d3", READOUT, "temperature", -1),
        ("jev", JEV, "bias", [0] * 23),
        ("jev", JEV, "bias", [float("nan")] * 24),
        ("jev", JEV, "verbalizer_ids", None),
        ("jev", JEV, "slots", {"ranges": {"noul": [0, 2]}}),
        ("jev", JEV, "slots", {"ranges": families.RANGES, "template_version": "chat-v2"}),
        ("jev", "calibration.json", "per_kind", {"noul": 0}),
        ("bonsai", BONSAI, "head_bias", []),
        ("bonsai", BONSAI, "per_kind_temperature", {"bool": 1}),
        ("decider", DECIDER, "schema_first", True),
        ("decider", DECIDER, "layout", "grid"),
        ("decider", DECIDER, "chat_template", "yes"),
        ("decider", DECIDER, "temperature", float("inf")),
        ("decider", DECIDER, "temperature_by_options", {"a": 1, "b": 1}),
    ],
)
def test_an_unsupported_configuration_is_refused_by_field(copy, open_checkpoint, name, file, field, value):
    folder = copy(name)
    edit_json(folder / file, **{field: value})
    with pytest.raises(CheckpointError, match=f"{file}: {field}"):
        open_checkpoint(seal(folder) if name == "pplx" else folder, **families.settings(name, folder))


@pytest.mark.parametrize("name", ["pplx", "jev"])
@pytest.mark.parametrize("marker", ["joint_config.json", "vllm_readout.json"])
def test_a_lookalike_is_refused(copy, open_checkpoint, name, marker):
    (folder := copy(name)).joinpath(marker).write_text("{}")
    with pytest.raises(CheckpointError, match=f"{marker}: this marks"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "file", "field"),
    [("d3", READOUT, "token_ids"), ("jev", JEV, "verbalizer_ids"), ("bonsai", BONSAI, "verbalizer_ids")],
)
def test_labels_that_are_not_the_tokenizers_are_refused(copy, open_checkpoint, name, file, field):
    folder = copy(name)
    edit_json(folder / file, **{field: json.loads((folder / file).read_text())[field][::-1]})
    with pytest.raises(CheckpointError, match=f"{field} has .* in the tokenizer"):
        open_checkpoint(folder, **families.settings(name, folder))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("pplx", "readout.safetensors"),
        ("pplx", "model.safetensors"),
        ("jev", JEV),
        ("bonsai", "head.safetensors"),
        ("decider", DECIDER),
    ],
)
def test_a_tampered_file_stops_the_start(copy, name, file):
    with (seal(folder := copy(name)) / file).open("ab") as opened:
        opened.write(b" ")
    with pytest.raises(CheckpointError, match=f"{file}: its SHA-256 differs"):
        Decider(folder, engine="transformers", **families.settings(name, folder))


@pytest.mark.parametrize("name", ["d3", "jev", "bonsai", "decider"])
def test_a_path_outside_the_release_is_refused(copy, open_checkpoint, name):
    edit_json(seal(folder := copy(name)) / "release-manifest.json", files={"../model.safetensors": "0" * 64})
    with pytest.raises(CheckpointError, match="leaves the release's folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "lost", "named"),
    [
        ("jev", "adapter_vllm/adapter_config.json", "adapter_config.json"),
        ("jev", "calibration.json", "calibration.json"),
        ("jev", "adapter_vllm", "judge_config.json"),
        ("bonsai", "peft", "adapter_config.json"),
        ("bonsai", "head.safetensors", "head.safetensors"),
        ("d3", "readout.safetensors", READOUT),
        ("d3", READOUT, READOUT),
    ],
)
def test_a_release_that_has_lost_a_part_is_refused(copy, open_checkpoint, name, lost, named, tmp_path):
    shutil.move((folder := copy(name)) / lost, tmp_path / "lost")
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(folder, **families.settings(name, folder))


@pytest.mark.parametrize("shapes", [{"weight": (254, 256)}, {"weight": (255, 256), "bias": (255,)}, {"w": (1,)}])
def test_a_readout_of_another_shape_is_refused(copy, open_checkpoint, shapes):
    families.save_tensors((folder := copy("d3")) / "readout.safetensors", **shapes)
    with pytest.raises(CheckpointError, match=r"readout\.safetensors"):
        open_checkpoint(folder)


def test_bonsais_gguf_alone_says_what_it_needs(release_of, open_checkpoint):
    with pytest.raises(CheckpointError, match="llama-server engine"):
        open_checkpoint(release_of("bonsai"))


def test_bonsai_without_a_fit_has_no_bias_and_is_uncalibrated(llama, copy_of, open_checkpoint):
    (folder := copy_of(llama)).joinpath(BONSAI).write_text("{}")
    family = open_checkpoint(folder).family
    assert (set(family.temperature.values()), set(family.bias), family.calibrated) == ({1}, {0}, False)
    (folder / BONSAI).write_text('{"family": "another"}')
    with pytest.raises(CheckpointError, match="not Bonsai's"):
        open_checkpoint(folder)


def test_images_can_be_turned_off_but_a_trained_size_cannot_be_changed(release_of, open_checkpoint):
    assert open_checkpoint(release_of("d3"), max_images=0).provenance("vllm").input_mode == "text"
    with pytest.raises(SettingsError, match="image_args is not for"):
        open_checkpoint(release_of("d3"), image_args={"do_resize": False})
    with pytest.raises(SettingsError, match="no argument named szie"):
        open_checkpoint(release_of("jev"), image_args={"szie": 1})


def test_a_base_without_a_head_is_refused(release_of, open_checkpoint):
    with pytest.raises(CheckpointError, match="without a head"):
        open_checkpoint(release_of("jev"), base_model=str(release_of("d3")))


@pytest.mark.parametrize("config", [None, '{"head_bias": ' + str(families.BIAS) + "}"])
def test_a_trained_head_beside_a_whole_model_is_never_ignored(llama, copy_of, open_checkpoint, config):
    (folder := copy_of(llama)).joinpath("head.safetensors").touch()
    if config:
        (folder / BONSAI).write_text(config)
    with pytest.raises(CheckpointError, match=r"head\.safetensors|adapter_config"):
        open_checkpoint(folder)
