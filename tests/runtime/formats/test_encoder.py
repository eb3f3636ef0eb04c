"""The fast tokenizer against the checkpoint's own."""

from types import SimpleNamespace

import fastokens
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from sayso.runtime.checkpoint.source import resolve
from sayso.runtime.formats.prompts.chat import ChatTokenizer
from sayso.runtime.formats.prompts.encoder import Encoder
from tests.runtime.formats.test_tokenizer import CONTROLS, qwen_like, unigram

NO_FRAME = [("", "")]


def as_text(tokenizer):
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture(scope="module", params=["smol", "qwen"])
def pair(request, smol):
    reference = qwen_like(smol)[0] if request.param == "qwen" else Tokenizer.from_file(str(smol / "tokenizer.json"))
    return Encoder(as_text(reference), NO_FRAME), reference


pieces = st.sampled_from([*CONTROLS, " ", "  ", "\n", "\r\n", "\xa0", "'s", "'RE", "1234", "box", "\u2019", "\x16"])
texts = st.lists(pieces | st.text(st.characters(max_codepoint=0x17F), max_size=5), max_size=20).map("".join)


@settings(max_examples=500)
@given(text=texts, times=st.sampled_from([1, 1, 1, 300]))
def test_the_fast_tokenizer_gives_the_same_ids(pair, text, times):
    encoder, reference = pair
    assert encoder._fast
    assert encoder([text * times]) == [reference.encode(text * times, add_special_tokens=False).ids]


def test_a_chat_model_s_frames_pass_the_comparison(smol):
    assert ChatTokenizer(resolve(str(smol)), "Be brief.", exact=True)._encoder._fast


def test_a_tokenizer_of_another_kind_is_read_by_its_own_library_without_a_warning(caplog):
    reference = as_text(unigram(None)[0])
    encoder = Encoder(reference, NO_FRAME)
    assert not encoder._fast and not caplog.text
    assert encoder(["a wet box"]) == [reference.encode("a wet box", add_special_tokens=False).ids]


def test_a_fast_tokenizer_that_differs_on_one_character_is_not_used_and_the_log_says_so(smol, monkeypatch, caplog):
    reference = as_text(Tokenizer.from_file(str(smol / "tokenizer.json")))
    wrong = SimpleNamespace(encode=lambda text, **_: reference.encode(text.replace("é", "e")))
    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=lambda _: wrong))
    assert Encoder(reference, NO_FRAME)(["café"]) == [reference.encode("café").ids]
    assert "fastokens cannot be used" in caplog.text
