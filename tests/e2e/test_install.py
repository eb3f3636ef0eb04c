"""What users install, each time in a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import samples
from tests.commands import ROOT, serving
from tests.oracle import FLOAT32, assert_agrees

UV = shutil.which("uv", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")

pytestmark = pytest.mark.skipif(not UV, reason="uv is not installed; `make test` installs it")

# The API's tests and the transformers engine's. The others reach the remaining libraries.
AT_EACH_END = [
    "tests/server",
    *(f"tests/runtime/engines/test_{name}.py" for name in ("architectures", "families", "makers", "oracle_agreement")),
    *("tests/client/test_client.py", "tests/core", "tests/data/test_stored.py", "tests/data/tables"),
    *("tests/fitting/test_calibration.py", "tests/operation/test_settings.py", "tests/test_surface.py"),
    *("tests/runtime/checkpoint/test_hub.py", "tests/runtime/formats", "tests/fitting/learning/test_heads.py"),
]


@pytest.fixture
def uv(tmp_path):
    """Runs uv in a folder that holds an empty environment named venv."""

    def uv(*args):
        subprocess.run([UV, "--quiet", *args], cwd=tmp_path, check=True)

    uv("venv", "venv", "--python", ROOT / ".venv")
    yield uv
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("way", [pytest.param("wheel", marks=pytest.mark.long), "git"])
def test_an_installed_sayso_serves(uv, llama, oracle_for, tmp_path, way):
    if way == "wheel":
        uv("build", ROOT, "--out-dir", tmp_path)
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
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


def assert_tests_pass(uv, folder, tests, resolving, extras=""):
    """Runs `tests` on the versions that uv chooses for pyproject.toml, given the flags in `resolving`."""
    output = ["--no-strip-extras", "--no-annotate", "--output-file", "pins.txt"]
    uv("pip", "compile", "--python", "venv", ROOT / "pyproject.toml", *resolving, *output)
    # As overrides, these versions hold even if a test's tool asks for others.
    overrides = ["--override", "pins.txt", "--override", ROOT / "requirements/test-overrides.txt"]
    uv("pip", "install", "--python", "venv", "-e", f"{ROOT}{extras}", "-r", ROOT / "requirements/test.txt", *overrides)
    command = [folder / "venv/bin/pytest", "--quiet", "--basetemp", folder / "tests", "-m", "not long and not vllm"]
    # With CI set, a run without vLLM is refused.
    result = subprocess.run([*command, *tests], cwd=ROOT, env=os.environ | {"CI": "", "PYTHONDONTWRITEBYTECODE": ""})
    assert result.returncode == 0, (folder / "pins.txt").read_text()


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_the_tests_pass_at_each_end_of_the_versions_allowed(uv, tmp_path, resolution):
    assert_tests_pass(uv, tmp_path, AT_EACH_END, ["--resolution", resolution])


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="vLLM and the GPU kernels are for Linux")
def test_the_gpu_kernels_come_with_vllm_and_leave_a_hybrid_model_on_the_cpu_alone(uv, tmp_path):
    tests = ["tests/runtime/engines/test_oracle_agreement.py", "-k", "every_type or grows"]
    assert_tests_pass(uv, tmp_path, tests, ["--extra", "vllm", "--resolution", "lowest-direct"], "[gpu]")
    # If this import failed, transformers would take its slow code.
    subprocess.run([tmp_path / "venv/bin/python", "-c", "import fla.ops.gated_delta_rule"], check=True)
    assert "fla-core==" in (tmp_path / "pins.txt").read_text()
