"""`make test-cluster`: builds a tiny model, and runs steps.py inside a two-node Kubernetes. Arguments go to pytest."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import releases
from tests.commands import ROOT

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    # Its tokenizer is downloaded, and nothing inside can reach the hub.
    os.environ["SAYSO_TEST_MODEL"] = str(releases.tiny_llama(Path(folder)))
    for name in {"SAYSO_TEST_KUBERAY", "SAYSO_TEST_CRD_DIR"} & os.environ.keys():
        os.environ[name] = str(Path(os.environ[name]).resolve())
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("SAYSO_TEST_")]
    # The project is read-only inside.
    pytest = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "-xsv",
        "--tb=short",
        HERE / "steps.py",
        *sys.argv[1:],
    ]
    command = [
        HERE / "node",
        "run",
        "env",
        f"--chdir={ROOT}",
        "HF_HUB_OFFLINE=1",
        f"HYPOTHESIS_STORAGE_DIRECTORY={folder}",
        *variables,
        *pytest,
    ]
    sys.exit(subprocess.run(command, cwd=ROOT).returncode)
