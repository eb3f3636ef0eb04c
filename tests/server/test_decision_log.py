"""The decision log and feedback, from a request to a suite."""

import asyncio
import csv
import json
import random
import resource
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from sayso.data.suites.suite import open_suite
from sayso.errors import DataError
from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.server.decision_log import lines, writer
from sayso.server.decision_log.files import Files
from tests import samples
from tests.oracle import vector
from tests.scripted import until
from tests.server.conftest import app_for
from tests.tickets import TEAM, invoke

SECRET = "private-words"
QUESTIONS = {"late": samples.noul(f"Is {SECRET} late?"), "team": TEAM, "urgency": samples.score()}
LABELS = {"late": True, "team": "billing", "urgency": "high"}


class Gateway:
    """An app with a log in ./log, and the keys a and b of two named tenants, and c of none."""

    def __init__(self, backend, **settings):
        self.counts = Counter()
        settings = Settings(model="example/jade", decision_log="log", api_keys_file="keys", **settings)
        self.client = httpx.AsyncClient(
            transport=httpx.ASGITransport(app_for(backend, settings, self._record)), base_url="http://sayso"
        )

    def _record(self, metric, value, *labels):
        if metric is metrics.DECISION_LOG_LINES:
            self.counts[labels[0]] += value

    async def post(self, path, key="a", headers={}, **body):  # noqa: B006
        return await self.client.post(path, json=body, headers={"authorization": f"Bearer {key}", **headers})

    async def ask(self, state, key="a"):
        response = await self.post("/v1/systemone", key, state=state, questions=QUESTIONS)
        assert response.status_code == 200
        return response.headers["x-typesafe-request-id"]

    async def tell(self, request_id, labels=LABELS, key="a", **more):
        return await self.post("/v1/feedback", key, request_id=request_id, labels=labels, **more)

    async def counted(self, total):
        async with asyncio.timeout(30):
            while self.counts["written"] + self.counts["lost"] < total:
                await asyncio.sleep(0.02)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("keys").write_text("a tenant=acme\nb tenant=bolt\nc\n")
    Path("questions.json").write_text(json.dumps(QUESTIONS))


def decisions():
    return list(lines.read(Path("log"), lines.DecisionLine))


def cases(folder="suite"):
    return {json.dumps(case.request["state"]): case for case in open_suite(Path(folder)).cases()}


async def test_a_decision_is_recorded_with_its_probabilities_and_without_its_text(backend):
    gateway = Gateway(backend)
    response = await gateway.post("/v1/systemone", headers={"x-request-id": "r-7"}, state=SECRET, questions=QUESTIONS)
    await gateway.ask(SECRET, "c"), await gateway.ask("another")
    await gateway.post("/v1/warm", state=SECRET), await gateway.post("/v1/systemone", state=SECRET)
    await gateway.counted(3)
    first, same, other = sorted(decisions(), key=lambda line: line.time)
    assert (first.request_id, first.client_request_id) == (response.headers["x-typesafe-request-id"], "r-7")
    assert (first.tenant, same.tenant[:4], first.model) == ("acme", "key-", "example/jade")
    assert first.state_hash == same.state_hash != other.state_hash
    assert first.state_hash != lines.state_hash(b"another key", SECRET)
    for name, answer in response.json()["answers"].items():
        assert list(first.answers[name].probabilities.values()) == pytest.approx(vector(answer))
    assert not Path("log").stat().st_mode & 0o007
    for path in Path("log").iterdir():
        assert SECRET not in path.read_text() and not path.stat().st_mode & 0o007


async def test_feedback_at_another_gateway_joins_only_its_own_tenants_decisions(backend):
    first, second = Gateway(backend, decision_log_states=True), Gateway(backend, decision_log_states=True)
    own, foreign = await first.ask({"text": "own"}), await first.ask("foreign", "b")
    batch = await first.post("/v1/systemone/batch", states=[5, "one", "two"], questions=QUESTIONS)
    assert (await second.tell(own, LABELS | {"team": "other"})).json() == {"recorded": 3}
    await first.tell(own, {"team": "Shipping"})
    await second.tell(batch.headers["x-typesafe-request-id"], {"urgency": 1, "team": 7, "new": True}, index=2)
    await second.tell(foreign), await second.tell(foreign, {"late": False}, "b")
    await second.tell(await second.ask({"text": "own"}), {"late": True})
    await first.counted(5), await second.counted(6)

    with pytest.raises(DataError, match="--tenant: 'acme', 'bolt'"):
        invoke("suite build log -o suite")
    notes = invoke("suite build log --tenant acme -o suite", "stderr")
    assert sorted(list(case.labels.items()) for case in open_suite(Path("suite")).cases()) == [
        [("late", "true")],
        [("late", "true"), ("team", "shipping"), ("urgency", "2")],
        [("urgency", "1")],
    ]
    for reason in ("decision of this tenant: 3", "no such question: 1", "options: 1"):
        assert reason in notes
    invoke("suite build log --tenant bolt -o other")
    assert [case.labels for case in cases("other").values()] == [{"late": "false"}]
    with pytest.raises(DataError, match="frozen"):
        invoke("suite build log --tenant bolt -o suite")
    assert "is unchanged" in invoke("suite verify suite")


