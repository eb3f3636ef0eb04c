"""Feedback that names an option which its question lacked."""

import json
from pathlib import Path

import pandas
import pytest

from sayso import build_suite
from sayso.core import documents
from sayso.core.questions import parse_questions
from sayso.runtime.calibration.file import Asked
from sayso.server.decision_log import lines
from tests import samples
from tests.tickets import ROWS, TEAM, TEAMS, invoke

FRAME = pandas.DataFrame(ROWS[:6], columns=["text", "label"])
WIDER = TEAM | {"criteria": dict.fromkeys([*TEAMS, "legal"])}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_log(*labelled, fit="learned:team", with_states=True, sent="team"):
    """Each of `labelled` is a question and a label. The states are "logged 0" and so on."""
    key, decisions, feedback = lines.make_key(Path("log")), [], []
    for at, (written, label) in enumerate(labelled):
        [question], state = parse_questions({"team": written}), f"logged {at}"
        common = {"time": f"{at:04}", "request_id": f"{at}", "index": 0, "tenant": None}
        answer = lines.LoggedAnswer(
            type=question.kind,
            question_sha256=question.sha256,
            probabilities=dict.fromkeys(question.options, 1 / len(question.options)),
            fit=fit,
            act=None,
            asked=Asked(instructions=question.instructions, options=question.options) if with_states else None,
        )
        fields = {"model": "m", "state_hash": lines.state_hash(key, state), "images": 0, "answers": {sent: answer}}
        decisions.append(lines.DecisionLine(**common, **fields, state=state if with_states else None))
        feedback.append(lines.FeedbackLine(**common, labels={sent: label}))
    for stem, written in (("decisions", decisions), ("feedback", feedback)):
        documents.write(Path(f"log/{stem}-0.jsonl"), (documents.line(line.model_dump()) for line in written))


def options(suite):
    return {tuple(question.options) for case in suite.cases() for question in case.questions}


@pytest.mark.parametrize("fit", ["learned:team", None])
def test_a_new_option_joins_the_question_of_every_row_in_its_commonest_spelling(fit):
    write_log((TEAM, "Legal."), (TEAM, "Billing"), (TEAM, "legal"), (TEAM, "legal"), fit=fit)
    suite = build_suite([FRAME, "log"], questions={"team": TEAM})
    assert suite.questions == {"team": WIDER} and options(suite) == {(*TEAMS, "legal")}
    assert suite.label_counts()["team"] == {"billing": 3, "shipping": 2, "other": 2, "legal": 3}
    assert "adds the option 'legal' to 'team', and labels with it: 3" in invoke("suite build log -o suite", "stderr")
    assert json.loads(Path("suite/questions.json").read_text()) == {"team": WIDER}
    assert "is unchanged" in invoke("suite verify suite")


def test_after_the_option_is_served_the_rows_of_old_clients_and_of_the_table_join_the_new_wording():
    write_log((TEAM, "Legal"), (WIDER, "legal"), (TEAM, "other"), (WIDER, "fraud"))
    suite = build_suite([FRAME, "log"], questions={"team": TEAM})
    assert options(suite) == {(*TEAMS, "legal", "fraud")} and suite.label_counts()["team"]["legal"] == 2


def test_feedback_reaches_the_fitted_question_whatever_its_client_called_it():
    write_log((TEAM, "legal"), sent="topic")
    assert build_suite([FRAME, "log"], questions={"team": TEAM}).questions == {"team": WIDER}


def test_a_log_without_states_needs_only_the_newest_wording():
    write_log((TEAM, "other"), (WIDER, "legal"), (TEAM, "fraud"), with_states=False)
    states = pandas.DataFrame({"text": [f"logged {at}" for at in range(3)]})
    suite = build_suite("log", states=states, questions={"team": WIDER})
    assert suite.size == 3 and options(suite) == {(*TEAMS, "legal", "fraud")}


def test_other_instructions_and_options_that_vary_by_request_stay_apart():
    write_log((TEAM, "other"), (WIDER | {"instructions": "Whose?"}, "legal"))
    assert options(build_suite("log")) == {(*TEAMS,), (*TEAMS, "legal")}
    write_log((TEAM, "fraud"), (WIDER, "legal"), fit="type:choice")
    assert options(build_suite("log")) == {(*TEAMS, "fraud"), (*TEAMS, "legal")}


@pytest.mark.parametrize(
    ("question", "label"),
    [
        *((TEAM, label) for label in (7, True, " ", "x" * 101, "a\nb", '["legal", "fraud"]')),
        (samples.noul(), "maybe"),
        (samples.score(), "extreme"),
    ],
)
def test_only_a_choice_gains_an_option_and_only_from_a_name(question, label):
    write_log((TEAM, "other"), (question, label))
    suite = build_suite("log")
    assert options(suite) == {(*TEAMS,)} and sum(suite.notes.labels_left_out.values()) == 1
