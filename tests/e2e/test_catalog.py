"""Two models and a broken one behind one URL, while a fit and a canary change under load."""

import dataclasses
import json
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from tests import catalogs, makers, releases
from tests.commands import alive, assert_fails_in_one_line, free_port, sayso, serving
from tests.helm.chart import eventually


@pytest.mark.parametrize(
    ("mode", "chat_name", "nli_name"),
    [
        ("--cluster", "llama", "nli-bert"),
        pytest.param("--cluster", "smol", "nli", marks=pytest.mark.long),
        pytest.param("--no-cluster", "smol", "nli", marks=pytest.mark.long),
    ],
)
def test_each_model_agrees_with_its_oracle_while_its_fit_and_its_share_change(
    request, mode, chat_name, nli_name, release_of, oracle_for, open_checkpoint, tmp_path
):
    def write(name, text):
        (tmp_path / name).write_text(text)

    chat, nli = request.getfixturevalue(chat_name), release_of(nli_name)
    checkpoint, classifier = open_checkpoint(chat), makers.ZeroShot(nli)
    following = SimpleNamespace(probabilities=lambda state, question: classifier.answers(state, {"q": question})[0])
    models = {
        "current": {"model": str(chat), "calibration": "fits.json"},
        "next": {"model": str(nli)},
        "broken": {"model": "./nowhere"},
    }
    write("sayso.yaml", json.dumps({"models": models, "engine": "transformers", "routes_file": "routes.yaml"}))
    write("fits.json", catalogs.fits_text(checkpoint, 2))
    write("routes.yaml", json.dumps(catalogs.routes(0)))
    write("keys", "any\nremoved\n")

    with serving("--config", "sayso.yaml", "--api-keys-file", "keys", mode, cwd=tmp_path) as server:
        other = dataclasses.replace(server, key="removed")
        assert other.get("/v1/models").status_code == 200
        write("keys", "any\n")
        eventually(lambda: other.get("/v1/models").status_code == 401, seconds=10)
        assert "The model broken did not load" in server.log.read_text()
        assert "serving current, next at" in server.log.read_text()
        assert server.ask("A box.", catalogs.QUESTIONS, model="broken").status_code == 503
        assert server.get("/health").json()["status"] == "ok"
        cards = {card["name"]: card.get("x_status") for card in server.get("/v1/models").json()["models"]}
        assert cards == {"current": "ok", "next": "ok", "broken": "unavailable", "live": None, "trial": None}
        processes = server.named("ServeReplica:")
        with catalogs.asking(server.post, oracle_for(chat), following) as seen:
            eventually(lambda: seen[-1:] == [("current", 2)])
            write("fits.json", catalogs.fits_text(checkpoint, 3))
            eventually(lambda: seen[-1] == ("current", 3))
            write("routes.yaml", json.dumps(catalogs.routes(50)))
            eventually(lambda: ("next", 1) in seen)
            write("routes.yaml", json.dumps(catalogs.routes(100)))
            eventually(lambda: seen[-12:] == [("next", 1)] * 12)
        # A gateway warns of the routes, and a replica of the fits.
        write("routes.yaml", "{")
        write("fits.json", "{")
        for warning in (b"The new routes are refused", b"The new fits are refused"):
            eventually(lambda warning=warning: any(warning in path.read_bytes() for path in server.logs()), seconds=30)
        assert len(alive(processes)) == (3 if mode == "--cluster" else 0)


@pytest.mark.long
def test_a_replica_and_a_gateway_that_start_on_broken_files_use_the_last_good_ones(llama, open_checkpoint, tmp_path):
    fits, routes, checkpoint = tmp_path / "fits.json", tmp_path / "routes.yaml", open_checkpoint(llama)
    fits.write_text(catalogs.fits_text(checkpoint, 2))
    routes.write_text("first: small")
    models = json.dumps({"small": {"model": str(llama), "calibration": str(fits)}})
    with serving("--models", models, "--routes-file", routes, "--engine", "transformers") as server:

        def answers(route):
            with suppress(httpx.TransportError):
                reply = server.ask("A box.", catalogs.QUESTIONS, model=route)
                return reply.status_code == 200 and reply.json()["answers"]

        first = answers("first")
        fits.write_text(catalogs.fits_text(checkpoint, 3))
        routes.write_text("later: small")
        later = eventually(lambda: (found := answers("later")) != first and found)
        for file in (fits, routes):
            file.write_text("{")
        for process in server.named("ServeReplica:"):
            process.kill()
        assert eventually(lambda: answers("small")) == later == answers("later")


@pytest.mark.long
def test_a_model_whose_replica_fails_leaves_the_other_serving(llama, copy_of, tmp_path):
    # The files pass every check that needs no weights.
    releases.edit_json((damaged := copy_of(llama)) / "config.json", num_hidden_layers=3)
    models = json.dumps({"good": {"model": str(llama)}, "bad": {"model": str(damaged)}})
    with serving("--models", models, "--engine", "transformers") as server:
        assert "The model bad did not load" in server.log.read_text()
        assert [server.ask("A.", catalogs.QUESTIONS, model=name).status_code for name in ("good", "bad")] == [200, 503]


def test_a_catalog_of_which_nothing_loads_stops_with_every_cause():
    done = sayso(
        "serve", "--models", json.dumps({name: {"model": f"./{name}"} for name in "ab"}), "--port", free_port()
    )
    assert_fails_in_one_line(done, "No model loaded. a: ", " b: ")
