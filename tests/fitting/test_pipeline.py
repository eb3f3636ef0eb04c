"""Evaluating, calibrating and learning from Python."""

import asyncio
import copy
import json
import pickle
from pathlib import Path

import pandas
import pytest

import sayso
from sayso.errors import DataError
from sayso.fitting.from_suite import Learnable
from tests import samples
from tests.tickets import ROWS, TEAM, invoke

MARKUP = "</td><img src=x onerror=top.document.title=1>\x1b"
FRAME = pandas.DataFrame(ROWS, columns=["text", "label"])


@pytest.fixture(scope="module")
def decider(llama):
    with sayso.Decider(llama, engine="transformers") as decider:
        yield decider


def test_the_tools_run_in_a_notebooks_loop_and_neither_print_nor_write(decider, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    suite, steps = sayso.build_suite(FRAME, questions={"team": TEAM}), {}

    async def cell():
        learned = sayso.learn(suite, decider, sample=5, progress=lambda step, *counts: steps.update({step: counts}))
        return learned, sayso.calibrate(sayso.evaluate(suite, decider), per="question")

    learned, calibrated = asyncio.run(cell())
    assert [each.fitted[0].fit.name for each in (learned, calibrated)] == ["learned:team", "question:team"]
    assert list(steps.values()) == [(63, 63), (5, 5), (1, 1)]
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_a_report_and_its_folder_give_the_commands_file(decider, folder):
    report = sayso.evaluate(sayso.build_suite(FRAME, questions={"team": TEAM}), decider, folder="run")
    invoke("calibrate run --per question")
    for name, given in (("a.json", report), ("b.json", ["run"])):
        assert sayso.calibrate(given, per="question").save(name) == []
        assert Path(name).read_bytes() == Path("calibration.json").read_bytes()
    scored = json.loads(Path("run/scores.json").read_text())["parts"]["test"]
    assert scored["accuracy"] == report.summary.parts["test"].accuracy and not {"coverage", "threshold"} & set(scored)


def test_a_types_fit_scores_questions_of_several_widths_as_the_report_does(decider):
    frame = FRAME.assign(pair=[f"{at % 2}" for at in range(60)])
    questions = {"label": TEAM, "pair": samples.choice(2) | {"criteria": {"0": None, "1": None}}}
    report = sayso.evaluate(sayso.build_suite(frame, questions=questions), decider)
    [fitted], expected = sayso.calibrate(report).fitted, report.summary.parts["test"]
    for measure in ("rows", "accuracy", "log_loss", "brier_score", "calibration_error"):
        assert getattr(fitted.sample_before, measure) == pytest.approx(getattr(expected, measure))


def test_mistaken_arguments_are_named():
    with pytest.raises(DataError, match="at least one run"):
        sayso.calibrate([])
    with pytest.raises(sayso.SettingsError, match="should be 'type' or 'question'"):
        sayso.calibrate([], per="option")
    with pytest.raises(sayso.SettingsError, match="`risk` needs `max_error`"):
        sayso.calibrate([], risk=0.1)


def test_a_notebook_shows_markup_as_text_and_keeps_its_own_styles(decider, request):
    report = sayso.evaluate(sayso.build_suite(FRAME, questions={MARKUP: TEAM}), decider)
    fits = sayso.calibrate(report, per="question")
    assert "\x1b" not in f"{report}{fits}" and "log loss" in f"{report}"
    page = request.getfixturevalue("browser").new_page()
    styles = "[...document.querySelectorAll('body, .own')].map(each => getComputedStyle(each).font)"
    page.set_content(own := "<title>Notebook</title><h1 class=own>A</h1><p class=own>B</p>")
    before = page.evaluate(styles)
    page.set_content(own + report._repr_html_() + fits._repr_html_())
    assert (page.evaluate(styles), page.title(), page.locator("img").count()) == (before, "Notebook", 0)
    inside = page.frame_locator("iframe")
    assert MARKUP[:-1] in page.inner_text("body") and MARKUP[:-1] in inside.locator("body").inner_text()
    assert inside.locator("img").count() == 2


def requests_file(path, question, rows):
    lines = ({"state": text, "questions": {"team": question | {"label": label}}} for text, label in rows)
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_options_in_another_order_are_learned_as_one_question_and_other_wordings_are_named(decider, tmp_path):
    reordered = TEAM | {"criteria": dict(reversed(TEAM["criteria"].items()))}
    files = [
        requests_file(tmp_path / "a.jsonl", TEAM, ROWS[:30]),
        requests_file(tmp_path / "b.jsonl", reordered, ROWS[30:]),
    ]
    fits = sayso.learn(sayso.build_suite(files), decider)
    assert [(each.fit.rows, each.sample.rows) for each in fits.fitted] == [(48, 12)]
    files.append(requests_file(tmp_path / "c.jsonl", TEAM | {"instructions": "Whose is it?"}, ROWS))
    fits = sayso.learn(sayso.build_suite(files, fit_share=1), decider, sample=0)
    assert len(fits.fitted) == 2 and any("have several: 'team'" in warning for warning in fits.warnings)


def test_a_later_source_corrects_a_states_label():
    labels = list(FRAME["label"])
    corrected = FRAME.assign(label=labels[1:] + labels[:1])
    suite = sayso.build_suite([FRAME, corrected], questions={"team": TEAM})
    [learnable], states = Learnable.of(suite).sets, [case.request["state"] for case in suite.cases()]
    rows = learnable.fit + learnable.test
    found = {states[row]: learnable.options[label] for row, label in zip(rows.positions, rows.labels, strict=True)}
    assert found == dict(zip(corrected["text"], corrected["label"], strict=True))


@pytest.mark.parametrize("tool", [sayso.learn, sayso.evaluate])
def test_a_tool_takes_a_suites_folder_and_names_an_argument_of_another_kind(tool, decider, suite):
    assert str(tool(str(suite), decider)) == str(tool(sayso.Suite.open(suite), decider))
    with pytest.raises(sayso.SaysoError, match=r"is a DataFrame\. Make one with build_suite"):
        tool(FRAME, decider)
    with pytest.raises(sayso.SaysoError, match="a Decider or a Client, and is a dict"):
        tool(suite, {"model": "a/model"})


def test_a_built_suite_survives_a_copy_and_only_a_saved_one_is_pickled(tmp_path):
    suite = copy.deepcopy(sayso.build_suite(FRAME, questions={"team": TEAM}))
    suite.save(tmp_path)
    assert list(pickle.loads(pickle.dumps(sayso.Suite.open(tmp_path))).cases()) == list(suite.cases())
    with pytest.raises(DataError, match="Save it"):
        pickle.dumps(suite)
