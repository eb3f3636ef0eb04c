"""`sayso serve --no-cluster` with a key and a model that takes images."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sayso.operation import metrics
from tests import samples
from tests.catalogs import OPTIONAL_METRICS
from tests.commands import serving
from tests.e2e import checks
from tests.helm.chart import eventually
from tests.oracle import FLOAT32, assert_agrees

KEY = "a-key"
ORIGIN = "http://127.0.0.1:4000"


@pytest.fixture(scope="module")
def server(release_of, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"other-key tenant=acme\n{KEY}")
    with serving(
        release_of("pplx"), "--no-cluster", "--api-keys-file", keys, "--cors-origins", ORIGIN, PYTHONPROFILEIMPORTTIME=1
    ) as server:
        server.key = KEY
        server.stalled = checks.half_a_request(server)
        yield server


def test_it_answers_in_one_process_without_ray(server, oracle_of):
    answer = server.ask("A box.", {"q": samples.choice(3)}).json()["answers"]["q"]
    assert_agrees(answer, oracle_of("pplx").probabilities("A box.", samples.choice(3)), FLOAT32)
    assert server.get("/health").json() == {"status": "ok", "backend": "transformers"}
    assert not server.descendants() and "ray" not in server.log.read_text().split()


def test_its_metrics_have_the_clusters_names_and_need_the_key(server):
    def scrape():
        samples = (s for family in text_string_to_metric_families(server.get("/metrics").text) for s in family.samples)
        return {sample.name: sample.value for sample in samples}

    before = scrape().get(metrics.COMPUTED_TOKENS.name, 0)
    computed = int(server.ask("Counted.", {"q": samples.noul()}).headers["x-sayso-computed-tokens"])
    assert scrape()[metrics.COMPUTED_TOKENS.name] == before + computed
    server.post("/v1/systemone/batch", states=["Counted.", 7], questions={"q": samples.noul()})
    assert scrape()[metrics.FAILED_STATES.name] == 1
    absent = {metric for metric in metrics.TABLE if metric.name + "_bucket" * bool(metric.buckets) not in scrape()}
    # The server follows its keys file, and so says whether a change is refused.
    unused = OPTIONAL_METRICS - {metrics.CHANGE_REFUSED}
    assert absent == {metrics.ENGINE_FAULTS, metrics.REPLICAS_WANTED, metrics.REPLICAS_MAX} | unused
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 401


def test_its_metrics_show_a_key_no_other_tenants_usage(server):
    other = {"authorization": "Bearer other-key"}
    body = {"state": "A box.", "questions": {"q": samples.noul()}}
    assert httpx.post(f"{server.url}/v1/systemone", json=body, headers=other, trust_env=False).status_code == 200
    assert 'tenant="acme"' in httpx.get(f"{server.url}/metrics", headers=other, trust_env=False).text
    assert "acme" not in server.get("/metrics").text


def test_a_browser_needs_no_key_for_its_preflight_and_can_read_a_401(server):
    url, origin = f"{server.url}/v1/systemone", {"origin": ORIGIN}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        httpx.options(url, headers=origin | asking, trust_env=False),
        httpx.post(url, headers=origin, trust_env=False),
    ]
    assert [(r.status_code, r.headers["access-control-allow-origin"]) for r in replies] == [
        (200, ORIGIN),
        (401, ORIGIN),
    ]


def test_javas_offer_of_http2_is_ignored(server):
    checks.assert_javas_offer_of_http2_is_ignored(server)


def test_a_client_that_leaves_has_its_work_dropped(server):
    checks.assert_a_client_that_leaves_has_its_work_dropped(server)


@pytest.mark.long
def test_a_connection_that_never_finishes_its_headers_is_closed(server):
    checks.assert_the_server_closes(server.stalled)


def test_ctrl_c_lets_a_request_finish(server):
    process = psutil.Process(server.process.pid)
    before = process.cpu_times().user
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.ask, "A box.", samples.short_questions(200, "last"))
        eventually(lambda: process.cpu_times().user > before + 0.3, str)
        server.process.send_signal(signal.SIGINT)
        assert len(slow.result().json()["answers"]) == 200
    assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
