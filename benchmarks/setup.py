"""The machine and the models that every benchmark shares."""

import os
import platform
import re
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import distributions, version
from pathlib import Path

from sayso import hardware
from sayso.checkpoint.backbone import read_backbone
from sayso.checkpoint.source import resolve
from tests import releases
from tests.commands import ROOT

CONTEXT_LIMIT = 4096

# Qwen3.5-27B's layer, and an eighth of it. Both have the same ratio of recurrent state to attention cache,
# which is what sets vLLM's block size.
_FULL = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4}
_EIGHTH = {"hidden_size": 640, "intermediate_size": 2176, "num_attention_heads": 6, "num_key_value_heads": 1}


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Setup:
    repeats: int
    # By kind, the model that the user named, if any.
    named: dict[str, str | None]

    @cached_property
    def gpus(self) -> int:
        return hardware.gpu_count()

    @property
    def scale(self) -> int:
        """How many times more requests, states and concurrency a run has than on a CPU."""
        return 8 if self.gpus else 1

    @property
    def engine_environment(self) -> dict[str, str]:
        """One engine gets half of the cores, as if they were its GPU. The rest serve HTTP and send the load."""
        cores = hardware.cores()
        return {} if self.gpus else {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores[len(cores) // 2 :]))}

    def model(self, kind: str) -> Path:
        if name := self.named[kind]:
            source = resolve(name)
            read_backbone(source).fetch()
            return source.folder
        folder = ROOT / ".cache" / "bench" / f"{kind}-{'full' if self.gpus else 'eighth'}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            _build(kind, Path(tempfile.mkdtemp(dir=folder.parent)), full=bool(self.gpus)).rename(folder)
        return folder

    def describe(self, kind: str | None = None) -> str:
        """One line for the page: the model, the hardware and the versions."""
        info = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
        machine = f"{len(hardware.cores())} cores of {found[1] if found else platform.machine()}, no GPU"
        if self.gpus:
            import torch

            machine = machine.replace("no GPU", f"{self.gpus} x {torch.cuda.get_device_name()}")
        parts = [machine, f"Ray {version('ray')}"]
        if kind:
            parts += [f"{d.name} {d.version}" for name in ("vllm", "vllm-cpu") for d in distributions(name=name)]
            parts.append(self.named[kind] or f"the random {kind} model")
        return f"*{'; '.join(parts)}; medians of {self.repeats} runs.*"


def _build(kind: str, folder: Path, *, full: bool) -> Path:
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    layer = (_FULL if full else _EIGHTH) | {"head_dim": 256 if full else 128, "num_hidden_layers": 8 if full else 4}
    if kind == "attention":
        torch.manual_seed(0)
        config = Qwen3Config(vocab_size=releases.HYBRID["vocab_size"], max_position_embeddings=8192, **layer)
        return releases.save(Qwen3ForCausalLM(config), folder)
    layer |= {"linear_num_key_heads": 16 if full else 2, "linear_num_value_heads": 48 if full else 6}
    layer["mamba_ssm_dtype"] = "float32"
    if full:
        layer["rope_parameters"] = releases.HYBRID["rope_parameters"] | {"mrope_section": [11, 11, 10]}
    # vLLM's own /v1/systemone takes Qwen3.5 only in this layout.
    return releases.tiny_hybrid(folder, multimodal=True, **layer)


def vllm_environment(setup: Setup) -> dict[str, str]:
    """What Sayso gives its own vLLM, for a peer: the same cores, and nothing but loopback."""
    from unittest import mock

    from sayso.engines.vllm_args import set_environment

    with mock.patch.dict(os.environ, setup.engine_environment):
        set_environment("cuda" if setup.gpus else "cpu")
        return dict(os.environ)
