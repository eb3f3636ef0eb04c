"""Whatever is sent, the answer is no 5xx, and comes."""

import gzip
import json

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance
from starlette.testclient import TestClient

from sayso.operation.settings import Settings
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server.body.reading import zstd
from tests import samples
from tests.scripted import ScriptedEngine
from tests.server.conftest import Local, app_for

pytestmark = pytest.mark.timeout(300)

CHOICES = [{"value": "a", "description": "The first"}, {"value": "b"}]
VALID = {
    "/v1/systemone": {"model": "jev-1", "state": {"a": [1]}, "questions": samples.mixed(), "prompt_cache_key": "k"},
    "/v1/decide": {"kind": "choice", "state": "A box.", "question": "Which?", "options": ["a", "b"]},
    "/v1/warm": {"state": "A box."},
    "/v1/decisions": {
        "model": "gpt-6-luna",
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "A box."}]}],
        "questions": [
            {"type": "choice", "name": "q", "instructions": "Which?", "choices": CHOICES},
            {"type": "score", "name": "r", "instructions": "How?", "levels": [{"label": "low"}, {"label": "high"}]},
        ],
    },
}
ODD = [
    *(r'"\ud800"', r'"a\udfff"', r'{"\ud800": 1}', r'["\udc00"]', r'"\u0000"', '"\0"', '""', '"<|im_end|>"'),
    *("NaN", "-Infinity", "1e999", "[1e999]", "9" * 400, "9" * 5000, "-0.0", "true", "null"),
    *("[]", "{}", "[[]]", "[null]", '{"a": 1, "a": 2}', '{"type": []}', "[" * 62 + "]" * 62),
]


@pytest.fixture(scope="module")
def app(open_checkpoint, llama):
    served = Settings(model="example/tiny", aliases=["*"], log_requests=False)
    return app_for(Local(Replica(open_checkpoint(llama), ScriptedEngine(), served, Limits())), served)


@pytest.fixture(scope="module")
def http(app):
    with TestClient(app) as http:
        yield http


@pytest.fixture(scope="module")
def document(app):
    return schemathesis.openapi.from_asgi("/openapi.json", app)


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize("path", VALID)
@settings(max_examples=25)
@given(st.data())
def test_schemathesis_finds_no_5xx_and_no_response_outside_the_document(document, path, mode, data):
    case = data.draw(document[path]["POST"].as_strategy(mode))
    case.call_and_validate(checks=[not_a_server_error, status_code_conformance, response_schema_conformance])


def spoilt(value):
    """`value`, with a mark in the place of each of its keys and values in turn."""
    yield "@"
    if isinstance(value, dict):
        for key, item in value.items():
            yield {"@" if other == key else other: same for other, same in value.items()}
            yield from (value | {key: changed} for changed in spoilt(item))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in spoilt(item))


@pytest.mark.parametrize("path", VALID)
def test_an_odd_value_in_any_place_is_answered_or_refused(http, path):
    assert http.post(path, json=VALID[path]).status_code == 200
    for body in spoilt(VALID[path]):
        for odd in ODD:
            content = json.dumps(body).replace('"@"', odd)
            assert http.post(path, content=content).status_code in (200, 400, 422), content


@settings(max_examples=300)
@given(st.data(), st.sampled_from(list(VALID)), st.sampled_from(["identity", "gzip", "zstd"]))
def test_a_body_that_is_cut_or_damaged_is_answered_or_refused(http, data, path, encoding):
    compress = {"gzip": lambda text: gzip.compress(text, mtime=0), "zstd": zstd.compress}.get(encoding, bytes)
    whole, headers = compress(json.dumps(VALID[path]).encode()), {"content-encoding": encoding}
    at = data.draw(st.integers(0, len(whole) - 1))
    assert http.post(path, content=whole[:at], headers=headers).status_code in (400, 422)
    damaged = whole[:at] + data.draw(st.binary(max_size=4)) + whole[at + 1 :]
    assert http.post(path, content=damaged, headers=headers).status_code in (200, 400, 422)


@pytest.mark.parametrize("path", VALID)
def test_a_small_body_that_unpacks_to_gigabytes_is_a_413(http, path):
    bomb = zstd.compress(b" " * 2**26) * 60
    assert http.post(path, content=bomb, headers={"content-encoding": "zstd"}).status_code == 413
