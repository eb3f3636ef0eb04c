"""`sayso eval compare` for runs of different suites."""

import json
from pathlib import Path

import pandas
import pytest

import sayso
from sayso.errors import DataError
from tests.tickets import ROWS, TEAM, TEAMS, invoke

STORED = Path(__file__).parents[1] / "stored"
WIDER = TEAM | {"criteria": dict.fromkeys(["legal", *TEAMS])}


@pytest.fixture
def run(folder, server):
    """The server is sure of the first option that the state names."""

    def probabilities(state, options):
        named = next((option for option in options if option in state), options[0])
        return [1 - 0.01 * (len(options) - 1) if option == named else 0.01 for option in options]

    def run(name, rows, questions, **more):
        suite = sayso.build_suite(pandas.DataFrame(rows, columns=["text", "label"]), questions=questions, **more)
        with sayso.Client(server.url) as client:
            sayso.evaluate(suite, client, folder=name)
        return {case.request["state"] for case in suite.cases() if case.part == "test"}

    server.probabilities = probabilities
    return run


def test_rows_are_paired_by_state_across_a_new_option_and_the_newer_label_counts(run):
    tested = run("old", [*ROWS, ("other, or legal", "other")], {"team": TEAM})
    rows = [("only legal", "legal"), ("other, or legal", "legal"), *reversed(ROWS[2:])]
    tested &= run("new", rows, {"team": WIDER}, seed=1, fit_share=0.3)
    found = json.loads(invoke("eval compare old new --json"))
    assert (found["rows"], found["only_in_a"], found["only_in_b"], found["flips"]) == (59, 2, 1, 1)
    assert (found["measures"]["accuracy"]["a"], found["measures"]["accuracy"]["b"]) == (pytest.approx(58 / 59), 1)
    assert found["measures"]["log_loss"]["a"] < 0.03 and found["largest_gap"] == pytest.approx(0.97)
    assert (
        json.loads(invoke("eval compare old new --part test --json"))["rows"] == len(tested) == 59 - found["fit_rows"]
    )
    assert "2 rows that only A has, and 1 that only B has" in invoke("eval compare old new")


def test_runs_that_cannot_be_paired_say_why(run):
    run("a", ROWS[:6], {"team": TEAM})
    run("b", ROWS[:6], {"desk": TEAM})
    with pytest.raises(DataError, match="no state that both asked"):
        invoke("eval compare a b")
    with pytest.raises(DataError, match="Run sayso eval on its suite again"):
        invoke(f"eval compare {STORED}/v2/run a")
    assert json.loads(invoke(f"eval compare {STORED}/v2/run {STORED}/v2/run --json"))["agreement"] == 1
