import json
import re
import subprocess
import sys

import pytest

from examples.demo import MODEL
from tests import releases
from tests.commands import ROOT, environment, serving


@pytest.mark.long
def test_the_demo_prints_sensible_answers():
    releases.download(MODEL)
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    answers = dict(line.split()[:2] for line in done.stdout.splitlines() if "%" in line and not line.startswith(" "))
    assert float(answers.pop("mood")) > 1
    assert answers == {"refund": "yes", "praise": "no", "topic": "damage"}


@pytest.mark.long
def test_the_readmes_first_request_gets_the_answer_that_it_shows():
    releases.download(MODEL)
    first = (ROOT / "README.md").read_text().partition("\n## ")[0]
    request, shown = re.search(r"-d '(.+?)'\n```.+?```json\n(.+?)```", first, re.DOTALL).groups()
    assert f"sayso serve {MODEL} --no-cluster" in first
    with serving(MODEL, "--no-cluster") as server:
        text = server.post("/v1/systemone", **json.loads(request)).text
    assert (
        json.loads(text, parse_float=lambda number: round(float(number), 2))["answers"] == json.loads(shown)["answers"]
    )
