"""sayso-client, really installed, alone and beside sayso."""

import shutil
import subprocess
import tomllib

import pytest

from tests.commands import ROOT
from tests.e2e.test_install import UV
from tests.tickets import answering

needs_uv = pytest.mark.skipif(not UV, reason="uv is not installed; `make test` installs it")

PROGRAM = """
import importlib, pkgutil, sys
from typing import Literal
from PIL import Image
from pydantic import BaseModel
import sayso
from sayso import *

class Ticket(BaseModel):
    team: Literal["billing", "shipping"]

for module in pkgutil.walk_packages(sayso.__path__, "sayso."):
    if module.name.split(".")[1] in ("core", "client"):
        importlib.import_module(module.name)
with Client(sys.argv[1]) as client:
    print(client.decide("shipping", Ticket, images=[Image.new("I;16", (8, 8))]).value.team)
try:
    from sayso import Decider
except ImportError as error:
    print(error)
"""


def install(folder, *arguments):
    constraints = ["--constraint", ROOT / "requirements/constraints.txt"]
    subprocess.run(
        [UV, "--quiet", "pip", "install", "--python", "venv", *constraints, *arguments], cwd=folder, check=True
    )


def run_program(folder):
    with answering() as server:
        server.probabilities = lambda state, options: [0.25, 0.75]
        command = [folder / "venv/bin/python", "-I", "-c", PROGRAM, server.url]
        return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


@pytest.fixture
def folder(tmp_path):
    subprocess.run([UV, "--quiet", "venv", "venv"], cwd=tmp_path, check=True)
    yield tmp_path
    shutil.rmtree(tmp_path / "venv")


def test_the_light_clients_dependencies_have_the_whole_packages_ranges():
    whole, light = (tomllib.loads((ROOT / f"{place}/pyproject.toml").read_text()) for place in (".", "client"))
    assert set(light["project"]["dependencies"]) <= set(whole["project"]["dependencies"])


@needs_uv
def test_the_light_client_is_small_asks_a_server_and_says_what_a_decider_needs(folder):
    install(folder, "--compile-bytecode", ROOT / "client")
    [packages] = folder.glob("venv/lib/*/site-packages")
    assert sum(path.stat().st_size for path in packages.rglob("*")) < 60e6
    assert not {"numpy", "torch", "ray"} & {path.name for path in packages.iterdir()}
    team, error = run_program(folder)
    assert team == "shipping" and "sayso.Decider needs the whole package" in error and "pip install ." in error


@needs_uv
@pytest.mark.long
@pytest.mark.parametrize("places", [("client", "."), (".", "client")])
def test_both_packages_work_when_both_are_installed(folder, places):
    for place in places:
        install(folder, ROOT / place)
    assert run_program(folder) == ["shipping"]
    subprocess.run([folder / "venv/bin/sayso", "--help"], cwd=folder, check=True, capture_output=True)
