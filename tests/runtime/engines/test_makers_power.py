"""A fault that is planted in each family fails the comparison with its makers' code."""

import importlib
from unittest import mock

import pytest
import torch

from sayso import Decider
from sayso.runtime.checkpoint.adapter import Adapter
from sayso.runtime.formats import encoders
from tests.oracle import BFLOAT16, FLOAT32, agrees, vector
from tests.runtime.engines.test_makers import QUESTIONS, RED

STATE = "My card was charged twice: <a>"


def family(name):
    return importlib.import_module(f"sayso.runtime.formats.families.{name}")


def changed_marks(name, change):
    """The prompt's tokens stay right, so only the probabilities can show the fault."""
    module = encoders if name == "nli" else family(name)
    prompt = module.Prompt

    def write(*arguments, marks):
        return prompt(*arguments, marks=change(marks))

    return mock.patch.object(module, "Prompt", write)


def without_the_adapter():
    matrices_of = Adapter.matrices_of
    return mock.patch.object(Adapter, "matrices_of", lambda *a: (matrices_of(*a)[0], 0 * matrices_of(*a)[1]))


def with_blank_pixels():
    from sayso.runtime.checkpoint.processor import Processor

    inputs = Processor.inputs

    def blank(*arguments):
        return (found := inputs(*arguments)) | {"pixel_values": torch.zeros_like(found["pixel_values"])}

    return mock.patch.object(Processor, "inputs", blank)


def with_the_classes_swapped():
    classifier = encoders._Classifier
    return mock.patch.object(encoders, "_Classifier", lambda classes, *rest: classifier(classes[::-1], *rest))


FAULTS = {
    "nli-bert: the classes are swapped": with_the_classes_swapped,
    "nli-bert: the token types begin a token late": lambda: changed_marks("nli", lambda m: (m[0] + 1,)),
    "laya-small: every type is read as a choice": lambda: changed_marks("laya", lambda m: (0, *m[1:])),
    "laya-small: the token after each mask is read": lambda: changed_marks(
        "laya", lambda m: (m[0], *(at + 1 for at in m[1:]))
    ),
    "kev: the token before each option's end is read": lambda: changed_marks("kev", lambda m: tuple(a - 1 for a in m)),
    "kev: the adapter is left out": without_the_adapter,
    "clef: each span begins a token early": lambda: changed_marks(
        "clef", lambda m: tuple((kind, *((at - 1, ids) for at, ids in spans)) for kind, *spans in m)
    ),
    "clef: every type is read as a noul": lambda: changed_marks("clef", lambda m: tuple((0, *own[1:]) for own in m)),
    "decider-images: the picture is lost": with_blank_pixels,
    "lora-hybrid: the adapter is left out": without_the_adapter,
}
# The looser bound, which vLLM is held to, must also catch what could go wrong in that engine alone.
ON_VLLM_TOO = ("is left out", "is lost", "kev: the token")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(release_of, makers_of, fault):
    name = fault.partition(":")[0]
    images, questions = ({"<a>": RED}, {"team": QUESTIONS["team"]}) if name == "decider-images" else ((), QUESTIONS)
    with FAULTS[fault](), Decider(release_of(name), engine="transformers", dtype="float32") as decider:
        answers = decider.decide(STATE, questions, images=images).answers.values()
    bounds = BFLOAT16 if any(words in fault for words in ON_VLLM_TOO) else FLOAT32
    pairs = zip(answers, makers_of(name).answers(STATE, questions, images), strict=True)
    assert not all(agrees(vector(answer), expected, bounds) for answer, expected in pairs)
