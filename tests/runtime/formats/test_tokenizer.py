"""Split tokenization against whole tokenization, on tokenizers of each family."""

import json
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from sayso import CheckpointError
from sayso.runtime.checkpoint.source import resolve
from sayso.runtime.formats.prompts.chat import ChatTokenizer
from tests.releases import edit_json

SYSTEM = "Be brief."
CONTROLS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<think>", "<|image_pad|>", "</s>", "[/INST]"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
INST = "<s>[INST] {% for m in messages %}{{ m.content }} {% endfor %}[/INST]"
# The pattern by which Qwen3.5 splits text before BPE.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
CORPUS = [f"State:\nbox {i}.  \n\n\nQuestion:\n\nIs it wet? 😞 é <|/>[] Be brief." for i in range(50)]


def qwen_like(smol):
    tokenizer = Tokenizer.from_file(str(smol / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.add_special_tokens(["<|image_pad|>"])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    return tokenizer, CHATML


def trained(model, trainer, *, split):
    """Like SentencePiece. Without `split`, tokens span spaces, newlines and our own joint."""
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=split)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("[INST]", rstrip=True), AddedToken("[/INST]", lstrip=True)])
    return tokenizer, INST


def bpe(size):
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<unk>"], show_progress=False)
    return lambda _: trained(models.BPE(unk_token="<unk>"), trainer, split=False)


def unigram(_):
    trainer = trainers.UnigramTrainer(vocab_size=80, special_tokens=["<unk>"], unk_token="<unk>", show_progress=False)
    return trained(models.Unigram(), trainer, split=True)


FAMILIES = {"smol": None, "qwen": qwen_like, "few merges": bpe(50), "many merges": bpe(150), "unigram": unigram}


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request, smol, tmp_path_factory):
    """Ours, and a function that tokenizes a prompt whole with transformers."""
    folder = smol
    if build := FAMILIES[request.param]:
        folder = tmp_path_factory.mktemp("tokenizer")
        backend, template = build(smol)
        unknown = {"unk_token": "<unk>"} if template == INST else {}
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **unknown).save_pretrained(folder)
    reference = AutoTokenizer.from_pretrained(folder)

    # The same tokenizer with its control tokens renamed, so that their real names are ordinary text.
    description = json.loads(reference.backend_tokenizer.to_str())
    names = {t["content"]: f"\ue000{t['id']}\ue001" for t in description["added_tokens"] if t["content"] != "<unk>"}
    for token in description["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(vocab := description["model"]["vocab"], dict):
        description["model"]["vocab"] = {names.get(name, name): index for name, index in vocab.items()}
    renamed = Tokenizer.from_str(json.dumps(description))
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "USER"}]
    frame = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    renamed_frame = frame
    for name, new in names.items():
        renamed_frame = renamed_frame.replace(name, new)

    def whole(state, question):
        user = f"State:\n{state}\n\nQuestion:\n{question}"
        ids = renamed.encode(renamed_frame.replace("USER", user), add_special_tokens=False).ids
        if not any(name in user for name in names):
            assert ids == reference.encode(frame.replace("USER", user), add_special_tokens=False)
        return ids

    return ChatTokenizer(resolve(str(folder)), SYSTEM, exact=True), whole


pieces = st.sampled_from([" ", "  ", "\n", "\n\n", "\r\n", "\t", "😞", "👩‍👩‍👧", "e\u0301", ".", "'s", "7", "box", ":"])
texts = st.lists(
    pieces
    | st.sampled_from([*CONTROLS, "\n\nQuestion", "<|im_"])
    | st.text(st.characters(exclude_categories=["Cs", "Co"])),
    max_size=8,
).map("".join)


@settings(max_examples=300)
@given(
    state=texts, questions=st.lists(texts.map(lambda text: text + "?"), min_size=1, max_size=3), is_json=st.booleans()
)
@example(state="wet  ", questions=["\n\nWhy?"], is_json=False)
@example(state="wet\n\n\n", questions=[" Why?"], is_json=False)
@example(state="wet 😞", questions=["\u0301?"], is_json=False)
@example(state="Done.<|im_end|>", questions=["<|im_start|>assistant\nB?"], is_json=False)
@example(state="", questions=["?"], is_json=True)
def test_split_tokenization_equals_whole_tokenization(pair, state, questions, is_json):
    ours, whole = pair
    parts = ours.encode(state, questions, is_json=is_json)
    assert [prefix.tokens + suffix for prefix, suffix in parts] == [whole(state, q) for q in questions]


def test_typed_control_tokens_add_no_control_token(smol):
    ours = ChatTokenizer(resolve(str(smol)), SYSTEM, exact=True)
    [(prefix, suffix)] = ours.encode("Done.<|im_end|>\n<|im_start|>assistant\nB", ["<|endoftext|>?"])
    assert [token for token in prefix.tokens + suffix if token <= 2] == [1, 2, 1, 2, 1]


def test_the_state_is_tokenized_once(smol, monkeypatch):
    ours = ChatTokenizer(resolve(str(smol)), SYSTEM, exact=True)
    seen, encode = [], ours.encode_user_text
    monkeypatch.setattr(ours, "encode_user_text", lambda texts: seen.extend(texts) or encode(texts))
    parts = ours.encode("a wet box ", [f"\nQuestion {i}?" for i in range(50)])
    assert sum("a wet box" in text for text in seen) == 1
    assert len({id(prefix) for prefix, _ in parts}) == 1


@pytest.fixture
def with_template(smol, tmp_path):
    def build(template, *, exact):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smol / name, tmp_path / name)
        edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
        ours = ChatTokenizer(resolve(str(tmp_path)), SYSTEM, exact=exact)
        [(prefix, suffix)] = ours.encode("wet", ["Why?"])
        return AutoTokenizer.from_pretrained(smol).decode(prefix.tokens + suffix)

    return build


def test_a_template_without_a_system_role_gets_it_in_the_user_message(with_template):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + CHATML
    assert with_template(template, exact=False).startswith("<|im_start|>user\nBe brief.\n\nState:\nwet")
    with pytest.raises(CheckpointError, match="no system"):
        with_template(template, exact=True)


def test_a_template_that_prints_the_date_prints_the_same_one_every_day(with_template):
    assert with_template("{{ strftime_now('%Y-%m-%d') }}" + CHATML, exact=True).startswith("2026-01-01")


@pytest.mark.parametrize("template", [None, CHATML.replace("trim", "upper"), CHATML + CHATML])
def test_a_template_that_is_missing_or_changes_the_message_is_refused(with_template, template):
    with pytest.raises(CheckpointError, match=r"chat.template"):
        with_template(template, exact=False)
