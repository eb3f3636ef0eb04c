"""Each field that a client sends is honoured, refused, or documented as having no effect."""

import re
import typing

import pytest
from openai.types import DecisionCreateParams
from typesafe_sdk._schemas.models import SystemOneRequest as SdkRequest
from typing_extensions import is_typeddict

from sayso.core.requests import SystemOneRequest
from sayso.server.dialects.openai_request import DecisionsRequest
from tests import samples
from tests.commands import ROOT

NOUL = {"type": "noul", "instructions": "Late?"}
PREDICATE = {"type": "predicate", "instructions": "Late?"}
BODIES = {
    "systemone": {"state": "A box.", "questions": {"q": NOUL}},
    "decisions": {"input": "A box.", "questions": [PREDICATE]},
    "decide": {"kind": "noul", "question": "Late?"},
    "warm": {"state": "A box."},
}


def schema_fields(model):
    schema = model.model_json_schema()
    return {name for part in (schema, *schema["$defs"].values()) for name in part.get("properties", ())}


def typed_fields(annotation):
    if not is_typeddict(annotation):
        return set().union(*map(typed_fields, typing.get_args(annotation)))
    hints = typing.get_type_hints(annotation)
    return set(hints).union(*map(typed_fields, hints.values()))


def test_every_field_of_the_sdks_is_read_or_documented():
    section = (ROOT / "docs/dialects.md").read_text().partition("## Fields that have no effect")[2]
    documented = set(re.findall(r"`(\w+)`", section))
    assert schema_fields(SdkRequest) <= schema_fields(SystemOneRequest) | documented
    assert {"detail", "choices"} < typed_fields(DecisionCreateParams) <= schema_fields(DecisionsRequest) | documented


@pytest.mark.parametrize(
    ("route", "fields", "key"),
    [
        ("systemone", {"questions": {"q": NOUL | {"criteria": {"true": "Lost", "False": "It came"}}}}, "False"),
        ("systemone", {"questions": {"q": {"type": "noul", "instruction": "Late?"}}}, "instruction"),
        ("systemone", {"questions": {"q": {"type": "noul", "question": "Late?"}}}, "question"),
        ("systemone", {"questions": {"q": NOUL | {"Criterion": {"true": "Lost"}}}}, "Criterion"),
        ("systemone", {"questions": {"q": {"type": "noul", "description": "Late?"}}}, "description"),
        ("systemone", {"questions": {"q": NOUL | {"true": "Lost"}}}, "true"),
        ("systemone", {"instructions": "Be strict."}, "instructions"),
        ("decisions", {"videos": ["data:"]}, "videos"),
        ("decide", {"think": True}, "think"),
        ("systemone", {"image": "data:"}, "image"),
        ("systemone", {"videos": ["data:"]}, "videos"),
        ("decisions", {"images": ["data:"]}, "images"),
        ("decisions", {"questions": [PREDICATE | {"criteria": {"true": "Lost"}}]}, "criteria"),
        ("decisions", {"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "tool_calls"),
        (
            "decisions",
            {"questions": [PREDICATE | {"type": "choice", "choices": [{"value": "a", "descripton": "An a"}]}]},
            "descripton",
        ),
        ("decide", {"State": "A box."}, "State"),
        ("decide", {"images": ["data:"]}, "images"),
        ("warm", {"kind": "choice"}, "kind"),
    ],
)
async def test_a_field_that_was_meant_to_count_is_refused_by_name(client, route, fields, key):
    response = await client.post(f"/v1/{route}", json=BODIES[route] | fields)
    assert response.status_code == (422 if route == "systemone" else 400) and f"'{key}'" in response.text


@pytest.mark.parametrize("route", BODIES)
async def test_other_unknown_fields_and_empty_ones_are_ignored(client, route):
    unknown = {"trace": {"id": 1}, "user": "u", "mode": "fast", "metadata": {"a": 1}, "image": None, "videos": []}
    unknown |= {"audit": True, "ages": [1], "options_id": "7"}
    assert (await client.post(f"/v1/{route}", json=BODIES[route] | unknown)).status_code == 200


async def test_a_lookalike_beside_the_real_field_is_ignored(ask):
    plain = await ask({"q": samples.noul()})
    assert (await ask({"q": samples.noul() | {"question": "Its title"}})).json() == plain.json()
