"""The official JavaScript SDK, as a Node.js program uses it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.commands import environment

needs_node = pytest.mark.skipif(not shutil.which("npm") and not os.environ.get("CI"), reason="Node.js is not installed")


def install(parent):
    folder = shutil.copytree(Path(__file__).with_name("js"), parent / "js")
    command = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


def ask(folder, server, state, questions):
    done = subprocess.run(
        ["node", "ask.js"],
        cwd=folder,
        env=environment(TYPESAFE_BASE_URL=server.url, TYPESAFE_API_KEY="any"),
        input=json.dumps({"state": state, "questions": questions}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
