"""A `Client` against a System One server that is not Sayso, and can be made to fail."""

import email.utils
import itertools
import threading
import time

import pytest

from sayso import Choice, Client, InvalidRequestError, RequestError, SaysoError, UnsupportedRequestError
from sayso.client import retries
from sayso.client.transport import Reply
from tests.commands import free_port
from tests.tickets import TEAM, TEAMS, Handler, answering, leaning

STATES = [f"ticket {number}" for number in range(20)]
QUESTIONS = {"team": TEAM}


@pytest.fixture
def server():
    with answering() as server:
        yield server


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    with Client(server.url, model="any") as client:
        yield client


def requests(states=STATES):
    return ({"state": state, "questions": QUESTIONS} for state in states)


def failed(results):
    return [at for at, result in enumerate(results) if isinstance(result, SaysoError)]


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_refused_state_fails_alone_wherever_it_stands(server, client, place, status):
    server.fault = lambda state: status * (state == STATES[place])
    assert failed(results := client.decide_many(STATES[:3], QUESTIONS)) == [place]
    assert isinstance(results[place], RequestError)


def test_decisions_come_in_order_with_the_servers_probabilities_and_no_origin(client):
    for state, decision in zip(STATES, client.decide_each(requests()), strict=True):
        assert decision.answers["team"].probabilities == dict(zip(TEAMS, leaning(state, TEAMS), strict=True))
        assert (decision.model, decision.origin) == ("other", None)
    assert client.card() == {}
    with pytest.raises(UnsupportedRequestError, match="Only a Sayso server"):
        _ = client.provenance
    with pytest.raises(SaysoError, match="--features-route"):
        list(client.features([{"state": "A box."}]))


def test_a_request_may_have_question_objects_and_be_changed_once_it_is_read(client, server):
    def reused():
        request = {"state": {}, "questions": {"team": Choice(criteria=TEAM["criteria"])}}
        for number in range(5):
            request["state"]["number"] = number
            yield request

    assert not failed(client.decide_each(reused()))
    assert sorted(state["number"] for state in server.states) == list(range(5))


def test_requests_are_read_lazily_and_closing_drops_the_rest(client):
    numbers = itertools.count()
    results = client.decide_each(requests(map(str, numbers)), concurrency=2)
    assert not failed(itertools.islice(results, 5))
    results.close()
    assert next(numbers) < 20


def test_only_the_rows_that_are_to_blame_fail(server, client):
    busy, faults = iter([529]), {STATES[1]: 400, STATES[2]: 500, STATES[5]: 403}
    server.fault = lambda state: next(busy, None) if state == STATES[3] else faults.get(state)
    server.probabilities = lambda state, options: leaning(state, options)[: 2 if state == STATES[4] else None]
    results = list(client.decide_each(requests([*STATES, None])))
    assert failed(results) == [1, 2, 4, 5, len(STATES)] and isinstance(results[-1], InvalidRequestError)
    assert "Not this one" in str(results[1]) and "not those of its options" in str(results[4])


def test_a_first_row_that_always_fails_does_not_end_the_job(server, client):
    server.fault = lambda state: 500 * (state == STATES[0])
    results = list(client.decide_each(requests(), concurrency=1))
    assert (len(results), failed(results)) == (len(STATES), [0])


def test_a_row_that_always_misses_the_deadline_fails_alone(server, client, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.1)
    server.fault = lambda state: 529 * (state == STATES[0])
    assert failed(client.decide_each(requests())) == [0]


def test_an_outage_fails_no_row(server, client):
    server.fault = lambda state: setattr(server, "outage", 6) if len(server.states) == 5 else None
    assert not failed(client.decide_each(requests(), concurrency=1)) and server.outage == 0


def test_an_outage_that_lasts_stops_a_job_and_decide_many_keeps_what_it_has(server, client, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.1)
    server.fault = lambda state: setattr(server, "outage", 10**6)
    assert failed(client.decide_many(STATES, QUESTIONS)) == list(range(1, len(STATES)))
    with pytest.raises(SaysoError, match="502"):
        list(client.decide_each(requests()))


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_refusal_of_every_request_is_raised(client, status, monkeypatch):
    monkeypatch.setattr(Handler, "do_POST", refusing(status))
    with pytest.raises(SaysoError, match=str(status)):
        list(client.decide_each(requests()))
    with pytest.raises(SaysoError, match=str(status)):
        client.decide_many(STATES, QUESTIONS)


def refusing(status, retry_after=None, then=None):
    """Returns a handler that gives this status. After one refusal, the handler `then` takes over."""
    calls = itertools.count()

    def handle(handler):
        if then and next(calls):
            return then(handler)
        handler.rfile.read(int(handler.headers.get("content-length", 0)))
        handler.send_response(status)
        if retry_after:
            handler.send_header("retry-after", retry_after)
        return handler.end_headers()

    return handle


def test_a_client_waits_as_long_as_retry_after_says_or_else_raises(client, monkeypatch):
    pauses, sleep = [], retries.asyncio.sleep
    monkeypatch.setattr(retries.asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    monkeypatch.setattr(Handler, "do_POST", refusing(429, "17", then=Handler.do_POST))
    assert client.decide("A box.", QUESTIONS).model == "other" and 17 <= pauses.pop() <= 26
    monkeypatch.setattr(Handler, "do_POST", refusing(429, "3600"))
    with pytest.raises(SaysoError, match="429"):
        client.decide("A box.", QUESTIONS)
    assert not pauses


def test_retry_after_may_be_a_date_and_nonsense_is_no_wait():
    def seconds(text):
        return Reply(429, headers={"retry-after": text}).retry_after

    assert 3500 < seconds(email.utils.formatdate(time.time() + 3600, usegmt=True)) <= 3600
    assert list(map(seconds, ["", "soon", "-1", "nan"])) == [0] * 4


def test_one_failure_of_the_list_of_models_is_not_taken_for_an_answer(client, monkeypatch):
    listing = refusing(503, then=lambda handler: handler.reply(200, {"models": [{"name": "a"}, {"name": "any"}]}))
    monkeypatch.setattr(Handler, "do_GET", listing, raising=False)
    assert client.card() == {"name": "any"}


def test_a_state_that_misses_the_clients_deadline_fails_alone(server):
    released = threading.Event()
    server.fault = lambda state: state == STATES[1] and not released.wait()
    with Client(server.url, deadline_seconds=2) as client:
        results = client.decide_many(STATES[:3], QUESTIONS)
    released.set()
    assert failed(results) == [1] and server.states.count(STATES[1]) == 1


def test_a_wrong_url_is_an_error_at_once_and_shows_no_password(client, monkeypatch):
    with Client(f"user:secret@127.0.0.1:{free_port()}", key="k") as absent, pytest.raises(SaysoError) as raised:
        list(absent.decide_each(requests()))
    assert "Cannot reach http://127.0.0.1" in str(raised.value) and "secret" not in absent.url
    monkeypatch.setattr(Handler, "do_POST", refusing(200))
    with pytest.raises(SaysoError, match="not a System One response"):
        client.decide("A box.", QUESTIONS)
