"""Two models behind one API: names, keys, routes, reloading, metrics and traces."""

import asyncio
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from sayso.errors import SettingsError, UnavailableError
from sayso.operation import reloading
from sayso.operation.settings import Settings
from sayso.operation.tracing import Tracer
from sayso.runtime.calibration.file import Threshold
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server import keys
from sayso.server.app import create_app
from sayso.server.backend import Served
from sayso.server.catalog import shadows
from sayso.server.catalog.catalog import Catalog
from sayso.server.decision_log import lines
from tests import samples
from tests.catalogs import tempered
from tests.fitting.parts import file_for, fit_for
from tests.oracle import FLOAT32, assert_agrees, vector
from tests.scripted import until
from tests.server.conftest import Local

STATE, STATES = "The box was wet.", [samples.words(3 + seed, seed) for seed in range(12)]
QUESTIONS = {"sure": samples.noul(), "unsure": samples.choice(3), "unfitted": samples.score()}
ROUTES = {
    "half": {"split": {"small": 1, "large": 1}},
    "trial": {"model": "small", "shadow": "large"},
    "steps": {"cascade": ["small", "large"]},
}


def write_fits(checkpoint, temperature=2, sure=0.0):
    def fit(name, top, **more):
        threshold = Threshold(top=top, max_error=0.1, risk=0.1)
        return fit_for(name, QUESTIONS[name], temperature=temperature, threshold=threshold, **more)

    Path("fits.json").write_text(file_for(checkpoint, fit("sure", sure), fit("unsure", 1, mix={"never given": 99})))


def entries(response):
    """Returns a batch's entries, less what a lone request has in its headers."""
    in_headers = ("x_origin", "x_computed_tokens", "x_cached_tokens")
    return [{name: each[name] for name in each if name not in in_headers} for each in response.json()["results"]]


class Server:
    """The key `all` may ask every name, and the key `few` only two."""

    def __init__(self):
        self.sums, self.gauges = defaultdict(float), {}

    def recorder(self, model):
        def record(metric, value, *labels):
            assert len(labels) == len(metric.labels)
            self.sums[metric.name, model, *labels] += value
            self.gauges[metric.name, model, *labels] = value

        return record

    def hold(self):
        """Holds up the small model. Returns an event that is set when it is asked, and one that lets it go on."""
        run, started, gate = self.small.scheduler.run, asyncio.Event(), asyncio.Event()

        async def held(*arguments):
            started.set()
            await gate.wait()
            return await run(*arguments)

        self.small.scheduler.run = held
        return started, gate

    async def post(self, path, key="all", headers=None, **body):
        return await self.client.post(path, json=body, headers={"authorization": f"Bearer {key}"} | (headers or {}))

    async def ask(self, model, state=STATE, questions=QUESTIONS, **more):
        return await self.post("/v1/systemone", model=model, state=state, questions=questions, **more)

    async def answers(self, *arguments):
        response = await self.ask(*arguments)
        assert response.status_code == 200, response.text
        return response.json()["answers"]

    async def batch(self, model, states=STATES):
        return entries(await self.post("/v1/systemone/batch", model=model, states=states, questions=QUESTIONS))

    async def cards(self, key="all"):
        return (await self.client.get("/v1/models", headers={"authorization": f"Bearer {key}"})).json()["models"]


@pytest.fixture
def tracer():
    return None


@pytest.fixture
async def server(llama, jade_llama, open_checkpoint, tracer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reloading, "LOOK_SECONDS", 0.02)
    write_fits(open_checkpoint(llama))
    Path("routes.yaml").write_text(json.dumps(ROUTES))
    Path("keys").write_text("all tenant=acme\nfew models=large,half\n")
    models = {"small": {"model": str(llama), "context_limit": 300}, "large": {"model": str(jade_llama)}}
    more = {"api_keys_file": "keys", "decision_log": "log", "features_route": True, "engine": "transformers"}
    settings, server = Settings.parse({"models": models, **more}), Server()
    server.backends = {
        name: Local(await Replica.load(own, Limits(), record=server.recorder(name)))
        for name, own in settings.catalog.items()
    }
    server.small = server.backends["small"].replica
    server.small.tracer = tracer
    await server.small.reloader.start(Path("fits.json"), strict=True)
    served = {name: Served(backend, server.recorder(name)) for name, backend in server.backends.items()}
    server.catalog = catalog = Catalog(served, settings, server.recorder("none"))
    await catalog.reloader.start(Path("routes.yaml"), strict=True)
    transport = httpx.ASGITransport(create_app(catalog, settings, tracer=tracer))
    async with httpx.AsyncClient(transport=transport, base_url="http://sayso") as server.client:
        yield server
    catalog.close()
    for backend in server.backends.values():
        backend.replica.close()


