"""The hash of a model as it runs."""

import json

import pytest

from sayso import Decider
from tests import samples


def test_the_hash_follows_the_precision_that_is_run_and_not_the_folder_or_the_caches(llama, copy_of):
    def hash_of(folder, **settings):
        with Decider(folder, engine="transformers", device="cpu", **settings) as decider:
            origin = decider.decide("A box.", {"q": samples.noul()}).origin
            assert (origin.model_sha256, origin.calibration_sha256) == (decider.provenance.model_sha256, None)
            return origin.model_sha256

    assert hash_of(llama) == hash_of(copy_of(llama), dtype="float32", cache_gib=1) != hash_of(llama, dtype="bfloat16")


def test_the_hash_follows_a_folders_tokenizer(llama, copy_of):
    tokenizer = json.loads((file := (folder := copy_of(llama)) / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["Ġcard"], words["Ġbank"] = words["Ġbank"], words["Ġcard"]
    file.write_text(json.dumps(tokenizer))
    with Decider(llama, engine="transformers") as original, Decider(folder, engine="transformers") as changed:
        assert original.provenance.prompt_sha256 == changed.provenance.prompt_sha256
        assert original.provenance.model_sha256 != changed.provenance.model_sha256


def test_a_running_model_stays_as_it_was_when_its_file_is_written_over(llama, copy_of):
    folder, questions = copy_of(llama), {"q": samples.noul()}
    with Decider(folder, engine="transformers", dtype="float32", repeat_cache_mib=0) as decider:
        before = decider.decide("A box.", questions).answers["q"].noul
        with (path := folder / "model.safetensors").open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        assert decider.decide("A box.", questions).answers["q"].noul == pytest.approx(before, abs=1e-5)
