"""`sayso eval` against a server that is not Sayso."""

import json
import shutil
from pathlib import Path

import pytest

from sayso import Client, SaysoError
from sayso.client import retries
from sayso.data.jobs import PinnedDecider
from sayso.data.run import open_run, run_suite
from sayso.data.suites.suite import open_suite
from sayso.errors import DataError
from tests import releases, samples
from tests.tickets import ROWS, TEAMS, invoke, kill_midway, leaning, lines, saved_rows


@pytest.fixture
def evaluate(suite, server):
    return lambda more="": json.loads(invoke(f"eval suite --url {server.url} --json {more}"))


def test_a_server_that_is_still_waking_has_its_provenance_recorded(suite, server, monkeypatch):
    def describe(handler):
        card = {"name": "other", "x_provenance": {"model_id": "woken"}}
        handler.reply(*((503, {}) if server.outage else (200, {"models": [card]})))

    monkeypatch.setattr(server.RequestHandlerClass, "do_GET", describe, raising=False)
    server.outage = 1
    invoke(f"eval suite --url {server.url}")
    assert json.loads((suite.parent / "run/run.json").read_text())["target"]["provenance"] == {"model_id": "woken"}


def test_a_run_has_every_rows_probabilities_its_suites_hash_and_no_state(folder, evaluate):
    accuracy = evaluate()["parts"]["all"]["accuracy"]
    expected = [dict(zip(TEAMS, leaning(text, TEAMS), strict=True)) for text, _ in ROWS]
    rows = lines(folder / "run/rows.jsonl")
    assert {row["index"]: row["answers"][0]["probabilities"] for row in rows} == dict(enumerate(expected))
    assert accuracy == sum(max(p, key=p.get) == label for p, (_, label) in zip(expected, ROWS, strict=True)) / 60
    header, manifest = (json.loads((folder / name).read_text()) for name in ("run/run.json", "suite/manifest.json"))
    assert header["suite_sha256"] == manifest["suite_sha256"]
    for flag, quoting in (("", ["report.html"]), ("--no-texts", [])):
        evaluate(flag)
        assert [path.name for path in (folder / "run").iterdir() if b"ticket" in path.read_bytes()] == quoting


def test_a_run_that_is_killed_and_resumed_is_the_same_as_an_unbroken_one(folder, server, evaluate):
    evaluate("-o whole")
    order = [row["index"] for row in lines(folder / "whole/rows.jsonl")]
    late, store = set(order[25:]), folder / "run/unfinished.answers"
    kill_midway(
        f"eval suite --url {server.url} --concurrency 1",
        server,
        late.__contains__,
        lambda: saved_rows(store) == 25,
        slow=order[24],
    )
    with pytest.raises(DataError, match="run is not finished"):
        invoke("eval compare whole run")
    server.states.clear()
    assert "Keeping 25 rows" in invoke(f"eval suite --url {server.url}", "stderr")
    assert {int(state.split()[1]) for state in server.states} == late
    assert not store.exists()
    for path in (folder / "whole").iterdir():
        assert (folder / "run" / path.name).read_bytes() == path.read_bytes()


def test_a_run_that_an_earlier_release_left_unfinished_is_resumed(tmp_path, monkeypatch, smol):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/v2", tmp_path / "stored"))
    header, rows = Path("run/run.json"), Path("run/rows.jsonl")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"finished": False}))
    kept = [row["answers"] for row in lines(rows)[:47]]
    rows.write_bytes(b"".join(rows.read_bytes().splitlines(keepends=True)[:47]) + b'{"index": 4, "par')
    line = f"eval suite --model {releases.SMOL} --revision {smol.name} --calibration calibration.json"
    assert "Keeping 47 rows" in invoke(line, "stderr")
    assert [row["answers"] for row in lines(rows)[:47]] == kept
    states = [outcome.state_sha256 for outcome in open_run(Path("run")).outcomes]
    assert states == [case.state_sha256 for case in open_suite(Path("suite")).cases()]


def test_a_run_without_a_folder_has_the_same_rows_and_writes_nothing(folder, suite, server, evaluate):
    before = set(folder.rglob("*"))
    with Client(server.url) as client:
        run = run_suite(PinnedDecider.of(client), open_suite(suite))
    assert set(folder.rglob("*")) == before
    evaluate()
    assert (run.header, run.outcomes) == ((saved := open_run(Path("run"))).header, saved.outcomes)


