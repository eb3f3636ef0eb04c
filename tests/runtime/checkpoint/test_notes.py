"""Later starts reuse what transformers worked out about a checkpoint, for as long as that holds."""

import json
import shutil
import subprocess
import sys

import pytest
import transformers
from huggingface_hub import constants

from sayso.runtime.checkpoint.backbone import read_encoder
from sayso.runtime.checkpoint.source import resolve
from sayso.runtime.formats.prompts.tokenizer import load_tokenizer
from tests.commands import environment


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "assets")
    return tmp_path / "assets/sayso/notes"


@pytest.fixture
def source(minilm, tmp_path, notes):
    return resolve(str(shutil.copytree(minilm, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))))


def described(source):
    tokenizer = load_tokenizer(source)
    return read_encoder(source), type(tokenizer), tokenizer.backend_tokenizer.to_str(), tokenizer.model_max_length


def test_a_later_start_finds_the_same_without_the_auto_classes(source, monkeypatch):
    first = described(source)
    for name in ("AutoConfig", "AutoTokenizer"):
        monkeypatch.delattr(getattr(transformers, name), "from_pretrained")
    assert described(source) == first


def test_a_changed_config_is_read_again(source):
    described(source)
    file = source.folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 77}))
    assert read_encoder(source).context_limit == 77


def test_notes_that_are_damaged_or_cannot_be_written_change_nothing(source, notes):
    first = described(source)
    for damage in (lambda text: text[:20], lambda text: text.replace("Bert", "Bart").replace("512", "513")):
        for file in list(notes.iterdir()):
            file.write_text(damage(file.read_text()))
        assert described(source) == first
    shutil.rmtree(notes)
    notes.write_text("A file is in the folder's place.")
    assert described(source) == first


@pytest.mark.long
def test_a_later_start_of_a_graph_imports_none_of_transformers_code_for_models(minilm, tmp_path):
    heavy = ["torch._dynamo", "transformers.modeling_utils"]
    script = f"import sys, sayso; sayso.Decider({str(minilm)!r}, dtype='int8'); print(*sys.modules)"
    for expected in (heavy, []):
        found = subprocess.check_output([sys.executable, "-c", script], env=environment(HF_ASSETS_CACHE=tmp_path))
        assert [name for name in heavy if name.encode() in found.split()] == expected