async def test_states_that_were_not_logged_are_found_in_the_users_file_and_can_be_evaluated(backend, jade_llama):
    gateway, states = Gateway(backend), [f"Ticket {number}" for number in range(5)] + [" spaced "]
    for state in states:
        await gateway.tell(await gateway.ask(state))
    await gateway.counted(12)
    with Path("tickets.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("id", "Body"), *enumerate([*states[1:], "never asked"])])

    with pytest.raises(DataError, match="their state is not logged; give --states: 18"):
        invoke("suite build log -o suite")
    with pytest.raises(DataError, match="their question is not logged, nor in --question: 15"):
        invoke("suite build log --states tickets.csv --text body -o suite")
    notes = invoke("suite build log --states tickets.csv --text body --question questions.json -o suite", "stderr")
    assert "does not have their state: 3" in notes and set(cases()) == {json.dumps(s.strip()) for s in states[1:]}
    logged = {answer.question_sha256 for answer in decisions()[0].answers.values()}
    assert all({each.sha256 for each in case.questions} == logged for case in cases().values())
    scored = await asyncio.to_thread(invoke, f"eval suite --model {jade_llama} --engine transformers --json")
    assert [question["question"] for question in json.loads(scored)["questions"]] == list(QUESTIONS)


@contextmanager
def files_limited_to(size):
    """A write past the limit is cut short and then fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_full_disk_fails_no_request_and_its_lost_lines_are_counted(backend):
    gateway = Gateway(backend, log_requests=False)
    kept = await gateway.ask("before")
    await gateway.counted(1)
    [file] = Path("log").glob("decisions-*")
    with files_limited_to(file.stat().st_size + 100):
        await gateway.ask("during")
        await gateway.counted(2)
        refused = await gateway.tell(kept, {"team": "x" * 5000})
    later = await gateway.ask("after")
    await gateway.counted(4)
    assert refused.status_code == 503 and gateway.counts == {"written": 2, "lost": 2}
    assert [line.request_id for line in decisions()] == [kept, later]
    assert all(path.read_bytes().endswith(b"\n") for path in Path("log").iterdir())


async def test_a_disk_that_hangs_delays_no_request_and_holds_a_bounded_number_of_lines(backend, monkeypatch):
    monkeypatch.setattr(writer, "_WAITING_FEEDBACK", 2)
    gateway, is_back, append = Gateway(backend), threading.Event(), Files.append
    monkeypatch.setattr(Files, "append", lambda *arguments: is_back.wait() and append(*arguments))
    monkeypatch.setattr(writer, "_WAITING_SIZE", 500)
    monkeypatch.setattr(writer, "_FEEDBACK_SECONDS", 0.05)
    try:
        ids = [await gateway.ask(f"Ticket {number}") for number in range(20)]
        assert gateway.counts["lost"] >= 10
        assert [(await gateway.tell(each)).status_code for each in ids[:5]] == [503] * 5
    finally:
        is_back.set()
    await gateway.counted(25)
    await until(lambda: len(list(lines.read(Path("log"), lines.FeedbackLine))) == 2)
    assert len(decisions()) == gateway.counts["written"] > 0


def test_files_rotate_and_the_oldest_of_every_gateway_are_deleted(tmp_path):
    (other := tmp_path / "feedback-from-customers.jsonl").write_text("The operator's own.")
    deleted = []
    ended, running = (Files(tmp_path, 16_000, deleted.append) for _ in range(2))
    ended.append("decisions", None, [b"old\n"])
    for number in range(100):
        running.append("decisions", None, [b"%499d\n" % number])
    kept = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("decisions-*"))).split()
    assert 28 <= len(kept) <= 32 and kept == [b"%d" % number for number in range(100 - len(kept), 100)]
    assert other.exists() and sum(deleted) == 101 - len(kept)


async def test_a_tenant_that_floods_the_log_deletes_only_its_own_lines_and_each_is_logged_and_counted(backend, caplog):
    gateway = Gateway(backend, decision_log_gib=0.001, decision_log_states=True)
    own = await gateway.ask("Acme's ticket.")
    await gateway.ask("Of a key without a name.", "c"), await gateway.tell(own), await gateway.counted(3)
    for _ in range(48):
        assert (await gateway.tell("0" * 32, {"team": "x" * 262_000}, "b")).status_code == 200
    await gateway.ask("Acme's next ticket."), await gateway.counted(52)
    assert len(decisions()) == 3 and "1 of 1 rows" in invoke("suite build log --tenant acme -o suite")
    left = sum(line.tenant == "bolt" for line in lines.read(Path("log"), lines.FeedbackLine))
    assert gateway.counts["deleted"] == caplog.text.count("-bolt.jsonl is deleted") == 48 - left
    assert sum(path.stat().st_size for path in Path("log").iterdir()) < 0.001 * 2**30


@pytest.mark.parametrize("seed", range(5))
def test_whoever_writes_every_tenant_keeps_its_latest_lines_up_to_an_equal_share(tmp_path, seed):
    draw, tenants, capacity = random.Random(seed), ["a", "a-b", "A", None], 64_000
    gateways, written = [Files(tmp_path / "log", capacity, lambda _: None) for _ in range(2)], Counter()

    def kept():
        return Counter(b"".join(path.read_bytes() for path in Path("log").glob("*")).decode().split())

    for _ in range(30):
        tenant, before = draw.choice(tenants), kept()
        for _ in range(count := draw.choice([1, 10, 150])):
            draw.choice(gateways).append(draw.choice(["decisions", "feedback"]), tenant, [b"%499a\n" % tenant])
        written[name := repr(tenant)] += count
        after = kept()
        assert (before - after).keys() <= {name}
        assert 500 * after[name] >= min(500 * written[name], 0.7 * capacity / len(tenants))
        assert 500 * after.total() < capacity * (1 + 1 / 2 + 1 / 3 + 1 / 4)


async def test_a_tenant_that_outruns_the_disk_loses_only_its_own_lines(backend, monkeypatch):
    monkeypatch.setattr(writer, "_WAITING_SIZE", 500)
    gateway, is_back, append = Gateway(backend), threading.Event(), Files.append
    monkeypatch.setattr(Files, "append", lambda *arguments: is_back.wait() and append(*arguments))
    try:
        await gateway.ask("The disk hangs on this one.", "b"), await asyncio.sleep(0.15)
        await gateway.post("/v1/systemone/batch", "b", states=["A box."] * 10, questions=QUESTIONS)
        own = await gateway.ask("Acme's ticket.")
    finally:
        is_back.set()
    await gateway.counted(12)
    assert gateway.counts["lost"] and own in [line.request_id for line in decisions()]


def nested(depth):
    return json.loads("[" * depth + '"x"' + "]" * depth)


async def test_the_deepest_request_that_is_accepted_is_read_from_the_log_and_from_its_suite(backend):
    gateway = Gateway(backend, decision_log_states=True)
    question = {"type": "choice", "instructions": nested(61), "criteria": {"a": nested(60), "b": None}}
    deep = await gateway.post("/v1/systemone", "b", state=nested(63), questions={"q": question})
    await gateway.tell(deep.headers["x-typesafe-request-id"], {"q": "a"}, "b")
    await gateway.tell(await gateway.ask("Acme's ticket.")), await gateway.counted(4)
    for tenant in ("acme", "bolt"):
        assert not invoke(f"suite build log --tenant {tenant} -o {tenant}", "stderr")
    [case] = cases("bolt").values()
    assert case.request == {"state": nested(63), "questions": {"q": question}}


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"request_id": "r-7"}, 422),
        ({"labels": {}}, 422),
        ({"labels": {"late": 0.5}}, 422),
        ({"labels": {"late": None}}, 422),
        ({"index": 1024}, 422),
        ({"state_index": 1}, 422),
        ({"labels": {"team": "x" * 2**18}}, 400),
        ({"key": "wrong"}, 401),
    ],
)
async def test_bad_feedback_is_refused_and_not_recorded(backend, change, status):
    response = await Gateway(backend).post("/v1/feedback", **{"request_id": "0" * 32, "labels": LABELS} | change)
    assert response.status_code == status and not Path("log").exists()


async def test_feedback_without_a_log_is_refused_and_not_dropped(client):
    response = await client.post("/v1/feedback", json={"request_id": "0" * 32, "labels": LABELS})
    assert response.status_code == 400 and "decision_log is off" in response.text


@pytest.mark.parametrize(("sent", "logged"), [("a1-B.2", "a1-B.2"), ('a "b"', None), ("a" * 129, None), ("=1", None)])
async def test_only_a_plain_id_of_the_clients_is_logged_beside_ours(client, capfd, sent, logged):
    await client.get("/v1/models", headers={"x-request-id": sent})
    assert json.loads(capfd.readouterr().err.splitlines()[-1]).get("client_request_id") == logged


@pytest.mark.parametrize("label", [None, 0.5, [1], [["a"]], {"a": True}])
async def test_a_label_of_another_shape_is_one_problem(backend, label):
    response = await Gateway(backend).post("/v1/feedback", request_id="0" * 32, labels={"tags": label})
    [problem] = response.json()["detail"]
    assert problem["loc"] == ["body", "labels", "tags"] and "or a list of" in problem["msg"]
