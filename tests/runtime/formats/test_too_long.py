"""A refusal for length says how many tokens the request has, so that the user knows how much to cut."""

import re

import pytest

from sayso import TooLongError
from sayso.runtime.formats.prompts import tokenizer
from sayso.runtime.prompts import Cost
from tests import samples


@pytest.fixture(scope="module")
def nli(release_of, open_checkpoint):
    return open_checkpoint(release_of("nli-bert"))


def needed(checkpoint, request, limit):
    with pytest.raises(TooLongError, match=f"(length|limit) is {limit}") as refused:
        checkpoint.plans(request)
    return int(re.search(r"needs (?:about )?(\d+) tokens", str(refused.value))[1])


def test_cutting_as_many_tokens_as_are_named_makes_a_state_fit(nli, make_request):
    def request(words):
        return make_request("box " * words, {"q": samples.noul()})

    excess = needed(nli, request(8700), 512) - 512
    assert list(map(len, nli.prompts(request(8700 - excess)))) == [512]


@pytest.mark.parametrize(("questions", "options"), [(1, 255), (200, 2)])
def test_a_state_that_does_not_fit_is_named_before_the_total(nli, make_request, questions, options):
    request = make_request("box " * 8700, {f"q{at}": samples.choice(options) for at in range(questions)})
    assert needed(nli, request, 512) == pytest.approx(8700, rel=0.05)


@pytest.mark.parametrize("repeats", [4_000, 400_000])
@pytest.mark.parametrize("where", ["state", "instructions", "option"])
@pytest.mark.parametrize("model", ["nli", "checkpoint"])
def test_the_tokens_of_a_huge_text_are_estimated_from_all_of_it(request, make_request, model, where, repeats):
    checkpoint = request.getfixturevalue(model)
    # The text begins with few tokens to a character, and ends with many.
    units, repeats = (" information", " 7, 1;"), repeats if where == "state" else repeats // 2 + 2000
    text = "".join(unit * repeats for unit in units)
    tokens = repeats * sum(map(len, checkpoint.family.tokenizer.encode_user_text(list(units))))
    parts = {"state": "A box.", "instructions": "Which?", "option": "a"} | {where: text}
    question = {"type": "choice", "instructions": parts["instructions"], "criteria": {"a": parts["option"], "b": None}}
    asked = make_request(parts["state"], {"q": question})
    assert needed(checkpoint, asked, checkpoint.weights.context_limit) == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize("model", ["nli-bert", "kev-attention", "state-first", "question-first"])
def test_the_tokens_of_too_many_questions_are_estimated_from_all_of_them(
    release_of, llama, open_checkpoint, make_request, monkeypatch, model
):
    checkpoint = open_checkpoint(llama, prompt_layout=model) if "first" in model else open_checkpoint(release_of(model))
    questions = {f"q{at}": samples.choice(2 + at // 40, samples.words(5 + at // 2, at)) for at in range(400)}
    request = make_request(samples.words(100, 0), questions)
    tokens = Cost.of(checkpoint.prompts(request), checkpoint.weights.shares_prefixes).tokens()
    monkeypatch.setattr(tokenizer, "MAX_TOKENS", 5000)
    assert needed(checkpoint, request, 5000) == pytest.approx(tokens, rel=0.05)
