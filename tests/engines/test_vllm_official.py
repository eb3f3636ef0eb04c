"""Our calls against the release that the `vllm` extra installs, which cannot run without a GPU."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from sayso import SettingsError
from sayso.engines.vllm_args import engine_args
from sayso.settings import ModelSettings
from tests.commands import ROOT, environment

OFFICIAL = ROOT / ".cache/vllm-official"


@pytest.mark.vllm
def test_the_official_release_accepts_our_gpu_arguments_and_calls(jade_real_layout, smol, release_of):
    assert OFFICIAL.is_dir(), "`make test` fetches the official release"
    folders = [jade_real_layout, smol, release_of("pplx"), release_of("pplx-noncausal"), release_of("d3")]
    command = [sys.executable, Path(__file__).with_name("official_vllm.py"), *folders]
    # vLLM starts a process for each architecture, and each would compile it all again.
    env = environment(PYTHONPATH=OFFICIAL, PYTHONDONTWRITEBYTECODE="")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    [pin] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    version = pin.removeprefix("vllm==")
    assert json.loads(done.stdout.splitlines()[-1]) == [
        [version, "Qwen3_5ForConditionalGeneration", 64, 256],
        [version, "LlamaForCausalLM", None, None],
        [version, "SaysoReadout", 64, None],
        [version, "D3ForSequenceClassification", None, None],
        [version, "D3ForSequenceClassification", None, None],
    ]


def test_engine_args_change_the_tuning_but_not_what_answers_depend_on(checkpoint):
    def arguments(**given):
        return engine_args(checkpoint.weights, ModelSettings(model="m", engine_args=given), "cuda", hybrid=True)

    assert arguments(max_num_seqs=7, quantization="fp8").items() >= {"max_num_seqs": 7, "quantization": "fp8"}.items()
    with pytest.raises(SettingsError, match="block_size must be a number"):
        arguments(block_size=None)
    with pytest.raises(SettingsError, match="cannot set logprobs_mode"):
        arguments(logprobs_mode="processed_logprobs")


def test_a_hybrid_model_s_block_size_is_named_on_a_cpu(checkpoint):
    """Without it answers can be wrong, though the oracle's tests do not show that on every CPU."""
    assert engine_args(checkpoint.weights, ModelSettings(model="m"), "cpu", hybrid=True)["block_size"] == 128