async def test_each_model_answers_as_its_own_oracle_in_every_dialect(server, llama, jade_llama, oracle_for):
    for model, folder in (("small", llama), ("large", jade_llama)) * 2:
        expected = oracle_for(folder).probabilities(STATE, QUESTIONS["unfitted"])
        assert_agrees((await server.answers(model))["unfitted"], expected, FLOAT32)
        predicate = [{"type": "predicate", "instructions": "Wet?"}]
        decided = await server.post("/v1/decide", model=model, kind="noul", state=STATE, question="Wet?")
        asked = await server.post("/v1/decisions", model=model, input=STATE, questions=predicate)
        assert decided.json()["model"] == asked.json()["model"] == model
    assert [(await server.ask(name)).json()["model"] for name in (None, "jev-latest")] == ["small", "small"]
    assert "small, large, half, trial, steps" in (await server.ask("huge")).json()["detail"]["message"]


async def test_a_key_asks_and_sees_only_its_own_names(server, monkeypatch):
    names = ("large", "half", "small", "steps", "jev-latest", None)
    assert [(await server.ask(name, key="few")).status_code for name in names] == [200, 200, 403, 403, 403, 403]
    assert [card["name"] for card in await server.cards("few")] == ["large", "half"]
    assert "small" not in (await server.ask("huge", key="few")).text
    monkeypatch.setenv(keys.VARIABLE, "key models=large,half")
    with pytest.raises(SettingsError, match="belongs in api_keys_file"):
        keys.from_environment()


async def test_a_model_that_is_down_leaves_the_other_serving(server):
    server.backends["small"].error = UnavailableError("Down.")
    statuses = [(await server.ask(name)).status_code for name in ("small", "steps", "large")]
    assert statuses == [503, 503, 200] and (await server.client.get("/health")).status_code == 200
    assert [card.get("x_status") for card in await server.cards()] == ["unavailable", "ok", None, None, None]
    assert server.sums["sayso_requests_total", "small", "/v1/systemone", "503", "unavailable_error"] == 2
    server.backends["large"].error = UnavailableError("Down.")
    assert (await server.client.get("/health")).status_code == 503


async def test_a_split_sends_a_state_the_same_way_alone_and_in_a_batch(server):
    results = await server.batch("half")
    assert {result["model"] for result in results} == {"small", "large"}
    for state, result in zip(STATES, results, strict=True):
        assert (await server.ask("half", state)).json() == result == (await server.ask(result["model"], state)).json()
    assert (await server.post("/v1/features", model="half", state=STATE)).status_code == 400


async def test_a_model_that_refuses_a_splits_questions_fails_only_its_own_states(server):
    async def batch(words):
        questions = {"q": samples.noul(samples.words(words, 0))}
        return questions, await server.post("/v1/systemone/batch", model="half", states=STATES, questions=questions)

    questions, response = await batch(400)
    assert response.status_code == 200
    alone = [await server.ask("half", state, questions) for state in STATES]
    assert {each.status_code for each in alone} == {200, 400}
    for result, each in zip(entries(response), alone, strict=True):
        assert result == each.json() if each.is_success else result["error"]["error_type"] == "max_tokens_exceeded"
    assert (await batch(9000))[1].status_code == 400


async def test_a_cascade_sends_on_only_what_may_not_be_acted_on_and_names_each_answers_model(server):
    response = await server.ask("steps")
    small, referred = await server.ask("small"), {name: QUESTIONS[name] for name in ("unsure", "unfitted")}
    large = await server.ask("large", STATE, referred)
    expected = {"sure": small.json()["answers"]["sure"] | {"x_model": "small"}}
    expected |= {name: answer | {"x_model": "large"} for name, answer in large.json()["answers"].items()}
    assert (response.json()["model"], response.json()["answers"]) == ("steps", expected)
    tokens = [each.json()["usage"]["input_tokens"] for each in (small, large)]
    assert response.json()["usage"] == {"input_tokens": sum(tokens), "output_tokens": 3}
    counted = [server.sums["sayso_tenant_tokens_total", model, "acme", "input"] for model in ("small", "large")]
    assert counted == [2 * each for each in tokens]

    server.backends["large"].error = UnavailableError("Down.")
    assert (await server.answers("steps", STATE, {"sure": QUESTIONS["sure"]}))["sure"] == expected["sure"]
    assert (await server.ask("steps")).status_code == 503
    await until(lambda: len(list(lines.read(Path("log"), lines.DecisionLine))) == 4)
    logged = next(lines.read(Path("log"), lines.DecisionLine))
    assert (logged.route, [answer.model for answer in logged.answers.values()]) == (
        "steps",
        ["small", "large", "large"],
    )


