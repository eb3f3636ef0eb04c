"""`sayso serve --no-cluster` with a key and a model that takes images, and its playground in Chromium."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from sayso import metrics
from tests import pictures, samples
from tests.commands import serving
from tests.e2e import checks
from tests.helm.chart import eventually
from tests.oracle import FLOAT32, assert_agrees

KEY = "a-key"
ORIGIN = "http://127.0.0.1:4000"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>$(echo 'run') \\ é"


@pytest.fixture(scope="module")
def server(release_of, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEY)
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
    assert absent == {metrics.ENGINE_FAULTS, metrics.REPLICAS_WANTED, metrics.REPLICAS_MAX}
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 401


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


@pytest.fixture
def page(browser, server):
    page, urls, faults = browser.new_page(), [], []
    page.route(f"{server.url}/**", lambda route: route.fulfill(response=route.fetch(timeout=60_000)))
    page.set_default_timeout(60_000)
    expect.set_options(timeout=60_000)
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.goto(server.url)
    page.get_by_label("Key").fill(KEY)
    yield page
    assert {url for url in urls if not url.startswith("data:")} <= {f"{server.url}/", f"{server.url}/v1/systemone"}
    assert (faults, page.title()) == ([], "Sayso playground")
    page.close()


def press_ask(page):
    with page.expect_response("**/v1/systemone") as asked:
        page.get_by_role("button", name="Ask").click()
    expect(page.locator("#ask")).to_be_enabled()
    return asked.value


def test_each_example_shows_bars_the_replica_the_latency_and_the_cached_tokens(page):
    for example in page.locator("#example option").all_inner_texts():
        page.get_by_label("Example").select_option(example)
        response = press_ask(page)
        yes = next(iter(response.json()["answers"].values()))["noul"]
        assert page.locator(".share").first.inner_text() == f"{yes:.1%}"
        widths = [page.locator(name).first.bounding_box()["width"] for name in (".fill", ".track")]
        assert widths[0] / widths[1] == pytest.approx(yes, abs=0.01)
        facts = dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
        assert (facts["Replica"], facts["Cached tokens"]) == ("local", response.headers["x-sayso-cached-tokens"])
        assert facts["Latency"].endswith(" ms")


def test_markup_stays_text_an_image_is_sent_and_the_copies_ask_the_same(page, tmp_path):
    page.get_by_label("State").fill(f"{MARKUP}\nJSON\n")
    card = page.locator(".question").nth(1)
    card.get_by_label("Name").fill(MARKUP)
    card.get_by_label("Options").fill(f"{MARKUP}\n2: second\n1\n__proto__")
    pictures.shape().save(tmp_path / "shape.png")
    page.locator("#file").set_input_files(tmp_path / "shape.png")
    expect(page.locator("#images img")).to_have_count(1)
    response = press_ask(page)
    sent = json.loads(response.request.post_data)
    assert (sent["state"], len(sent["images"])) == (f"{MARKUP}\nJSON\n", 1)
    assert list(sent["questions"][MARKUP]["criteria"]) == [MARKUP, "2", "1", "__proto__"]
    assert page.locator(".answer").nth(1).locator(".label").all_inner_texts() == [MARKUP, "2", "1", "__proto__"]

    for name, interpreter in (("curl", "bash"), ("Python", sys.executable)):
        page.get_by_role("button", name=f"Copy as {name}").click()
        snippet = page.locator("#snippet").text_content()
        env = os.environ | {"TYPESAFE_API_KEY": KEY, "no_proxy": "127.0.0.1"}
        done = subprocess.run([interpreter], input=snippet, env=env, capture_output=True, text=True)
        assert json.loads(done.stdout) == response.json() and KEY not in snippet
    assert page.locator("b, section img, pre img").count() == 0


def test_errors_are_readable(page):
    alert = page.get_by_role("alert")
    page.locator(".criteria").nth(1).fill("")
    press_ask(page)
    expect(alert).to_contain_text("There can be 1 to 255 options per choice")
    page.get_by_label("Key").fill("wrong")
    press_ask(page)
    expect(alert).to_contain_text("Enter it in the Key field")
    page.get_by_label("JSON").check()
    page.get_by_role("button", name="Ask").click()
    expect(alert).to_contain_text("The state is not valid JSON")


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
