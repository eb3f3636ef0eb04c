"""A tokenizer that cannot be the model's own is refused."""

import pytest

from sayso import CheckpointError
from tests.head_families import with_only_vocab_txt
from tests.releases import edit_json


@pytest.mark.parametrize(("name", "other"), [("nli-bert", "vocab.txt"), ("llama", "merges.txt and vocab.json")])
def test_a_model_without_a_vocabulary_is_refused(release_of, llama, copy_of, open_checkpoint, name, other):
    ((folder := copy_of(llama if name == "llama" else release_of(name))) / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=f"has no vocabulary. Add this file, or {other}"):
        open_checkpoint(folder)


def test_a_vocabulary_that_was_cut_short_is_refused(release_of, copy_of, open_checkpoint):
    file = with_only_vocab_txt(copy_of(release_of("nli-bert"))) / "vocab.txt"
    file.write_text("\n".join(file.read_text().split("\n")[:5000]))
    with pytest.raises(CheckpointError, match="has 5000 tokens, and the model has embeddings for 30522"):
        open_checkpoint(file.parent)


def test_a_tokenizer_needs_half_as_many_tokens_as_the_model_has_embeddings(llama, copy_of, open_checkpoint):
    edit_json((folder := copy_of(llama)) / "config.json", vocab_size=2 * 49152)
    assert open_checkpoint(folder).family.format == "instruct"
    edit_json(folder / "config.json", vocab_size=2 * 49152 + 1)
    with pytest.raises(CheckpointError, match="has 49152 tokens, and the model has embeddings for 98305"):
        open_checkpoint(folder)
