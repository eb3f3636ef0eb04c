"""transformers' own format, and JEV, pplx and d3, against the decision pipeline of transformers 5.23."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from sayso import Decider
from sayso.runtime.formats.families import template
from tests import families, makers, releases, samples, templates
from tests.commands import environment
from tests.oracle import FLOAT32, agrees, assert_agrees, vector
from tests.runtime.engines.test_makers import QUESTIONS

OWN = ["one each", "joint", "standard", "adapter"]
HEADS = ["jev", "pplx", "pplx-noncausal", "d3"]
STATES = [{"from": "客户", "boxes": [1, None]}, samples.words(120, "pipeline") + "  \n"]
# The pipeline leaves a noul's and a score's descriptions out of JEV's prompt, where Sayso adds them.
BARE = {"noul": samples.noul(), "team": QUESTIONS["team"], "six": samples.score("012345"), "wide": samples.choice(16)}


def requests_for(name):
    questions = BARE if name == "jev" else QUESTIONS | {"wide": samples.choice(26)}
    return [{"state": state, "questions": questions} for state in STATES]


def jev_in_both_layouts(folder):
    """The pipeline reads `adapter` and `head.safetensors`. They get what the export for vLLM holds."""
    tensors = load_file(folder / "adapter_vllm/adapter_model.safetensors")
    ids = json.loads((folder / "adapter_vllm/decision_head.json").read_text())["verbalizer_ids"]
    a, b = (tensors.pop(f"base_model.model.lm_head.lora_{part}.weight") for part in "AB")
    rows = (releases.load_base(folder).lm_head.weight + 2 * b @ a)[ids].detach()
    save_file({"proj.weight": rows, "proj.bias": torch.tensor(families.BIAS)}, folder / "head.safetensors")
    shutil.copytree(folder / "adapter_vllm", folder / "adapter")
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    releases.edit_json(folder / "adapter/adapter_config.json", target_modules=releases.ATTENTION + releases.RECURRENT)
    releases.edit_json(
        folder / "judge_config.json",
        slots={"num_slots": 24, "ranges": families.RANGES, "verbalizers": families.BARE_WORDS},
    )
    return folder


@pytest.fixture(scope="module")
def cases(tmp_path_factory, llama, hybrid, release_of):
    """By name, each folder with what the pipeline makes of it."""
    root = tmp_path_factory.mktemp("pipeline")
    folders = {
        "one each": templates.release(root / "each", hybrid, templates.ONE_EACH, **templates.CONFIG),
        "joint": templates.release(root / "joint", llama, templates.JOINT, **templates.CONFIG),
        "standard": templates.release(root / "standard", llama, None, temperature={"score": 2}),
        "adapter": templates.release(root / "adapter", llama, None, adapter="lora", **templates.CONFIG),
        "jev": jev_in_both_layouts(shutil.copytree(release_of("jev"), root / "jev")),
        **{name: release_of(name) for name in HEADS[1:]},
        "d3": shutil.copytree(release_of("d3"), root / "d3"),
    }
    # The pipeline has no default for it.
    releases.edit_json(folders["d3"] / "decision_config.json", temperature=1)
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("decision_pipeline.py")],
        input=json.dumps({str(folder): requests_for(name) for name, folder in folders.items()}),
        env=environment(PYTHONPATH=makers.FOLDER, PYTHONSAFEPATH=1),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {name: (folder, json.loads(done.stdout)[str(folder)]) for name, folder in folders.items()}


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *(("transformers", name) for name in OWN + HEADS),
        pytest.param("vllm", "joint", marks=[pytest.mark.vllm, pytest.mark.long]),
    ],
)
def test_tokens_and_probabilities_are_the_pipelines(cases, make_request, engine, name):
    folder, expected = cases[name]
    assert (expected["model"] == "JevForDecision") == (name in HEADS)
    with Decider(folder, engine=engine, dtype="float32") as decider:
        assert decider.provenance.answers_jointly == (name == "joint")
        for request, result in zip(requests_for(name), expected["results"], strict=True):
            prompts = decider._replica.checkpoint.prompts(make_request(**request))
            # A joint template's questions share one prompt, so its work grows only with its length.
            assert [prompt.tokens for prompt in prompts] == result["tokens"][-1 if name == "joint" else 0 :]
            answers = decider.decide(**request).answers
            for question, answer in answers.items():
                assert_agrees(answer, vector(result["answers"][question]), FLOAT32)
            assert max(max(p) - min(p) for p in map(vector, answers.values())) > 0.1
        if name in OWN:
            assert decider.decide(STATES[1], {"other": samples.noul("Is it wet?")}).usage.cached_tokens >= 96


def test_a_planted_fault_is_caught(cases):
    (folder, expected), [request, _] = cases["one each"], requests_for("one each")
    # The mark goes unseen, so the labels are read at the very end of the text.
    fault, unchecked = mock.patch.object(template, "_MARK_ID", -3), mock.patch.object(template.Template, "_check")
    with fault, unchecked, Decider(folder, engine="transformers", dtype="float32") as decider:
        answer = decider.decide(**request).answers["team"]
    assert not agrees(vector(answer), vector(expected["results"][0]["answers"]["team"]), FLOAT32)
