"""Runs the commands of docs/tutorial.md, as they stand there."""

import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from sayso.data.suites.suite import open_suite
from tests.commands import ROOT, SAYSO, environment, serving


def test_the_tutorial_goes_from_a_spreadsheet_to_a_corrected_answer(minilm, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    env, url, printed = environment(no_proxy="127.0.0.1"), "", ""
    env["PATH"] = f"{Path(SAYSO[0]).parent}:{env['PATH']}"
    with ExitStack() as stack:
        for block in re.findall(r"```sh\n(.+?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
            if block.startswith("sayso serve"):
                url = stack.enter_context(serving(*shlex.split(block)[2:], cwd=tmp_path)).url
                continue
            command = ["bash", "-e", "-o", "pipefail", "-c", block.replace("http://127.0.0.1:8000", url)]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed += done.stdout
    assert re.search(r"intent +report_fraud ", printed) and "by the fit learned:intent, and" in printed
    assert all(f'sayso_fit_answers_total{{act="{act}"' in printed for act in ("true", "false"))
    assert float(re.search(r"sayso_fit_drift\S+ (.+)", printed)[1]) < 0.05
    assert [case.labels for case in open_suite(tmp_path / "tutorial/corrected").cases()] == [{"intent": "report_fraud"}]
