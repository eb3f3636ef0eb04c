"""The workflow that publishes a tag. Its steps that need no registry are run as they are written."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.commands import ROOT, program
from tests.helm.chart import CHART, run

WORKFLOW = ROOT / ".github/workflows/release.yaml"
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"]
REGISTRY = "registry.example.com/team"


def run_first_script(job, folder, tag=f"v{VERSION}", registry=REGISTRY):
    script = next(step["run"] for step in yaml.safe_load(WORKFLOW.read_text())["jobs"][job]["steps"] if "run" in step)
    env = {"PATH": f"{Path(program('helm')).parent}:{os.environ['PATH']}", "GITHUB_REF_NAME": tag, "REGISTRY": registry}
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)


def test_actionlint_accepts_the_workflow():
    assert run("actionlint", WORKFLOW).stdout == ""


@pytest.mark.parametrize(("wrong", "phrase"), [({"tag": "v0.0.9"}, "Chart.yaml"), ({"registry": ""}, "REGISTRY")])
def test_a_wrong_tag_or_a_missing_registry_publishes_nothing(wrong, phrase):
    assert run_first_script("check", ROOT).returncode == 0
    refused = run_first_script("check", ROOT, **wrong)
    assert refused.returncode != 0
    assert phrase in refused.stderr


def test_the_published_chart_names_the_published_image(tmp_path):
    shutil.copytree(CHART, tmp_path / "helm/sayso")
    run_first_script("chart", tmp_path).check_returncode()
    manifest = run("helm", "template", tmp_path / f"sayso-{VERSION}.tgz", "--set", "model.name=a/b,allowNoKey=true")
    assert f"image: {REGISTRY}/sayso:{VERSION}\n" in manifest.stdout
