"""Metrics and log lines hold what happened, and nothing that a client wrote."""

import json

import httpx
import pytest

from sayso import EngineError
from sayso.operation import metrics
from sayso.operation.settings import Settings
from tests import samples
from tests.server.conftest import app_for

TEXT = "private-words"
BODY = {"state": TEXT, "questions": {TEXT: samples.noul(TEXT), "b": samples.noul(), "c": samples.choice(3)}}


@pytest.fixture
def recorded():
    return []


@pytest.fixture
def connect(backend, recorded):
    def record(metric, value, *labels):
        assert len(labels) == len(metric.labels)
        recorded.append((metric, value, *labels))

    def connect(**settings):
        app = app_for(backend, Settings(model="example/jade", **settings), record)
        return httpx.AsyncClient(
            transport=httpx.ASGITransport(app, raise_app_exceptions=False), base_url="http://sayso"
        )

    return connect


def lines(capfd):
    output = capfd.readouterr().err
    assert TEXT not in output
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


async def test_an_answer_is_counted_and_logged_under_its_id(connect, recorded, capfd):
    response = await connect().post("/v1/systemone", json=BODY)
    [line] = lines(capfd)
    assert (line["request_id"], line["status"], line["questions"]) == (
        response.headers["x-typesafe-request-id"],
        200,
        3,
    )
    assert line["computed_tokens"] == int(response.headers["x-sayso-computed-tokens"])
    assert (metrics.REQUESTS, 1, "/v1/systemone", "200", "none") in recorded
    assert {(metrics.QUESTIONS, 2, "noul"), (metrics.QUESTIONS, 1, "choice")} <= set(recorded)
    assert (metrics.FITTED_QUESTIONS, 3, "none") in recorded
    assert (metrics.CONFIDENCE, response.json()["answers"]["c"]["confidence"], "choice") in recorded


async def test_a_batch_s_failed_states_are_counted(connect, recorded):
    async with connect() as client:
        await client.post(
            "/v1/systemone/batch", json={"states": ["A box.", 7, None], "questions": {"q": samples.noul()}}
        )
    assert {(metrics.FAILED_STATES, 2), (metrics.QUESTIONS, 1, "noul")} <= set(recorded)


async def test_refusals_are_counted_by_cause_and_leave_no_client_s_text(connect, recorded, capfd):
    client = connect()
    await client.post("/v1/systemone", json=BODY | {"state": f"{TEXT} " * 9000})
    await client.post("/v1/systemone", json=BODY | {"model": TEXT})
    await client.post("/v1/systemone", json={"state": TEXT, "questions": {TEXT: {"type": TEXT}}})
    await client.get(f"/{TEXT}?{TEXT}", headers={"x-typesafe-request-id": TEXT})
    assert [(line["route"], line["status"]) for line in lines(capfd)] == [
        *(("/v1/systemone", status) for status in (400, 400, 422)),
        ("other", 404),
    ]
    assert recorded[0] == (metrics.REQUESTS, 1, "/v1/systemone", "400", "max_tokens_exceeded")
    assert [entry[0] for entry in recorded] == [metrics.REQUESTS] * 4
    assert TEXT not in str(recorded)


@pytest.mark.parametrize("error", [EngineError(TEXT), ValueError(TEXT)])
async def test_with_request_logs_off_only_a_5xx_is_logged(connect, backend, capfd, error):
    client = connect(log_requests=False)
    await client.post("/v1/systemone", json=BODY)
    backend.error = error
    response = await client.post("/v1/systemone", json=BODY)
    assert [(line["level"], line["status"]) for line in lines(capfd)] == [("error", response.status_code)]
