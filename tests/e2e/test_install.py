"""The two ways to install, each in a clean environment outside the checkout."""

import os
import shutil
import subprocess

import pytest

from tests import samples
from tests.commands import ROOT, serving
from tests.oracle import FLOAT32, assert_agrees

UV = shutil.which("uv", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")

pytestmark = pytest.mark.skipif(not UV, reason="uv is not installed; `make test` installs it")


@pytest.mark.parametrize("way", [pytest.param("wheel", marks=pytest.mark.long), "git"])
def test_an_installed_sayso_serves(llama, oracle_for, tmp_path, way):
    def uv(*args):
        subprocess.run([UV, "--quiet", *args], cwd=tmp_path, check=True)

    if way == "wheel":
        uv("build", ROOT, "--out-dir", tmp_path)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    uv("venv", "venv", "--python", ROOT / ".venv")
    pins = (ROOT / "requirements/constraints.txt").read_text().splitlines()
    if way == "git":
        # Users get the newest transformers that pyproject.toml allows, and every other test runs on the oldest.
        pins = [pin for pin in pins if not pin.startswith(("transformers=", "tokenizers=", "huggingface-hub="))]
    (tmp_path / "pins.txt").write_text("\n".join(pins))
    uv("pip", "install", "--python", "venv", "--constraint", "pins.txt", package)
    # Python caches what it compiles, which four processes would otherwise each compile again.
    flags = [llama] if way == "wheel" else [llama, "--no-cluster"]
    with serving(*flags, command=[tmp_path / "venv/bin/sayso"], cwd=tmp_path, PYTHONDONTWRITEBYTECODE="") as server:
        assert "Sayso playground" in server.get("/").text
        questions = {"a": samples.noul(), "b": samples.choice(3)}
        response = server.ask("A box.", questions)
    assert int(response.headers["x-sayso-cached-tokens"]) > 0
    for name, answer in response.json()["answers"].items():
        assert_agrees(answer, oracle_for(llama).probabilities("A box.", questions[name]), FLOAT32)
    shutil.rmtree(tmp_path / "venv")
