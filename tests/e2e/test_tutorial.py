"""Runs the code of docs/tutorial.md as it stands there, and the commands of the released tutorial."""

import re
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from sayso.data.suites.suite import open_suite
from sayso.runtime.calibration.file import Calibration
from tests.commands import ROOT, SAYSO, environment, serving


@pytest.fixture
def follow(minilm, tmp_path, monkeypatch):
    """Runs a page's blocks in order, and returns the names that its Python has defined."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    env = environment(no_proxy="127.0.0.1")
    env["PATH"] = f"{Path(SAYSO[0]).parent}:{env['PATH']}"

    def follow(page):
        url, names = "", {}
        for language, written in re.findall(r"```(sh|python)\n(.+?)```", (ROOT / page).read_text(), re.DOTALL):
            block = written.replace("http://127.0.0.1:8000", url)
            if block.startswith("sayso serve"):
                url = stack.enter_context(serving(*shlex.split(block)[2:], cwd=tmp_path)).url
            elif language == "python":
                exec(block, names)
                while ".feedback(" in block and not any(f.stat().st_size for f in tmp_path.rglob("feedback-*")):
                    time.sleep(0.05)
            else:
                command = ["bash", "-e", "-o", "pipefail", "-c", block]
                done = subprocess.run(command, env=env, capture_output=True, text=True)
                assert done.returncode == 0, done.stderr
                print(done.stdout)
        return names

    with ExitStack() as stack:
        yield follow


def assert_was_watched(printed):
    assert all(f'sayso_fit_answers_total{{act="{act}"' in printed for act in ("true", "false"))
    assert float(re.search(r"sayso_fit_drift\S+ (.+)", printed)[1]) < 0.05


def test_the_tutorial_goes_from_a_data_frame_to_a_corrected_answer(follow, capsys):
    names, printed = follow("docs/tutorial.md"), capsys.readouterr().out
    names["client"].close()
    assert "report_fraud learned:intent " in printed and "at most 3% wrong" in printed
    assert_was_watched(printed)
    [fitted], served = names["fits"].fitted, names["report"].summary.parts["test"]
    assert 0.9 < fitted.test.accuracy == pytest.approx(served.accuracy, abs=0.01)
    assert len(names["decided"]) == 750 and names["decided"]["intent.act"].any()
    [added] = (case for case in names["corrected"].cases() if case.index == 750)
    assert added.labels == {"intent": "report_fraud"} and added.questions == next(names["suite"].cases()).questions
    assert Path("tutorial/fits.json.old-1").exists() == (names["retrained"].fitted[0].fit.id != fitted.fit.id)
    assert [fit.id for fit in Calibration.read(Path("tutorial/fits.json")).fits] == [
        names["retrained"].fitted[0].fit.id
    ]


@pytest.mark.long
def test_the_released_tutorials_commands_go_from_a_spreadsheet_to_a_corrected_answer(follow, capsys):
    follow("tests/stored/v2/tutorial.md")
    printed = capsys.readouterr().out
    assert re.search(r"intent +report_fraud ", printed) and "by the fit learned:intent, and" in printed
    assert_was_watched(printed)
    assert [case.labels for case in open_suite(Path("tutorial/corrected")).cases()] == [{"intent": "report_fraud"}]
