"""A saved question gains an option on a real server, under load, and the official SDKs ask it by name."""

import itertools
import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import samples
from tests.commands import serving
from tests.e2e import javascript
from tests.helm.chart import eventually
from tests.saved_questions import NEW, NEW_FIT, OLD, OLD_FIT, fits_text

STATES = [samples.words(3, seed) for seed in range(8)]
CLIENTS = {"old": OLD, "by name": "intent", "new": NEW}


@pytest.fixture(scope="module", params=["--no-cluster", pytest.param("--cluster", marks=pytest.mark.long)])
def server(request, llama, open_checkpoint, tmp_path_factory):
    folder, checkpoint = tmp_path_factory.mktemp("saved"), open_checkpoint(llama)

    def write(name, text):
        (folder / "draft").write_text(text)
        (folder / "draft").rename(folder / name)

    def serve(model, *fits):
        write(f"{model}.json", fits_text(checkpoint, *fits))

    def route(**live):
        write("routes.yaml", json.dumps({"live": live}))

    models = {name: {"model": str(llama), "calibration": f"{name}.json"} for name in ("current", "next")}
    if request.param == "--cluster":
        models["next"]["replicas"] = 2
    for name in models:
        serve(name, OLD_FIT)
    route(model="current")
    settings = {"models": models, "engine": "transformers", "routes_file": "routes.yaml", "default_model": "live"}
    write("sayso.yaml", json.dumps(settings))
    with serving("--config", "sayso.yaml", request.param, cwd=folder) as server:
        server.serve, server.route = serve, route
        yield server


def test_the_start_says_how_to_get_a_gate(server):
    assert "have no gate" in server.log.read_text()


def test_the_python_sdk_asks_by_name_and_reads_x_act(server):
    import typesafe_sdk as sdk

    with sdk.TypeSafeClient(base_url=server.url, api_key="any", timeout=120) as client:
        unused, by_name = {"topic": sdk.Noul(instructions="unused")}, {"questions": {"topic": "intent"}}
        response = client.system_one("Close my account.", unused, extra_body=by_name)
    assert response.choices["topic"].choice in OLD["criteria"]
    assert response.raw_http_response.json()["answers"]["topic"]["x_act"] is True


@javascript.needs_node
def test_the_javascript_sdk_asks_by_name_and_reads_x_act(server, tmp_path):
    printed = javascript.ask(javascript.install(tmp_path), server, "Close my account.", {"topic": "intent"})
    assert printed["response"]["answers"]["topic"]["x_act"] is True


def test_no_call_fails_while_an_option_is_added_canaried_rolled_out_and_rolled_back(server):
    seen, stop = defaultdict(list), threading.Event()

    def keep_asking(client):
        for turn in itertools.takewhile(lambda _: not stop.wait(0.02), itertools.count()):
            path, body = ("/batch", {"states": STATES}) if turn % 2 else ("", {"state": STATES[turn // 2 % 8]})
            reply = server.post(f"/v1/systemone{path}", questions={"intent": CLIENTS[client]}, **body)
            assert reply.status_code == 200, reply.text
            results = reply.json().get("results", [reply.json()])
            seen[client] += [(each["model"], each["answers"]["intent"]["x_fit_id"]) for each in results]

    def wait_until(client, *expected):
        """Waits until the client's latest answers, which include a whole batch, come from just these fits."""
        count = len(seen[client])

        def is_so():
            for each in running:
                assert not each.done(), each.result()
            return len(seen[client]) > count + 20 and set(seen[client][-20:]) == set(expected)

        eventually(is_so)

    old, new = ("current", OLD_FIT.id), ("next", NEW_FIT.id)
    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(keep_asking, client) for client in ("old", "by name")]
        try:
            server.route(split={"current": 100, "next": 0})
            eventually(lambda: '"split"' in server.get("/v1/models?model=live").text)
            server.serve("next", NEW_FIT, OLD_FIT)
            # This client starts as soon as one replica lists the new wording.
            eventually(lambda: NEW_FIT.id in server.get("/v1/questions?model=next").text)
            running.append(pool.submit(keep_asking, "new"))
            wait_until("new", new)
            server.route(split={"current": 50, "next": 50})
            wait_until("by name", old, new)
            server.route(model="next", shadow="current")
            wait_until("by name", new)
            server.route(split={"current": 100, "next": 0})
            wait_until("by name", old)
            wait_until("new", new)
            server.serve("current", NEW_FIT, OLD_FIT)
            wait_until("by name", ("current", NEW_FIT.id))
        finally:
            stop.set()
        for each in running:
            each.result()
    assert [{fit for _, fit in seen[client]} for client in ("old", "new")] == [{OLD_FIT.id}, {NEW_FIT.id}]
