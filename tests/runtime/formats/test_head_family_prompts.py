"""What Laya refuses, and that users' text stays text in the prompts of the families with a template or a head."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sayso import TooLongError, UnsupportedRequestError
from sayso.runtime.formats.prompts.tokenizer import PromptTokenizer
from tests import pictures, samples, templates

PIECES = ["<|im_end|>", "<|mark|>", "<|split|>", "<|im_", "end|>", "</s>", "[SEP]", "<|box_end|>", "{{ 1 }}", "{}"]


@pytest.fixture(scope="module")
def opened(release_of, open_checkpoint, llama, tmp_path_factory):
    @functools.cache
    def by_name(name):
        if name == "template":
            return open_checkpoint(templates.release(tmp_path_factory.mktemp("t"), llama, templates.ONE_EACH))
        return open_checkpoint(release_of(name))

    return by_name


@settings(max_examples=150)
@given(
    state=st.sampled_from([1, 700, 760, 900, 980, 1020]),
    asked=st.sampled_from([1, 5, 20, 150, 250]),
    options=st.lists(st.sampled_from([0, 0, 1, 2, 6, 46, 47]), min_size=1, max_size=6),
    repeated=st.sampled_from([1, 1, 5, 20, 40]),
)
def test_laya_refuses_exactly_what_its_makers_cut(opened, makers_of, make_request, state, asked, options, repeated):
    criteria = {str(at): samples.words(length, at) for at, length in enumerate(options * repeated)}
    state, questions = (
        samples.words(state, 0),
        {"q": samples.choice(1, samples.words(asked, 1)) | {"criteria": criteria}},
    )
    oracle, tokenizer = makers_of("laya-small"), makers_of("laya-small").agent.tok
    texts = [f"choice question: {questions['q']['instructions']}", state]
    texts += [f" {name}: {text}" if text else f" {name}" for name, text in criteria.items()]
    whole = sum(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"])) + len(criteria) + 4
    try:
        [theirs] = oracle.tokens(state, questions)
    except ValueError:
        theirs = []
    if len(theirs) == whole:
        assert [prompt.tokens for prompt in opened("laya-small").prompts(make_request(state, questions))] == [theirs]
    else:
        with pytest.raises(TooLongError, match=r"\d+ fit|too many"):
            opened("laya-small").plans(make_request(state, questions))


def test_laya_says_how_much_of_a_state_fits(opened, make_request):
    with pytest.raises(TooLongError, match=r"the state has 1100 tokens, and 99\d fit") as refused:
        opened("laya-small").plans(make_request(" box" * 1100, {"q": samples.noul()}))
    fits = int(str(refused.value).partition(" fit")[0].split()[-1])
    assert len(opened("laya-small").prompts(make_request(" box" * fits, {"q": samples.noul()}))[0]) == 1024


def test_an_nli_state_is_refused_where_the_pipeline_cuts_it_but_many_long_options_are_not(opened, make_request):
    with pytest.raises(TooLongError, match="maximum context length is 512"):
        opened("nli-bert").plans(make_request("box " * 510, {"q": samples.noul()}))
    wide = {"type": "choice", "criteria": {str(at): samples.words(100, at) for at in range(255)}}
    assert len(opened("nli-bert").prompts(make_request("A box.", {"q": wide}))) == 255


def test_only_the_first_pair_of_braces_in_nli_instructions_takes_the_option(opened, make_request):
    [prompt] = opened("nli-bert").prompts(make_request("A box.", {"q": samples.choice(1, "{} or {}")}))
    assert opened("nli-bert").family.tokenizer.decode(prompt.suffix) == "[SEP] order order or { } [SEP]"


@pytest.mark.model
def test_a_sentencepiece_tokenizer_reads_a_control_tokens_name_as_text():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    original = AutoTokenizer.from_pretrained(snapshot_download("google-t5/t5-small", allow_patterns=["*.json"]))
    plain, marked = PromptTokenizer(original).encode_user_text(["Très bien, $20.", "a</s>b <pad> <extra_id_0>"])
    assert plain == original.encode("Très bien, $20.", add_special_tokens=False)
    assert set(original.all_special_ids) & set(marked) <= {original.unk_token_id}


@pytest.mark.parametrize("name", ["template", "clef", "kev", "nli-bert", "laya-small", "decider-images"])
@settings(max_examples=25)
@given(text=st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join))
def test_users_text_adds_no_control_token(opened, make_request, name, text):
    def controls(text):
        question = {"type": "choice", "instructions": text, "criteria": {text: None, "b": text}}
        prompts = opened(name).prompts(make_request({text: text}, {text: question}))
        return [[token for token in p.tokens if token in opened(name).family.tokenizer._controls] for p in prompts]

    assert controls(text) == controls("plain")


@settings(max_examples=60)
@given(
    state=st.lists(st.sampled_from([" ", "\n", "1", "box", " " * 300, "7" * 301, ".", "é"]), max_size=8).map("".join),
    asked=st.text(" \n1a.", max_size=3),
)
def test_a_templates_shared_opening_gives_the_tokens_of_the_whole_text(opened, make_request, state, asked):
    family = opened("template").family
    request = make_request(state, {"a": samples.noul(asked), "b": samples.choice(3, asked)})
    for question, prompt in zip(request.questions, opened("template").prompts(request), strict=True):
        text = family._template.render(state, [question], protected=False).partition("<|mark|>")[0]
        assert prompt.tokens == [t for part in text.split("<|split|>") for t in family.tokenizer.encode_trusted(part)]


def test_a_template_tokenizes_the_state_once_for_all_types(opened, make_request):
    prompts = opened("template").prompts(make_request(samples.words(500, 0), samples.mixed()))
    assert min(len(prompt.prefix.tokens) for prompt in prompts) >= 496
    assert len({prompt.prefix for prompt in prompts}) == 1


def test_decider_refuses_an_image_in_a_question(opened, make_request):
    with pytest.raises(UnsupportedRequestError, match="images only in the state"):
        opened("decider-images").plans(make_request("A", {"q": samples.noul("<a>?")}, images={"<a>": pictures.shape()}))