async def test_a_cascades_batch_equals_its_states_alone_and_passes_over_a_model_that_refuses(server):
    tops = sorted(max(vector(result["answers"]["sure"])) for result in await server.batch("small"))
    write_fits(server.small.checkpoint, sure=(tops[5] + tops[6]) / 2)
    await server.small.reloader.start(Path("fits.json"), strict=True)
    states = [*STATES, samples.words(400, "too long for the small one"), samples.words(9000, "and for both")]
    *results, refused = await server.batch("steps", states)
    assert results == [(await server.ask("steps", state)).json() for state in states[:-1]]
    assert [result["answers"]["sure"]["x_model"] for result in results].count("large") == 6 + 1
    assert refused["error"]["error_type"] == "max_tokens_exceeded"
    assert server.sums["sayso_passed_over_total", "small", "steps", "too_long"] == 3


async def test_a_shadow_is_asked_at_low_priority_after_the_answer_and_its_agreement_is_counted(server):
    large, asked, gate = server.backends["large"], [], asyncio.Event()

    async def decide(requests, seconds):
        asked.extend(request.low_priority for request in requests)
        await gate.wait()
        return await large.replica.decide(requests, seconds)

    other, large.decide = await server.answers("large"), decide
    live = await server.answers("trial")
    assert live == await server.answers("small")
    gate.set()
    await server.batch("trial", [STATE, STATE])
    await until(lambda: server.sums["sayso_shadowed_states_total", "large", "trial", "answered"] == 3)
    for name, answer in live.items():
        agrees = str(len({max(range(len(p)), key=p.__getitem__) for p in map(vector, (answer, other[name]))}) == 1)
        assert (
            server.sums["sayso_shadow_answers_total", "large", "trial", answer.get("x_fit", "none"), agrees.lower()]
            == 3
        )
    await until(lambda: len(list(lines.read(Path("log"), lines.ShadowLine))) == 3)
    assert asked == [True] * 3 and {line.model for line in lines.read(Path("log"), lines.ShadowLine)} == {"large"}


async def test_a_shadow_that_fails_or_hangs_costs_the_client_nothing(server, monkeypatch):
    monkeypatch.setattr(shadows, "MAX_REQUESTS", 2)
    server.backends["large"].error = UnavailableError("Down.")
    await server.answers("trial")
    await until(lambda: server.sums["sayso_shadowed_states_total", "large", "trial", "failed"] == 1)
    server.backends["large"].decide = lambda *_: asyncio.Event().wait()
    for _ in range(5):
        await server.answers("trial")
    assert server.sums["sayso_shadowed_states_total", "large", "trial", "skipped"] == 3


async def test_new_fits_are_used_and_broken_ones_or_another_models_keep_the_old(server, checkpoint, caplog):
    def is_refused():
        return server.gauges["sayso_change_refused", "small", "fits"]

    before, digest = await server.answers("small"), server.small.provenance.calibration_file_sha256
    for damage in (lambda: Path("fits.json").write_text("{"), lambda: write_fits(checkpoint), Path("fits.json").unlink):
        caplog.clear()
        damage()
        await until(lambda: "the old ones stay in use" in caplog.text and is_refused())
        assert await server.answers("small") == before
    write_fits(server.small.checkpoint, temperature=4)
    await until(lambda: not is_refused())
    response = await server.ask("small")
    assert vector(response.json()["answers"]["sure"]) == pytest.approx(tempered(vector(before["sure"]), 2))
    assert response.headers["x-sayso-computed-tokens"] == "0"
    assert (await server.cards())[0]["x_provenance"]["calibration_file_sha256"] != digest


