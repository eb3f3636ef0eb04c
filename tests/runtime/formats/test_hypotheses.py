"""What an NLI classifier reads of instructions and criteria that are objects or arrays."""

from unittest import mock

import pytest

from sayso import SettingsError
from sayso.core.decision import Question
from sayso.runtime.formats.prompts import hypotheses
from tests.fitting.parts import file_for, fit_for

FRAMING = {"goal": "Triage.", "background": "Be brief.", "context": ["Order: A purchase."], "premise": "If so."}


@pytest.mark.parametrize(
    ("instructions", "true", "claim"),
    [
        ({"field": "refund", "question": "They want a refund.", **FRAMING}, None, "They want a refund."),
        ({"field": "order.damaged_goods", **FRAMING}, None, "This example is order damaged goods."),
        ({"field": "is_spam", **FRAMING}, None, "This example is spam."),
        ({"field": "spam", **FRAMING}, "It is an advert.", "It is an advert."),
        ({"field": "spam", "question": "Is it spam?"}, "It is an advert.", "It is an advert."),
        ({"field": "spam", "question": "Is it spam?"}, "Clearly", "Is it spam? Clearly"),
        ({"field": "tags", "question": "What is it?", "option": "spam"}, None, "What is it? This example is spam."),
        ({"field": "tags", "option": "spam", **FRAMING}, None, "tags. This example is spam."),
        ({"question": "It is about {}.", "option": "spam"}, None, "It is about spam."),
        ({"item": "a lamp", "question": "Is the item named?", "days": 3}, None, "Is the item named? a lamp, days 3"),
        ({"question": "Is it valid?", "field": "tax_id", "as": "text"}, None, "Is it valid? tax_id, text"),
        ({"field": "answer", "goal": "They want a refund.", "background": "Be brief."}, None, "They want a refund."),
        ({"field": "result", "background": "They want a refund."}, None, "They want a refund."),
        (
            {"counterparty": "A bank.", "not_found": "It is lost.", "exception_type": "Late"},
            None,
            "A bank. It is lost. Late",
        ),
        ({"goal": "They want a refund."}, None, "They want a refund."),
        (["It is late.", ["wet", None], {"lost": True}], None, "It is late. wet, lost true"),
        (None, {"what": "It is spam", "not_for": "news", "notFor": "ads", "notes": "bulk"}, "It is spam, bulk"),
        ({"question": None}, {"excludes": ["news"]}, "This example is true."),
        (' {"question": "wants_refund"} ', " So ", ' {"question": "wants_refund"}   So '),
    ],
)
def test_a_nouls_claim_is_prose_and_a_string_stays_as_it_is(instructions, true, claim):
    assert hypotheses.of_noul(Question("", "noul", instructions, {"false": None, "true": true})) == (claim, "")


@pytest.mark.parametrize(
    ("instructions", "opening"),
    [({"field": "team", "question": "Who?", **FRAMING}, "Who? "), ({"field": "team", **FRAMING}, "team. "), ({}, "")],
)
def test_an_option_is_described_by_what_it_covers(instructions, opening):
    options = {"billing": {"what": "Charges", "not_for": "Parcels", "examples": ["fees"]}, "other": {"not_for": "Fees"}}
    assert hypotheses.of_options(Question("", "choice", instructions, options)) == [
        f"{opening}This example is billing: Charges, fees.",
        f"{opening}This example is other.",
    ]


@pytest.mark.parametrize(
    ("instructions", "is_learned", "holds"),
    [
        ("It is late.", False, True),
        ({"question": "It is late."}, True, True),
        ({"question": "It is late."}, False, False),
    ],
)
def test_a_stored_fit_holds_unless_it_calibrates_a_hypothesis_that_was_json(
    open_checkpoint, release_of, tmp_path, instructions, is_learned, holds
):
    checkpoint = open_checkpoint(folder := release_of("nli-bert"))
    fit = fit_for("late", {"type": "noul", "instructions": instructions}, checkpoint.feature_count * is_learned)
    with mock.patch.object(checkpoint.family, "writes_prose", False):
        (stored := tmp_path / "fits.json").write_text(file_for(checkpoint, fit))
    assert open_checkpoint(folder, calibration=file_for(checkpoint, fit)).calibration.file.fits == [fit]
    if holds:
        assert open_checkpoint(folder, calibration=str(stored)).calibration.file.fits == [fit]
    else:
        with pytest.raises(SettingsError, match="Sayso's wording has changed"):
            open_checkpoint(folder, calibration=str(stored))


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (
            {"type": "choice", "criteria": {"card_lost": None, "cardLost": "", "iOS": None}},
            ["card lost", "card Lost", "iOS"],
        ),
        (
            {"type": "choice", "criteria": {"pay": {"covers": ["Charges", "refunds"], "not": "Fraud"}}},
            ["pay: Charges, refunds"],
        ),
        ({"type": "score", "criteria": ["Calm", "Angry"]}, ["Calm", "Angry"]),
        ({"type": "noul", "criteria": {"true": "It is broken."}}, ["", "It is broken."]),
    ],
)
def test_an_options_text_is_its_name_in_words_and_its_description_in_prose(make_request, question, expected):
    assert hypotheses.option_texts(make_request("", {"q": question}).questions[0]) == expected
