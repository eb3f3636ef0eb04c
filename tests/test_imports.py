import subprocess
import sys

from tests.commands import ROOT

# The first round loads Sayso's dependencies, whose own doings are not Sayso's.
PROGRAM = """
import csv, importlib, logging, os, sys, warnings
from PIL import Image

def load():
    for name in sys.argv[1:]:
        importlib.import_module(name)

def settings():
    levels = [(log.level, list(log.handlers)) for log in (logging.root, logging.getLogger("sayso"))]
    return dict(os.environ), list(warnings.filters), levels, csv.field_size_limit(), Image.MAX_IMAGE_PIXELS

environment, _, *others = settings()
load()
assert not {"ray", "torch", "transformers", "vllm"} & sys.modules.keys()
warnings.resetwarnings()
for name in [name for name in sys.modules if name.startswith("sayso")]:
    del sys.modules[name]
load()
assert settings() == (environment, [], *others), settings()[1:]
"""


def test_importing_sayso_changes_no_setting_of_the_process_and_loads_no_engine():
    modules = ["sayso", "sayso.runtime.replica.replica", "sayso.server.app", "sayso.data.batch", "sayso_cli"]
    done = subprocess.run([sys.executable, "-c", PROGRAM, *modules], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
