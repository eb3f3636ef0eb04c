"""A small model learns a teacher's answers. The teacher is a System One server that chooses what a state names."""

from dataclasses import replace
from pathlib import Path

import numpy
import pandas
import pytest

import sayso
from sayso.core import documents
from sayso.core.questions import parse_questions
from sayso.data.jobs import PinnedDecider
from sayso.errors import DataError, SettingsError
from sayso.fitting import method, teaching
from sayso.runtime.calibration.file import Calibration
from sayso.server.decision_log import lines
from tests.tickets import TEAM, TEAMS, answering, invoke

QUESTIONS = {"team": TEAM}
STATES = [f"ticket {at} for {TEAMS[at % 3]}" for at in range(150)]
FRAME = pandas.DataFrame({"text": STATES})


def naming(state, options):
    return [0.8 if option in state else 0.1 for option in options]


@pytest.fixture
def teacher():
    with answering() as server:
        server.probabilities = naming
        yield server


@pytest.fixture(scope="module")
def small(minilm):
    with sayso.Decider(minilm) as decider:
        yield decider


def asked(teacher, rows, **reading):
    with sayso.Client(teacher.url) as client:
        return teaching.ask(teaching.Unlabelled.of(rows, QUESTIONS, **reading), PinnedDecider.of(client), None)


def test_the_promise_is_agreement_the_answers_are_kept_and_another_kind_of_fit_is_not_replaced(folder, teacher, small):
    teacher.fault = lambda state: 400 if state == STATES[0] else None
    with sayso.Client(teacher.url) as client:
        given = {"teacher": client, "questions": QUESTIONS, "max_error": 0.1, "store": "fits.features"}
        fits = sayso.learn(FRAME, small, **given)
        teacher.states.clear()
        again = sayso.learn(FRAME, small, **given)
    assert teacher.states == STATES[:1] and again.fitted[0].fit.id == fits.fitted[0].fit.id
    for phrase in ("model-labelled by other", "agreement", "10% different from", "small model takes", "failed 1 rows"):
        assert phrase in str(fits)
    assert "accuracy" not in str(fits) and "No catalog can hold this teacher" in fits.save("fits.json")[-1]
    assert Calibration.read(Path("fits.json")).fits[0].teacher == "other"
    assert "agreement with the teacher other" in invoke("fits fits.json")
    suite = sayso.build_suite(FRAME.assign(label=TEAMS * 50), questions=QUESTIONS)
    with sayso.Decider(small.settings.model, calibration="fits.json") as served:
        assert "different from those of the teacher other" in str(sayso.evaluate(suite, served))
    sayso.learn(suite, small, store="fits.features").save("true.json")
    with pytest.raises(DataError, match=r"model-labelled by other\. The old one's are not"):
        fits.save("true.json")


def test_the_small_model_learns_the_probabilities_and_not_only_the_likeliest_option(teacher):
    teacher.probabilities = lambda state, _: [0.7, 0.27, 0.03] if "billing" in state else [0.03, 0.27, 0.7]
    found = asked(teacher, FRAME)
    features = numpy.float32([["billing" in each["state"], 1] for each in found.states()])
    names = range(len(STATES), len(features))
    rows = found.sets[0].reading(features, names)

    def ranking(rows):
        head = method.fit(rows, None).fit.head
        return list(numpy.argsort(head.matrix() @ [1, 1] + head.intercepts))

    # The second option is no row's label.
    assert ranking(rows) == [2, 1, 0] != ranking(replace(rows, fit=replace(rows.fit, taught=None)))


def write_log(folder, *, with_states, tenants=(None,)):
    """The teacher answered the first 100 states, another model the next 25, and the teacher with fits the rest."""
    key, [question], written = lines.make_key(folder), parse_questions(QUESTIONS), []
    for at, state in enumerate(STATES):
        answer = {"type": "choice", "question_sha256": question.sha256, "fit": None, "act": None}
        answer["probabilities"] = dict(zip(TEAMS, naming(state, TEAMS), strict=True))
        line = {"time": "", "request_id": f"{at}", "index": 0, "tenant": tenants[at % len(tenants)], "images": 0}
        line |= {"model": "third" if 100 <= at < 125 else "other", "state_hash": lines.state_hash(key, state)}
        line |= {"calibration_file_sha256": "f"} if at >= 125 else {}
        written.append(line | {"answers": {"any name": answer}} | ({"state": state} if with_states else {}))
    documents.write(folder / "decisions-1.jsonl", map(documents.line, written))
    return folder


@pytest.mark.parametrize("with_states", [True, False])
def test_a_logs_answers_are_not_asked_again_unless_another_model_gave_them(tmp_path, teacher, with_states):
    log = write_log(tmp_path, with_states=with_states)
    if not with_states:
        with pytest.raises(DataError, match=r"holds no state.* `states`"):
            asked(teacher, log)
    found = asked(teacher, log, states=None if with_states else FRAME)
    assert sorted(teacher.states) == sorted(STATES[100:]) and "50 of 150 rows were asked" in found.warnings[0]
    rows, states = found.sets[0].fit + found.sets[0].test, list(found.states())
    assert len(rows) == 150
    assert all(TEAMS[label] in states[at]["state"] for at, label in zip(rows.positions, rows.labels, strict=True))


def test_a_log_gives_the_states_that_the_question_was_asked_about_unless_it_is_new(tmp_path, teacher):
    written = [each.model_dump() for each in lines.read(write_log(tmp_path, with_states=True), lines.DecisionLine)]
    # The first 40 have the question's wording, the next 10 its name, and the rest are another client's.
    for at, line in enumerate(written[40:], 40):
        line["answers"] = {"team" if at < 50 else "spam": line["answers"]["any name"] | {"question_sha256": "0"}}
    documents.write(tmp_path / "decisions-1.jsonl", map(documents.line, written))
    found = asked(teacher, tmp_path)
    assert {each["state"] for each in found.suite.states()} == set(STATES[:50])
    assert "Rows left out because only other questions were asked about them: 100." in found.warnings
    assert teaching.Unlabelled.of(tmp_path, {"new": TEAM | {"instructions": "Whose?"}}).suite.size == 150


def test_a_log_gives_only_one_tenants_states(tmp_path, teacher):
    log = write_log(tmp_path, with_states=True, tenants=("a", "b"))
    with pytest.raises(DataError, match="Name one of the log's tenants with `tenant`: 'a', 'b'"):
        asked(teacher, log)
    assert {each["state"] for each in asked(teacher, log, tenant="b").suite.states()} == set(STATES[1::2])


def test_a_teacher_that_fails_every_row_says_why(teacher):
    teacher.fault = lambda state: 400
    with pytest.raises(DataError, match=r"The teacher failed every row.*Not this one"):
        asked(teacher, FRAME[:30])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tickets.csv --teacher no/such --model no/such", "--teacher needs --question"),
        ("tickets.csv --teacher no/such --question questions.json", "--teacher needs --model"),
        ("suite --model no/such --question questions.json", "--question has no effect, because there is no --teacher"),
        ("suite --model no/such --teacher no/such --text a", "--text has no effect, because a suite has its own"),
        ("suite --model no/such --teacher no/such --teacher-url-model a", "needs a URL"),
    ],
)
def test_mistaken_flags_are_refused_before_a_model_loads(folder, flags, message):
    with pytest.raises(SettingsError, match=message):
        invoke(f"learn {flags}")