async def test_a_request_in_flight_keeps_its_fits_and_its_route(server):
    before = await server.batch("steps")
    started, gate = server.hold()
    waiting = asyncio.create_task(server.batch("steps"))
    await started.wait()
    await server.small.reloader.start(None, strict=True)
    Path("routes.yaml").write_text("steps: large")
    while len(await server.cards()) > 3:
        await asyncio.sleep(0.01)
    gate.set()
    assert await waiting == before and (await server.ask("steps")).json()["model"] == "large"


async def test_a_server_that_is_stopping_finishes_a_cascade_and_refuses_new_requests(server):
    started, gate = server.hold()
    waiting = asyncio.create_task(server.answers("steps"))
    await started.wait()
    draining = asyncio.create_task(server.catalog.drain())
    await asyncio.sleep(0)
    paths, key = ("/health", "/v1/models", "/v1/decide/info"), {"authorization": "Bearer all"}
    health, models, info = [await server.client.get(path, headers=key) for path in paths]
    for late in (await server.ask("large"), health, models):
        assert (late.status_code, late.json()["detail"]["message"]) == (503, "The server is stopping.")
    assert (info.status_code, info.json()["detail"]) == (503, "The server is stopping.")
    assert not draining.done()
    gate.set()
    assert (await waiting)["unsure"]["x_model"] == "large"
    await draining


async def test_a_cascade_warms_only_its_first_model_that_takes_the_state(server):
    for state, model in ((STATE, "small"), (samples.words(400, 0), "large")):
        before = server.sums.copy()
        assert (await server.post("/v1/warm", model="steps", state=state)).status_code == 200
        assert {key[1] for key in server.sums if "tokens" in key[0] and server.sums[key] > before[key]} == {model}


async def test_broken_routes_keep_the_old_ones(server, caplog):
    Path("routes.yaml").write_text("new: large\nhalf: huge")
    await until(lambda: server.gauges["sayso_change_refused", "none", "routes"])
    assert "Route half names 'huge'" in caplog.text
    assert [(await server.ask(name)).status_code for name in ("half", "new")] == [200, 400]


async def test_each_fits_share_acted_on_and_drift_are_recorded(server):
    await server.batch("small", STATES * 20)
    server.small.start_reports()
    await until(lambda: ("sayso_fit_drift", "small", "question:unsure") in server.gauges)
    assert server.gauges["sayso_fit_drift", "small", "question:unsure"] > 0.9
    counts = {key[2:]: count for key, count in server.sums.items() if key[0] == "sayso_fit_answers_total"}
    assert counts == {("question:sure", "true"): 240, ("question:unsure", "false"): 240}


class TestTraces:
    @pytest.fixture
    def bodies(self):
        return []

    @pytest.fixture
    def tracer(self, bodies):
        class Collector(BaseHTTPRequestHandler):
            def do_POST(self):
                bodies.append(self.rfile.read(int(self.headers["content-length"])))
                self.send_response(200)
                self.end_headers()

        with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
            threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
            url = Settings(model="m", traces_url=f"http://127.0.0.1:{collector.server_port}").traces_url
            yield Tracer(url, "sayso")
            collector.shutdown()

    async def test_a_trace_runs_from_the_client_to_the_engine_and_holds_no_text_of_the_client(
        self, server, tracer, bodies
    ):
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        trace, secret = "ab" * 16, "private-words"
        headers = {"traceparent": f"00-{trace}-{'cd' * 8}-01", "tracestate": f"a={secret}", "x-request-id": secret}
        await server.ask("small", secret, {secret: samples.noul(secret)}, headers=headers)
        assert (await server.ask("small", secret * 400, {secret: samples.noul()})).status_code == 400
        await server.ask("small", headers={"traceparent": f"00-{'ef' * 16}-{'cd' * 8}-00"})
        tracer.close()
        exports = map(ExportTraceServiceRequest.FromString, bodies)
        spans = [s for each in exports for r in each.resource_spans for scope in r.scope_spans for s in scope.spans]
        names = {span.span_id: span.name for span in spans} | {b"\xcd" * 8: "client"}
        parents = {span.name: names[span.parent_span_id] for span in spans if span.trace_id.hex() == trace}
        stages = dict.fromkeys(("preparation", "waiting", "engine"), "replica")
        assert parents == {"POST /v1/systemone": "client", "replica": "POST /v1/systemone", **stages}
        assert len(spans) == 5 + 2 and secret.encode() not in b"".join(bodies)
