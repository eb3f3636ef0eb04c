"""A sentence encoder answers a choice that has no fit by the state's similarity to each option."""

import asyncio

import numpy
import pytest

from sayso import Decider, TooLongError, UnsupportedRequestError
from sayso.core.decision import Request
from sayso.core.questions import parse_questions
from sayso.operation.settings import ModelSettings
from sayso.runtime.formats import similarity, with_fits
from sayso.runtime.formats.families import sentence_encoder
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from tests import samples
from tests.fitting.parts import file_for, fit_for, wide
from tests.oracle import vector

TEAM = {"type": "choice", "criteria": {"lost_parcel": None, "billing": "Charges and refunds", "password": None}}
TEXTS = ["lost parcel", "billing: Charges and refunds", "password"]
STATE = "I was charged twice."


@pytest.fixture(scope="module")
def decider(minilm):
    with Decider(minilm) as decider:
        yield decider


@pytest.fixture
async def replica(release_of):
    folder = release_of("sentence-bert")
    replica = await Replica.load(ModelSettings(model=str(folder), repeat_cache_mib=0), Limits())
    yield replica
    replica.close()


def asking(question, state=STATE, **more):
    return Request(state, parse_questions({"q": question}), **more)


async def embedded_by(replica, *requests):
    """Returns how many tokens were computed beside the states' own."""
    results = await replica.decide(requests)
    return sum(result.usage.computed_tokens - result.usage.input_tokens for result in results)


def test_the_probabilities_are_the_softmax_of_twenty_times_the_cosines(decider, minilm):
    import torch
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(minilm), AutoTokenizer.from_pretrained(minilm)
    state, *options = (model(**tokenizer(t, return_tensors="pt"))[0][0].mean(0).detach() for t in (STATE, *TEXTS))
    expected = (20 * torch.cosine_similarity(state[None], torch.stack(options))).softmax(0)
    answer = decider.decide(STATE, {"team": TEAM}).answers["team"]
    assert vector(answer) == pytest.approx(expected.tolist(), abs=1e-4)
    assert (answer.choice, answer.x_act, answer.x_fit) == ("billing", None, None)


def test_stored_fits_still_match_its_prompts(decider):
    assert decider.provenance.prompt_sha256 == "aa6e28931100d1fd8661bcb65eff3f522117851d5793d6e4feb7496198f3009e"


async def test_the_widest_choice_is_embedded_once_however_many_ask_at_once(replica):
    question = wide(4096)
    states = [asking(question, f"Ticket {at}") for at in range(70)]
    together = await asyncio.gather(embedded_by(replica, *states), embedded_by(replica, asking(question)))
    [plan] = replica.checkpoint.plans(asking(question))
    assert sum(together) == plan.options.tokens > 4 * 4096
    [result] = await replica.decide([asking(question, "option 4000")])
    assert numpy.argmax(result.probabilities[0]) == 4000
    assert result.usage.computed_tokens == result.usage.input_tokens


async def test_tenants_do_not_share_embedded_options(replica):
    first, other, again = [await embedded_by(replica, asking(TEAM, tenant=name)) for name in "aba"]
    assert first == other > again == 0


async def test_a_live_request_does_not_depend_on_a_backfill_to_embed_its_options(replica):
    backfill, live = [await embedded_by(replica, asking(TEAM, low_priority=low)) for low in (True, False)]
    assert backfill == live > 0


async def test_the_options_that_were_asked_longest_ago_leave_a_full_cache(replica, monkeypatch):
    [plan] = replica.checkpoint.plans(asking(TEAM))
    monkeypatch.setattr(sentence_encoder, "CACHE_BYTES", 2 * plan.options.size)
    replica.checkpoint.family.read()
    costs = [await embedded_by(replica, asking(TEAM, tenant=name)) for name in "abacab"]
    assert list(map(bool, costs)) == [True, True, False, True, False, True]


async def test_a_request_that_is_given_up_leaves_its_options_to_the_next(replica, monkeypatch):
    monkeypatch.setattr(similarity, "_SLICE", 1)
    run, calls = replica.scheduler.run, []

    async def stopping(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise asyncio.CancelledError
        return await run(*arguments)

    monkeypatch.setattr(replica.scheduler, "run", stopping)
    with pytest.raises(asyncio.CancelledError):
        await replica.decide([asking(TEAM)])
    assert await embedded_by(replica, asking(TEAM)) == len(["[CLS]", "password", "[SEP]"])
    [resumed], [whole] = [await replica.decide([asking(TEAM, tenant=tenant)]) for tenant in ("", "other")]
    assert resumed.probabilities[0] == pytest.approx(whole.probabilities[0], abs=1e-5)


def test_with_learned_fits_a_question_that_has_none_is_refused(open_checkpoint, release_of):
    checkpoint = open_checkpoint(release_of("sentence-bert"))
    text = file_for(checkpoint, fit_for("team", TEAM, checkpoint.feature_count))
    served = with_fits(checkpoint, checkpoint.family.settings.model_copy(update={"calibration": text}))
    assert served.plans(asking(TEAM))[0].match.fit.head
    with pytest.raises(UnsupportedRequestError, match=r"'q' has no learned fit.*sayso learn") as refused:
        served.plans(asking(TEAM | {"instructions": "Reworded?"}))
    assert refused.value.lacks_fit
    described = [(p.max_options, p.supported_types) for p in (c.provenance("") for c in (checkpoint, served))]
    assert described == [(4096, ("choice",)), (0, ())]


def test_a_calibrated_choice_is_answered_in_any_order_of_its_options(open_checkpoint, release_of):
    fit = fit_for("team", TEAM, option_biases=[1, 0, -1])
    turned = TEAM | {"criteria": dict(reversed(TEAM["criteria"].items()))}
    with Decider(folder := release_of("sentence-bert"), calibration=file_for(open_checkpoint(folder), fit)) as decider:
        one, other = decider.decide(STATE, {"team": TEAM, "turned": turned}).answers.values()
    assert one.x_fit == other.x_fit == "question:team" and one.probabilities == pytest.approx(other.probabilities)


@pytest.mark.parametrize(
    ("questions", "error", "message"),
    [
        ({"q": samples.score()}, UnsupportedRequestError, "answers only a choice"),
        (
            {"q": TEAM | {"criteria": {"a": None, "b": "late " * 300}}},
            TooLongError,
            "Option 'b' of question 'q' needs 304",
        ),
        ({f"q{at}": wide(4096 - at) for at in range(5)}, UnsupportedRequestError, "20470 options in all.* 16384"),
    ],
)
def test_what_it_cannot_compare_is_refused(decider, questions, error, message):
    with pytest.raises(error, match=message):
        decider.decide(STATE, questions)
