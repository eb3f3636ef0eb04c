"""The report's page, for answers that the test chooses."""

import json
import pickle
import re
from pathlib import Path

import pandas
import pytest

import sayso
from sayso.data.run import open_run
from sayso.fitting.report import MOST_CHARACTERS
from sayso.fitting.summary import MOST_WRONG_ROWS, Summary
from sayso.fitting.thresholds import Promise

MARKUP = "</td><script>document.title='run'</script> {{ 7 * 7 }} &amp;"
LEVELS = ["calm", "<b>cross</b>", "furious"]
QUESTIONS = {
    "mood": {"type": "score", "instructions": "How does it read?", "criteria": LEVELS},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "middling", "high"]},
}
STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture
def evaluate(server):
    """Each state starts with its number. The last level is always the answer, and a higher number is surer."""

    def answer(state, question):
        if question["type"] == "noul":
            return {"type": "noul", "noul": 1}
        top = 0.5 + int(state.split()[0]) / 500
        found = {"type": "choice", "probabilities": {"0": 0.9 - top, "1": 0.1, "2": top}}
        verdict = {"x_act": True} if top > 0.505 else {"x_act": False, "x_refer": "unsure"}
        return found | ({"x_fit": "learned:mood", **verdict} if server.has_fit else {})

    def evaluate(states, labels, parts="test", *, has_fit=False, **options):
        server.answer, server.has_fit = answer, has_fit
        frame = pandas.DataFrame({"text": states, **labels, "part": parts})
        questions = {name: QUESTIONS[name] for name in labels}
        suite = sayso.build_suite(frame, label={name: name for name in labels}, questions=questions, split="part")
        with sayso.Client(server.url) as client:
            return sayso.evaluate(suite, client, **options)

    return evaluate


@pytest.fixture
def show(browser, tmp_path):
    page = browser.new_page()

    def show(report, **options):
        report.save(tmp_path / "report.html", **options)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()


def cells(page, table):
    rows = page.locator(f"{table} tr:has(td)").all()
    return [row.locator("td").all_text_contents() for row in rows]


def test_the_wrong_rows_come_surest_first_with_their_text_and_their_levels_names(evaluate, show):
    texts, labels = [f"1 {MARKUP}", "9 right", "7 surest", "5 trained on"], [0, 2, 1, 0]
    report = evaluate(texts, {"mood": labels}, ["test", "test", "test", "train"], has_fit=True)
    page = show(pickle.loads(pickle.dumps(report)))
    assert cells(page, "#wrong") == [
        [texts[2], LEVELS[1], "furious", "51.4%", "yes", "test", "2"],
        [texts[3], "calm", "furious", "51.0%", "yes", "fit", "3"],
        [texts[0], "calm", "furious", "50.2%", "no, unsure", "test", "0"],
    ]
    assert [row[0] for row in cells(page, ".options")] == LEVELS
    assert page.locator("script, b").count() == 0


def test_the_wrong_rows_are_bounded_in_number_and_length_and_the_page_says_so(evaluate, show):
    count = MOST_WRONG_ROWS + 5
    page = show(evaluate([f"{at} " + "w" * 2 * MOST_CHARACTERS for at in range(count)], {"mood": 0}))
    texts = page.locator("#wrong .text").all_text_contents()
    assert [int(text.split()[0]) for text in texts] == list(range(count - 1, 4, -1))
    assert {len(text) for text in texts} == {MOST_CHARACTERS + 1}
    said = page.inner_text("body")
    assert f"{MOST_WRONG_ROWS} surest of the {count} wrong" in said and f"after {MOST_CHARACTERS} characters" in said


def test_the_texts_can_be_left_out_when_evaluating_and_when_saving(evaluate, show, tmp_path):
    texts, labels = ["1 a secret", "2 a secret"], {"mood": [0, 1]}
    without = evaluate(texts, labels, folder=tmp_path / "run", texts=False)
    assert "secret" not in without._repr_html_()
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "run").iterdir())
    page = show(evaluate(texts, labels), texts=False)
    assert "secret" not in page.content() and "The texts are left out." in page.inner_text("body")
    assert cells(page, "#wrong")[1] == ["calm", "furious", "50.2%", "-", "test", "0"]


def test_each_question_has_its_own_confusions(evaluate, show):
    page = show(evaluate(["1", "2", "3"], {"mood": [0, 0, 0], "urgency": [0, 0, 2]}))
    assert cells(page, "#confusions") == [["mood", "calm", "furious", "3"], ["urgency", "low", "high", "2"]]


def test_rows_that_a_fit_may_have_learned_from_change_no_plot_and_no_confusion(evaluate):
    def drawn(fit_labels, has_fit):
        labels, parts = {"mood": [0, 2, 2, *fit_labels]}, ["test"] * 3 + ["train"] * len(fit_labels)
        report = evaluate(list(map(str, range(len(parts)))), labels, parts, has_fit=has_fit)
        return *re.findall("base64,([^&]+)", report._repr_html_()), report.summary.confusions

    assert drawn([2], has_fit=True) == drawn([0, 1], has_fit=True)
    pairs = zip(drawn([2], has_fit=False), drawn([0, 1], has_fit=False), strict=True)
    assert [a != b for a, b in pairs] == [True] * 3


def test_nothing_scrolls_sideways(evaluate, show, server):
    server.model, server.fault = "m" * 200, lambda state: 400 * state.startswith("0")
    texts = [f"{at} {'w' * 200}" for at in range(12)]
    page = show(evaluate(texts, {"mood": [0, 2] * 6, "urgency": 1}, ["train"] * 4 + ["test"] * 8, has_fit=True))
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width in (320, 420, 600, 840, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_run_gives_a_report_without_its_suite(show, version):
    run = open_run(STORED / version / "run")
    summary = Summary.of(run, 0.9, Promise(0.1, 0.1))
    every = json.loads((STORED / version / "run/scores.json").read_text())["parts"]["all"]
    page = show(sayso.Report(run, summary, []))
    assert page.locator("#wrong tbody tr").count() == round(every["rows"] * (1 - every["accuracy"]))
    assert "The texts are left out." in page.inner_text("body")
