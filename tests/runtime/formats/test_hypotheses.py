"""What an NLI classifier reads of instructions and criteria that are objects or arrays."""

import pytest

from sayso.core.decision import Question
from sayso.runtime.formats.prompts import hypotheses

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
