"""The decision log of a real server, which is stopped straight after its last answer."""

import pytest

from sayso.data.suites.suite import open_suite
from sayso.server.decision_log import lines
from tests import samples
from tests.commands import assert_fails_in_one_line, free_port, sayso, serving


@pytest.mark.parametrize("flags", [["--no-cluster"], pytest.param(["--gateways", 2], marks=pytest.mark.long)], ids=str)
def test_every_decision_and_its_feedback_reach_a_suite(llama, tmp_path, flags):
    log, questions = tmp_path / "log", {"late": samples.noul()}
    more = ("--engine", "transformers", "--decision-log", "log", "--decision-log-states")
    with serving(llama, *more, *flags, cwd=tmp_path) as server:
        ids = [server.ask(f"Ticket {n}", questions).headers["x-typesafe-request-id"] for n in range(20)]
        for number, each in enumerate(ids):
            assert server.post("/v1/feedback", request_id=each, labels={"late": number % 2 == 1}).status_code == 200
        ids.append(server.ask("The last one.", questions).headers["x-typesafe-request-id"])
    assert sorted(line.request_id for line in lines.read(log, lines.DecisionLine)) == sorted(ids)
    assert sayso("suite", "build", log, "-o", tmp_path / "suite").returncode == 0
    found = {case.request["state"]: case.labels["late"] for case in open_suite(tmp_path / "suite").cases()}
    assert found == {f"Ticket {n}": ("false", "true")[n % 2] for n in range(20)}


def test_a_folder_that_cannot_be_written_stops_the_start(llama, tmp_path):
    (tmp_path / "file").touch()
    done = sayso("serve", llama, "--port", free_port(), "--decision-log", tmp_path / "file/log")
    assert_fails_in_one_line(done, "Setting decision_log: cannot write")
