"""Runs the commands of docs/teaching.md. A sentence encoder with a learned fit stands in for the large teacher."""

import json
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pandas

from sayso.server.decision_log import lines
from tests import releases
from tests.commands import ROOT, SAYSO, environment, serving
from tests.tickets import invoke

LOGGING = ("--decision-log", "log", "--decision-log-states")


def test_an_export_without_labels_becomes_a_served_cascade(minilm, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    invoke("suite build examples/banking.csv --question examples/intent.json --label intent --rows 150 -o labelled")
    invoke(f"learn labelled --model {minilm} -o teacher.json")
    (rows := pandas.read_csv("examples/banking.csv"))[["text"]].to_csv("examples/banking.csv", index=False)
    learn, serve, ask = re.findall(r"```sh\n(.+?)```", (ROOT / "docs/teaching.md").read_text(), re.DOTALL)

    learn = learn.replace("\\\n", "").replace(releases.MINILM, f"{minilm} --dtype float32")
    learn = re.sub(r"--teacher \S+", f"--teacher {minilm} --teacher-calibration teacher.json", learn)
    takes = float(re.search(r"The small model takes (.+)% of", invoke(learn.removeprefix("sayso ")))[1]) / 100
    with serving(*shlex.split(serve)[2:], "--no-cluster", *LOGGING, cwd=tmp_path) as server:
        env = environment(no_proxy="127.0.0.1")
        env["PATH"] = f"{Path(SAYSO[0]).parent}:{env['PATH']}"
        command = ["bash", "-c", ask.replace("http://127.0.0.1:8000", server.url)]
        answer = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)["answers"][
            "intent"
        ]
        assert (answer["choice"], answer["x_model"]) == ("routing", "small")
        states = [*rows.text[:100], "sing me a song about pirates"]
        results = server.post("/v1/systemone/batch", states=states, questions={"intent": "intent"}).json()["results"]
        # The teacher has answered these, and the states that the cascade sent on. So only the rest are asked again.
        server.post("/v1/systemone/batch", model="teacher", states=states[:40], questions={"intent": "intent"})
        while sum(1 for _ in lines.read(Path("log"), lines.DecisionLine)) < 1 + len(states) + 40:
            time.sleep(0.05)
        flags = f"--teacher {server.url} --teacher-url-model teacher --model {minilm} --dtype float32 -o again.json"
        said = invoke(f"learn log --question examples/intent.json {flags}", "stderr")
    *models, unfamiliar = (result["answers"]["intent"]["x_model"] for result in results)
    assert unfamiliar == "teacher" and takes > 0.5 and abs(models.count("small") / 100 - takes) < 0.15
    assert f"{1 + models[40:].count('small')} of 102 rows were asked" in said
