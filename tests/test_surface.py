"""What users' programs may rely on. A line may be added to surface.txt, or gain optional arguments; none may go."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import typer
from pydantic import BaseModel

import sayso
import sayso_cli as cli
from sayso.core.decision import Readout, Result, Usage, Work
from sayso.operation import metrics
from sayso.operation.settings import Settings
from sayso.server import keys
from sayso.server.backend import Answered
from sayso.server.handler import EXPOSED_HEADERS, reply
from tests.helm.chart import CHART
from tests.server.conftest import app_for


def names():
    for name in sayso.__all__:
        yield f"name {name}"
        if dataclasses.is_dataclass(value := getattr(sayso, name)):
            yield from (f"name {name}.{field.name}" for field in dataclasses.fields(value))
        elif isinstance(value, type) and issubclass(value, BaseModel):
            yield from (f"name {name}.{field}" for field in value.model_fields)
        elif isinstance(value, type) and issubclass(value, Exception):
            yield from (f"name {name} is {base.__name__}" for base in value.__bases__)
    for owner in (sayso.Decider, sayso.Client):
        for name, member in inspect.getmembers(owner, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                yield f"name {owner.__name__}.{name}({', '.join(list(inspect.signature(member).parameters)[1:])})"


def flags(command, path="sayso"):
    for parameter in command.params:
        yield from (f"flag {path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, below in getattr(command, "commands", {}).items():
        yield from flags(below, f"{path} {name}")


def values(schema, path=""):
    for name, below in schema.get("properties", {}).items():
        yield f"value {path}{name}"
        yield from values(below, f"{path}{name}.")


def import_paths():
    """Users' Serve configs name these."""
    for path in ("sayso_cluster.app:build", "sayso_cluster.autoscaling:Policy", "sayso_cluster.gateway.proxy:prepare"):
        module, _, name = path.partition(":")
        parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters
        yield f"import {path}({', '.join(parameters)})"


def headers():
    result = Result((), Usage(1, 1, 1, 0), Work(0, 0, 0, 1, 0, 0), readouts=(Readout([], [], 1, (0,), (7,)),))
    sent = {name for name in reply(Answered(0, None, "m", result), "").headers if name.startswith("x-sayso-")}
    assert sent <= set(EXPOSED_HEADERS)
    yield from (f"header {name}" for name in sent)


def surface():
    yield from import_paths()
    yield from headers()
    yield from names()
    yield from flags(typer.main.get_command(cli.app))
    yield from (f"setting {name}" for name in Settings.model_fields)
    yield f"variable {keys.VARIABLE}"
    document = app_for(None, Settings(model="m", features_route=True), fixed_keys=[None]).openapi()
    yield from (f"route {method.upper()} {path}" for path, methods in document["paths"].items() for method in methods)
    yield from values(json.loads((CHART / "values.schema.json").read_text()))
    yield from (" ".join(["metric", metric.name, metric.kind, *metric.labels]) for metric in metrics.TABLE)


def test_the_public_surface_is_the_one_that_was_promised():
    promised, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert not promised - found, f"These were promised: {sorted(promised - found)}"
    assert not found - promised, f"If these are to stay for ever, add them to surface.txt: {sorted(found - promised)}"
