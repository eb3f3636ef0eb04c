"""A real sentence encoder, and copies with other pooling files, against sentence-transformers."""

import asyncio
import json
import shutil
import subprocess
import sys

import numpy
import pytest

from sayso import CheckpointError, Decider, SettingsError, TooLongError, UnsupportedRequestError
from sayso.core.decision import Request
from tests import samples
from tests.commands import ROOT, environment
from tests.features import read_features
from tests.releases import edit_json

STATES = [
    "My card was charged twice.",
    "",
    "Très  Bien 客户 😞",
    "late " * 254,
    {"to": "Bank", "n": [1.5, None]},
]
ORACLE = """
import json, sys
from sentence_transformers import SentenceTransformer

texts, vectors = json.load(sys.stdin), {}
for folder in sys.argv[2:]:
    vectors[folder] = (model := SentenceTransformer(folder, device="cpu")).encode(texts).tolist()
model.save(sys.argv[1])
vectors[sys.argv[1]] = vectors[folder]
print(json.dumps(vectors))
"""


@pytest.fixture(scope="module")
def variants(minilm, tmp_path_factory):
    """By name, each folder with the oracle's vectors. The oracle's own release writes the one named saved."""
    root, folders = tmp_path_factory.mktemp("encoders"), {}
    for mode in ("cls_token", "max_tokens", "lasttoken"):
        folders[mode] = folder = shutil.copytree(minilm, root / mode)
        edit_json(folder / "1_Pooling/config.json", pooling_mode_mean_tokens=False, **{f"pooling_mode_{mode}": True})
    (folder / "modules.json").write_text(json.dumps(json.loads((folder / "modules.json").read_text())[:2]))
    folders["prompted"] = folder = shutil.copytree(minilm, root / "prompted")
    edit_json(folder / "config_sentence_transformers.json", prompts={"ask": "query: "}, default_prompt_name="ask")
    edit_json(folder / "sentence_bert_config.json", max_seq_length=300)
    folders = {"saved": root / "saved", "real": minilm, **folders}
    done = subprocess.run(
        [sys.executable, "-c", ORACLE, *map(str, folders.values())],
        input=json.dumps([state if isinstance(state, str) else json.dumps(state) for state in STATES]),
        env=environment(PYTHONPATH=ROOT / ".cache/scikit-learn"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {name: (folder, json.loads(done.stdout)[str(folder)]) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def decider(minilm):
    with Decider(minilm) as decider:
        yield decider


@pytest.mark.parametrize("name", ["real", "cls_token", "max_tokens", "lasttoken", "prompted", "saved"])
async def test_features_match_the_oracle_in_a_batch_and_when_repeated(variants, name):
    folder, expected = variants[name]
    async with Decider(folder) as decider:
        for _ in range(2):
            found = await asyncio.gather(*(read_features(decider, state) for state in STATES))
            assert abs(numpy.array(found) - expected).max() < 1e-4
        assert decider.provenance.context_limit_tokens == (300 if name in ("prompted", "saved") else 256)


async def test_a_state_over_the_repositorys_length_is_refused_and_not_cut(decider):
    with pytest.raises(TooLongError, match=r"needs 257 tokens.* is 256"):
        await read_features(decider, "late " * 255)


def test_a_question_without_a_fit_is_refused_with_the_way_to_make_one(decider):
    with pytest.raises(UnsupportedRequestError, match=r"'q' has no learned fit.*sayso learn"):
        decider.decide("A box.", {"q": samples.noul()})


def test_a_control_tokens_name_is_read_as_text(open_checkpoint, minilm):
    [prompt] = open_checkpoint(minilm).prompts(Request("a [SEP] b [CLS]", (), operation="features"))
    first, *inner, last = prompt.tokens
    assert first not in inner and last not in inner


def test_what_it_cannot_run_exactly_is_refused(open_checkpoint, minilm, copy_of):
    with pytest.raises(SettingsError, match="only the transformers engine"):
        open_checkpoint(minilm, engine="vllm")
    edit_json((folder := copy_of(minilm)) / "1_Pooling/config.json", pooling_mode_cls_token=True)
    with pytest.raises(CheckpointError, match="pools by"):
        open_checkpoint(folder)
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("models.Normalize", "Dense"))
    with pytest.raises(CheckpointError, match="has Transformer, Pooling, Dense"):
        open_checkpoint(folder)