def test_rows_that_fail_are_counted_and_asked_again_next_time(server, evaluate):
    busy = iter([529])
    faults = {ROWS[1][0]: 400, ROWS[2][0]: 500}
    server.fault = lambda state: next(busy, None) if state == ROWS[3][0] else faults.get(state)
    server.probabilities = lambda state, options: leaning(state, options)[: 2 if state == ROWS[4][0] else None]
    scored = evaluate()
    assert (scored["parts"]["all"]["rows"], scored["parts"]["all"]["failed"]) == (60, 3)
    assert len(scored["failures"]) == 3 and "Not this one" in str(scored["failures"])
    server.fault, server.probabilities, server.states = lambda state: None, leaning, []
    assert evaluate()["parts"]["all"]["failed"] == 0
    assert sorted(server.states) == [ROWS[at][0] for at in (1, 2, 4)]


def test_a_row_that_always_misses_the_deadline_fails_alone(server, evaluate, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.1)
    server.fault = lambda state: 529 * (state == ROWS[0][0])
    assert evaluate()["parts"]["all"]["failed"] == 1


def test_a_model_that_changes_meanwhile_stops_the_run_and_the_rows_before_it_are_kept(server, evaluate):
    server.fault = lambda state: setattr(server, "model", "newer") if len(server.states) == 11 else None
    with pytest.raises(DataError, match="model changed"):
        evaluate("--concurrency 1")
    kept, server.model, server.states, server.fault = server.states[:10], "other", [], lambda state: None
    evaluate()
    assert set(server.states) == {text for text, _ in ROWS} - set(kept)


def test_an_outage_fails_no_row(server, evaluate):
    server.fault = lambda state: setattr(server, "outage", 6) if len(server.states) == 5 else None
    assert evaluate("--concurrency 1")["parts"]["all"]["failed"] == 0 == server.outage


def test_a_refused_key_stops_the_run_and_fails_no_row(folder, server, evaluate):
    server.fault = lambda state: 401
    with pytest.raises(SaysoError, match="401"):
        evaluate()
    assert lines(folder / "run/rows.jsonl") == []


def test_saved_rows_are_checked_on_reading_and_two_models_never_share_a_run(folder, server, evaluate):
    evaluate()
    server.model = "newer"
    with pytest.raises(DataError, match="holds a run of another model"):
        evaluate()
    rows = folder / "run/rows.jsonl"
    rows.write_text(rows.read_text().replace('"label": "billing"', '"label": "other"', 1))
    with pytest.raises(DataError, match=r"line \d+ has changed"):
        invoke("eval compare run run")


def test_compare_fails_a_pipeline_on_a_regression_and_not_on_a_gain(server, evaluate):
    evaluate("-o good")
    server.probabilities = lambda state, options: leaning(state[:9], options)
    evaluate("-o bad")
    assert "accuracy" in invoke("eval compare good bad")
    invoke("eval compare bad good --fail-on-regression --max-accuracy-drop 0")
    for flag, reason in (("--fail-on-regression", "accuracy went from"), ("--max-accuracy-drop 0.1", "accuracy fell")):
        with pytest.raises(SaysoError, match=reason):
            invoke(f"eval compare good bad {flag}")


def test_logged_requests_without_labels_give_agreement_and_flips(folder, server):
    yes = {"a": (0.95, 0.85), "b": (0.6, 0.4), "c": (0.1, 0.2), "d": (0.99, 0.91)}
    logged = ({"model": "jev-1", "state": state, "questions": {"q": samples.noul()}} for state in yes)
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, logged)))
    invoke("suite build log.jsonl -o logged")
    for at, name in enumerate(("old", "new")):
        server.probabilities = lambda state, _, at=at: [None, yes.get(state, (0, 0))[at]]
        invoke(f"eval logged --url {server.url} -o {name}")
    found = json.loads(invoke("eval compare old new --threshold 0.9 --json --max-flips 0.25"))
    assert (found["agreement"], found["flips"], found["measures"]) == (0.75, 1, {})
    assert found["largest_gap"] == pytest.approx(0.2)
    with pytest.raises(SaysoError, match="of the decisions flipped"):
        invoke("eval compare old new --max-flips 0.2")


def test_the_report_loads_nothing_draws_both_plots_and_shows_markup_as_text(folder, server, request):
    markup = "<img src=x onerror=document.title=1>"
    for name in ("rows.csv", "team.json"):
        (folder / name).write_text((folder / name).read_text().replace("other", markup))
    server.model, server.fault = markup, lambda state: 400 * (state == ROWS[0][0])
    invoke("suite build rows.csv --question team.json -o suite")
    invoke(f"eval suite --url {server.url}")
    # Only now, since Playwright takes this thread's event loop.
    page, urls = request.getfixturevalue("browser").new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(report := (folder / "run/report.html").as_uri())
    assert [url for url in urls if not url.startswith("data:")] == [report]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert page.inner_text("body").count(markup) >= 3 and "<b>Not this one.</b>" in page.inner_text("body")
