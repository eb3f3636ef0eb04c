"""Jobs against a real catalog whose models and fits change under them."""

import asyncio
import csv
import json
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import uvicorn

from sayso.errors import DataError, UnavailableError
from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.runtime.calibration.file import Threshold
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from sayso.server.app import create_app
from sayso.server.backend import Served
from sayso.server.catalog.catalog import Catalog
from tests.fitting.parts import file_for, fit_for
from tests.server.conftest import Local
from tests.tickets import ROWS, TEAM, invoke, lines

ROUTES = {"half": {"split": {"small": 1, "large": 1}}, "steps": {"cascade": ["small", "large"]}}


class Watched(Local):
    """`changes` maps a count of the rows that it has been asked to the fits that it serves from then on."""

    def __init__(self, replica):
        super().__init__(replica)
        self.states, self.changes, self.describes = [], {}, lambda: True

    async def decide(self, requests, seconds):
        outcomes = []
        for request in requests:
            if fits := self.changes.pop(len(self.states), None):
                Path("fits.json").write_text(fits)
                await self.replica.reloader.start(Path("fits.json"), strict=True)
            if "ticket" in request.state:
                self.states.append(request.state)
            outcomes += await self.replica.decide([request], seconds)
        return outcomes

    async def provenance(self):
        if not self.describes():
            raise UnavailableError("No replica is ready.")
        return self.replica.provenance


