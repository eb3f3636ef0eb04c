"""What a JADE release must be, and each way in which one is refused."""

import dataclasses
import hashlib
import json
import shutil

import pytest

from sayso import CheckpointError, Decider, SettingsError
from tests.releases import TEMPERATURE, edit_json, seal

MANIFEST = "release-manifest.json"
CONFIG = "decision_config.json"
WEIGHTS = "vllm-adapter/adapter_model.safetensors"


@pytest.fixture
def release(jade_llama, copy_of):
    return copy_of(jade_llama)


def listed(release):
    return json.loads((release / MANIFEST).read_text())["files"]


def test_provenance_describes_the_release(checkpoint, jade_llama, llama):
    provenance = dataclasses.asdict(checkpoint.provenance("vllm"))
    for name in ("release_date", "prompt_sha256", "model_id"):
        assert provenance.pop(name)
    assert provenance == {
        "model": str(jade_llama),
        "revision": None,
        "release_id": "test-release",
        "base_model": str(llama),
        "base_revision": None,
        "format": "jade",
        "engine": "vllm",
        "temperature": TEMPERATURE,
        "calibrated": True,
        "calibration_sha256": None,
        "calibration_file_sha256": None,
        "fits": (),
        "weights_sha256": None,
        "model_sha256": None,
        "precision": None,
        "rotations": 1,
        "tokenizer_revision": f"sha256:{hashlib.sha256((llama / 'tokenizer.json').read_bytes()).hexdigest()}",
        "context_limit_tokens": 8192,
        "max_options": 255,
        "supported_types": ("noul", "choice", "score"),
        "untrained_types": ("score",),
        "max_images": 0,
        "prompt_layout": "state-first",
        "shares_prefixes": True,
        "answers_jointly": False,
        "tuned": False,
        "input_mode": "text",
        "truncation": False,
        "option_filtering": False,
    }


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS, "vllm-adapter/README.md"])
def test_a_changed_file_is_refused(release, open_checkpoint, name):
    with (release / name).open("ab") as file:
        file.write(b" ")
    with pytest.raises(CheckpointError, match=f"{name}: its SHA-256 differs"):
        open_checkpoint(release)


@pytest.mark.parametrize("name", [MANIFEST, CONFIG, WEIGHTS])
def test_a_missing_file_is_refused(release, open_checkpoint, name):
    (release / name).unlink()
    with pytest.raises(CheckpointError, match=f"{name}: .*missing"):
        open_checkpoint(release)


def test_a_file_that_would_be_loaded_unverified_is_refused(release, open_checkpoint):
    edit_json(release / MANIFEST, files={k: v for k, v in listed(release).items() if k != WEIGHTS})
    with pytest.raises(CheckpointError, match=f"does not list {WEIGHTS}"):
        open_checkpoint(release)


@pytest.mark.parametrize("name", ["../outside", "/outside", "vllm-adapter/../../outside", "..\\outside"])
def test_a_name_that_leaves_the_folder_is_refused(release, open_checkpoint, name):
    edit_json(release / MANIFEST, files=listed(release) | {name: "0" * 64})
    with pytest.raises(CheckpointError, match="leaves the release's folder"):
        open_checkpoint(release)


def test_a_link_that_leaves_the_folder_is_refused(release, open_checkpoint, tmp_path):
    (release / CONFIG).symlink_to((release / CONFIG).rename(tmp_path / "outside.json"))
    with pytest.raises(CheckpointError, match="link that leaves"):
        open_checkpoint(release)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"release_id": "x", "files": []}'])
def test_a_malformed_manifest_is_refused(release, open_checkpoint, text):
    (release / MANIFEST).write_text(text)
    with pytest.raises(CheckpointError, match=MANIFEST):
        open_checkpoint(release)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("revision", "main"),
        ("base_model", None),
        ("temperature", 0),
        ("temperature", float("inf")),
        ("temperature", float("nan")),
        ("temperature", True),
        ("codes", ["A"] * 255),
        ("token_ids", list(range(254))),
        ("token_ids", None),
        ("format_version", 2),
        ("attention_mode", "noncausal_full_attention"),
        ("prompt_layout", "question_first"),
        ("temperature_by_questions", {"1": 0.5}),
    ],
)
def test_a_bad_or_unknown_config_is_refused_by_field(release, open_checkpoint, field, value):
    edit_json(release / CONFIG, **{field: value})
    with pytest.raises(CheckpointError, match=f"{CONFIG}: {field}"):
        open_checkpoint(seal(release))


def test_codes_must_be_the_declared_tokens_of_the_loaded_tokenizer(release, open_checkpoint):
    config = json.loads((release / CONFIG).read_text())
    edit_json(release / CONFIG, token_ids=config["token_ids"][::-1])
    with pytest.raises(CheckpointError, match="for the code 'A', which is token"):
        open_checkpoint(seal(release))
    edit_json(release / CONFIG, token_ids=config["token_ids"], codes=[*config["codes"][:-1], "QZXJ"])
    with pytest.raises(CheckpointError, match="'QZXJ', which is no single token"):
        open_checkpoint(seal(release))


def test_the_base_can_be_pointed_at_a_folder(release, open_checkpoint, llama, tmp_path):
    edit_json(release / CONFIG, base_model="example/never-fetched")
    assert open_checkpoint(seal(release), base_model=str(llama)).provenance("vllm").base_model == str(llama)
    with pytest.raises(SettingsError, match="should be a folder"):
        open_checkpoint(release, base_model=str(tmp_path / "nowhere"))


@pytest.mark.parametrize("marker", [CONFIG, "judge_config.json", "vllm_readout.json"])
def test_another_familys_checkpoint_is_not_taken_for_a_chat_model(llama, copy_of, open_checkpoint, marker):
    folder = copy_of(llama)
    (folder / marker).write_text("{}")
    with pytest.raises(CheckpointError, match=f"{marker}: this marks"):
        open_checkpoint(folder)


def test_a_model_that_needs_remote_code_is_refused(llama, copy_of, open_checkpoint):
    folder = copy_of(llama)
    edit_json(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(CheckpointError, match="no remote code"):
        open_checkpoint(folder)


def test_weights_must_be_safetensors(llama, copy_of):
    folder = copy_of(llama)
    shutil.move(folder / "model.safetensors", folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="must be in safetensors"):
        Decider(folder, engine="transformers")


def test_missing_weights_are_not_filled_with_random_ones(llama, copy_of):
    folder = copy_of(llama)
    edit_json(folder / "config.json", num_hidden_layers=3)
    with pytest.raises(CheckpointError, match="weights are missing"):
        Decider(folder, engine="transformers")
