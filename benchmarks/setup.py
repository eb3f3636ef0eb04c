"""The machine and the models that every benchmark shares."""

import os
import platform
import re
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sayso.runtime.checkpoint.backbone import read_backbone
from sayso.runtime.checkpoint.source import resolve
from sayso.runtime.engines import hardware
from sayso.runtime.engines.vllm import vllm_args
from tests import releases
from tests.commands import ROOT

CONTEXT_LIMIT = 4096

_FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "linear_num_key_heads", "linear_num_value_heads"),
)
_SIZES = {
    # These two are Qwen3.5's published shapes.
    "0.8B": (24, 1024, 3584, 8, 2, 256, 16, 16),
    "4B": (32, 2560, 9216, 16, 4, 256, 16, 32),
    # The next has Qwen3.5-27B's layers. From here on, all have its ratio of recurrent state to attention cache,
    # which is what sets vLLM's block size.
    "large": (8, 5120, 17408, 24, 4, 256, 16, 48),
    "medium": (4, 640, 2176, 6, 1, 128, 2, 6),
    "small": (4, 128, 256, 2, 1, 64, 1, 3),
}


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Setup:
    repeats: int
    # By kind, the model that the user named, if any.
    named: dict[str, str | None]
    # If this is not empty, the peers are compared on these workloads only.
    workloads: Collection[str] = ()
    clinc150: Path | None = None
    # If this is not empty, only these peers are started.
    peers: Collection[str] = ()

    @cached_property
    def gpus(self) -> int:
        return hardware.gpu_count()

    @property
    def size(self) -> str:
        """Hybrid models run only in bfloat16, which is ten times slower on a CPU that has no instructions for it."""
        return "large" if self.gpus else "medium" if re.search(r"_bf16|\bbf16", _cpu_info()) else "small"

    @property
    def scale(self) -> int:
        """How many times more requests, states and concurrency a run has than on a CPU."""
        return 8 if self.gpus else 1

    @property
    def engine_cores(self) -> list[int]:
        """One engine gets half of the cores, as if they were its GPU. The rest serve HTTP and send the load."""
        cores = hardware.cores()
        return cores[len(cores) // 2 :]

    @property
    def engine_environment(self) -> dict[str, str]:
        if self.gpus:
            return {}
        # glibc would give each step's activations back, and faulting them in again takes 2 to 25% of a run.
        keep_memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_ARENA_MAX": "1"}
        return {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, self.engine_cores)), **keep_memory}

    @property
    def vllm(self) -> str:
        release = f"vLLM {version('vllm').partition('+')[0]}"
        return release if self.gpus else f"{release}'s Python on the kernels of vllm-cpu {version('vllm-cpu')}"

    def model(self, kind: str) -> Path:
        if name := self.named[kind]:
            source = resolve(name)
            read_backbone(source).fetch()
            return source.folder
        folder = ROOT / ".cache" / "bench" / f"{kind}-{self.size}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            _build(kind, Path(tempfile.mkdtemp(dir=folder.parent)), self.size).rename(folder)
        return folder

    @property
    def machine(self) -> str:
        import torch

        found = re.search(r"model name\s*: (.+)", _cpu_info())
        gpus = f"{self.gpus} x {torch.cuda.get_device_name()}" if self.gpus else "no GPU"
        return f"{len(hardware.cores())} cores of {found[1] if found else platform.machine()}, {gpus}"

    def describe(self, kind: str | None = None, method: str = "") -> str:
        """Returns a table's caption: the hardware and the versions, and then the model and the method."""
        machine = [self.machine, f"Ray {version('ray')}", *([self.vllm] if find_spec("vllm") else [])]
        model = [self.named[kind] or f"the {self.size} {kind} model"] if kind else []
        return f"*On {'; '.join(machine)}: {'; '.join([*model, method])}.*"


def _cpu_info() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else ""


def hybrid_shape(size: str) -> dict[str, Any]:
    layer = dict(zip(_FIELDS, _SIZES[size], strict=True))
    # A quarter of a head rotates, in pairs, shared out over three axes.
    sections = [(layer["head_dim"] // 8 + extra) // 3 for extra in (2, 1, 0)]
    rope = releases.HYBRID["rope_parameters"] | {"mrope_section": sections}
    return layer | {"rope_parameters": rope, "mamba_ssm_dtype": "float32"}


def _build(kind: str, folder: Path, size: str) -> Path:
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    if kind == "hybrid":
        # vLLM's own /v1/systemone takes Qwen3.5 only in this layout.
        return releases.tiny_hybrid(folder, multimodal=True, **hybrid_shape(size))
    torch.manual_seed(0)
    layer = {name: value for name, value in zip(_FIELDS, _SIZES[size], strict=True) if not name.startswith("linear")}
    config = Qwen3Config(vocab_size=releases.HYBRID["vocab_size"], max_position_embeddings=8192, **layer)
    return releases.save(Qwen3ForCausalLM(config), folder)


def vllm_environment(setup: Setup) -> dict[str, str]:
    """What Sayso gives its own vLLM, for a peer: the same cores, and nothing but loopback."""
    return vllm_args.environment("cuda" if setup.gpus else "cpu", dict(os.environ) | setup.engine_environment)
