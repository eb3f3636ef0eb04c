"""The two ways to install, each in a clean environment outside the checkout."""

import os
import shutil
import subprocess

import pytest

from tests import samples
from tests.commands import ROOT, serving

UV = shutil.which("uv", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")

pytestmark = pytest.mark.skipif(not UV, reason="uv is not installed; `make test` installs it")


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_sayso_serves(llama, tmp_path, way):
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
    uv("pip", "install", "--python", "venv", "--constraint", ROOT / "requirements/constraints.txt", package)
    # Python caches what it compiles, which four processes would otherwise each compile again.
    with serving(llama, command=[tmp_path / "venv/bin/sayso"], cwd=tmp_path, PYTHONDONTWRITEBYTECODE="") as server:
        assert 0 < server.ask("A box.", {"q": samples.noul()}).json()["answers"]["q"]["noul"] < 1
    shutil.rmtree(tmp_path / "venv")