@contextmanager
def serving(settings, port=0):
    """Yields the URL, and each model's backend."""
    settings = Settings.parse({"engine": "transformers", **settings})
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()

    async def start():
        models = settings.catalog if settings.models else {settings.name: settings}
        backends = {name: Watched(await Replica.load(own, Limits())) for name, own in models.items()}
        catalog = Catalog({n: Served(b, metrics.discard) for n, b in backends.items()}, settings, metrics.discard)
        for backend in backends.values():
            backend.catalog, backend.loop = catalog, loop
        if settings.models:
            Path("routes.yaml").write_text(json.dumps(ROUTES))
            await catalog.reloader.start(Path("routes.yaml"), strict=True)
        server = uvicorn.Server(uvicorn.Config(create_app(catalog, settings), port=port, log_config=None))
        task = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        return server, task, catalog, backends

    async def stop():
        server.should_exit = True
        await task
        catalog.close()
        for backend in backends.values():
            backend.replica.close()

    try:
        server, task, catalog, backends = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}", backends
        finally:
            asyncio.run_coroutine_threadsafe(stop(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def fits(llama, open_checkpoint):
    def text(temperature, top=0.0):
        threshold = Threshold(top=top, max_error=0.1, risk=0.1)
        return file_for(open_checkpoint(llama), fit_for("team", TEAM, temperature=temperature, threshold=threshold))

    return text


@pytest.fixture
def catalog(folder, llama, jade_llama, fits):
    """Yields a function that runs a command for a model or a route, and the backend of the model that has a fit."""
    models = {"small": {"model": str(llama), "calibration": fits(2)}, "large": {"model": str(jade_llama)}}
    with serving({"models": models}) as (url, backends):
        yield lambda line, name: invoke(f"{line} --url {url} --url-model {name} --concurrency 1"), backends["small"]


BATCH = "batch rows.csv --question team.json -o"


def table(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(("name", "changes_back"), [("half", False), ("steps", False), ("small", True)])
def test_a_batch_stops_at_the_first_answer_from_another_fit_and_keeps_its_rows(catalog, fits, name, changes_back):
    run, small = catalog
    run(f"{BATCH} whole.csv", name)
    small.states, small.changes = [], {10: fits(3)} | ({12: fits(2)} if changes_back else {})
    with pytest.raises(DataError, match="model changed"):
        run(f"{BATCH} out.csv", name)
    whole, kept = table("whole.csv"), table("out.csv.partial")
    assert kept == whole[: [text for text, _ in ROWS].index(small.states[10])] and not Path("out.csv").exists()

    answered, small.states, small.changes = small.states[1:10], [], {0: fits(2)}
    run(f"{BATCH} out.csv", name)
    assert table("out.csv") == whole and not set(answered) & set(small.states)


def test_a_fit_that_changes_between_attempts_is_never_mixed_with_the_kept_rows(catalog, fits):
    run, small = catalog
    for name in ("half", "small"):
        small.states, small.changes = [], {10: fits(3 if name == "half" else 4)}
        with pytest.raises(DataError, match="model changed"):
            run(f"{BATCH} {name}.csv", name)
    kept = table("half.csv.partial")
    with pytest.raises(DataError, match="start anew with another output"):
        run(f"{BATCH} half.csv", "half")
    assert table("half.csv.partial") == kept != []
    run(f"{BATCH} small.csv", "small")
    run(f"{BATCH} fresh.csv", "small")
    assert table("small.csv") == table("fresh.csv")


def test_a_run_behind_a_split_stops_when_a_fit_changes_and_reuses_no_stale_row(catalog, suite, fits):
    run, small = catalog
    small.changes = {10: fits(3)}
    with pytest.raises(DataError, match="model changed"):
        run("eval suite", "half")
    small.states, small.changes = [], {0: fits(2)}
    run("eval suite", "half")
    before, small.states, small.changes = lines(Path("run/rows.jsonl")), [], {0: fits(3)}
    run("eval suite", "half")
    assert lines(Path("run/rows.jsonl")) != before


def test_a_route_that_is_edited_during_a_job_stops_it_and_leaves_nothing_to_reuse(catalog):
    run, small = catalog
    run(f"{BATCH} whole.csv", "half")
    decide = small.decide

    async def edit_the_route(*args):
        if len(small.states) == 10:
            Path("edited.yaml").write_text(json.dumps({"half": {"split": {"small": 0, "large": 1}}}))
            await small.catalog.reloader.start(Path("edited.yaml"), strict=True)
        return await decide(*args)

    small.states, small.decide = [], edit_the_route
    with pytest.raises(DataError, match="route was changed"):
        run(f"{BATCH} out.csv", "half")
    assert not Path("out.csv").exists()
    small.decide = decide
    asyncio.run_coroutine_threadsafe(
        small.catalog.reloader.start(Path("routes.yaml"), strict=True), small.loop
    ).result()
    run(f"{BATCH} out.csv", "half")
    assert table("out.csv") == table("whole.csv")


def test_a_list_of_models_that_fails_at_the_end_drops_no_row(folder, llama):
    with serving({"model": str(llama)}) as (url, backends):
        [backend] = backends.values()
        backend.describes = lambda: not backend.states
        assert "60 rows, of which 0 failed" in invoke(f"{BATCH} out.csv --url {url}")


@pytest.mark.parametrize(("name", "models"), [("half", {"small", "large"}), ("steps", {"small"})])
def test_behind_a_route_each_row_says_whether_to_act_and_what_answered(catalog, name, models):
    run, small = catalog
    run(f"{BATCH} out.csv", name)
    run(f"{BATCH} out.jsonl", name)
    flat, nested, served = table("out.csv"), lines(Path("out.jsonl")), small.replica.provenance
    assert [row["team.act"] for row in flat] == ["true" if text in small.states else "false" for text, _ in ROWS]
    assert [row["team.model"] for row in flat] == [row["answers"]["team"]["x_model"] for row in nested]
    assert {row["team.model"] for row in flat} == models
    for row, line in zip(flat, nested, strict=True):
        if row["team.model"] == "small":
            assert row["x_origin"] == f"small {served.model_sha256[:16]} {served.calibration_sha256[:16]}"
            assert served.calibration_sha256 in json.dumps(line["x_origin"])


def test_features_from_a_server_are_read_again_in_another_dtype(suite, llama, monkeypatch):
    monkeypatch.setenv("TYPESAFE_API_KEY", "secret")
    Path("keys").write_text("secret\n")
    port, asked = 0, []
    for dtype in ("float32", "bfloat16", "float32"):
        settings = {"model": str(llama), "dtype": dtype, "features_route": True, "api_keys_file": "keys"}
        with serving(settings, port) as (url, backends):
            Path("calibration.json").unlink(missing_ok=True)
            invoke(f"learn suite --url {url} --sample 0")
            port = int(url.rpartition(":")[2])
            asked += [len(backend.states) for backend in backends.values()]
    assert asked == [60, 60, 0]
