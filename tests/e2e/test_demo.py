import subprocess
import sys

import pytest

from tests import releases
from tests.commands import ROOT, environment


@pytest.mark.long
def test_the_demo_prints_sensible_answers():
    releases.download("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    done = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    answers = dict(line.split()[:2] for line in done.stdout.splitlines() if "%" in line and not line.startswith(" "))
    assert float(answers.pop("mood")) > 1
    assert answers == {"refund": "yes", "praise": "no", "topic": "damage"}
