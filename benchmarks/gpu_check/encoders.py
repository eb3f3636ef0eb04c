"""Encoders beside their makers' packages, alone and under load."""

from collections.abc import Sequence

from benchmarks import encoders
from benchmarks.gpu_check import models
from benchmarks.gpu_check.check import Check, run_apart

HEADINGS = ("model", *encoders.SPEEDS)
MODELS = {
    "laya": (models.laya, encoders.laya),
    "nli": (models.nli, encoders.nli),
    "minilm": (models.minilm, encoders.sentence_encoder),
}


def run(check: Check, names: Sequence[str]) -> None:
    for name in names:
        with check.results.reporting(name):
            run_apart(_measure, check, name)


def _measure(check: Check, name: str) -> None:
    build, sides_of = MODELS[name]
    with sides_of(build(check, check.folder(name)), check.device) as sides:
        check.results.add(name, *encoders.speeds(sides, check.setup.scale, check.pace))
