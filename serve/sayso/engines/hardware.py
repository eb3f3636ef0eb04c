"""What this machine can run a model on."""

import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
from packaging.version import Version

from sayso.errors import ResourceError, SettingsError
from sayso.settings import ModelSettings

GIB = 2**30
DEFAULT_CACHE_GIB = 2.0
OLDEST_VLLM = Version("0.35")


@dataclass(frozen=True, slots=True)
class Placement:
    engine: str
    device: str


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def gpu_has_bfloat16() -> bool:
    """GPUs have bfloat16 from compute capability 8.0, the A100's. A T4 has 7.5."""
    import torch

    return torch.cuda.get_device_capability() >= (8, 0)


def cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def choose_engine(settings: ModelSettings) -> str:
    if settings.engine != "auto":
        return settings.engine
    wants_gpu = settings.device in ("auto", "cuda")
    return "vllm" if wants_gpu and importlib.util.find_spec("vllm") and gpu_count() else "transformers"


def place(settings: ModelSettings) -> Placement:
    """Resolves `auto`, and refuses an engine or a device that this machine lacks."""
    engine = choose_engine(settings)
    device = _vllm_device(settings) if engine == "vllm" else _transformers_device(settings)
    if settings.tensor_parallel > 1 and settings.tensor_parallel > (found := gpu_count()):
        raise ResourceError(f"Too few GPUs: tensor_parallel is {settings.tensor_parallel}, and {found} found.")
    return Placement(engine, device)


def _vllm_device(settings: ModelSettings) -> str:
    device = "cpu" if "cpu" in _vllm_version() or psutil.MACOS else "cuda"
    if device == "cuda" and not gpu_count():
        raise ResourceError(
            "Too few GPUs: this build of vLLM needs one, and none was found. Use the transformers engine."
        )
    if settings.device not in ("auto", device):
        raise ResourceError(f"This build of vLLM runs on {device}, not on {settings.device}.")
    return device


def _vllm_version() -> str:
    """Reads the package's metadata. Asking vLLM would cost its whole import, in processes that never run it."""
    remedy = "Install Sayso's vllm extra, or use the transformers engine."
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise ResourceError(f"vLLM is not installed. {remedy}") from None
    if Version(version).release < OLDEST_VLLM.release:
        raise ResourceError(f"vLLM {version} is installed, and the vllm engine needs {OLDEST_VLLM}. {remedy}")
    return version


def _transformers_device(settings: ModelSettings) -> str:
    import torch

    for name in ("engine_args", "tensor_parallel"):
        if getattr(settings, name) != ModelSettings.model_fields[name].default:
            raise SettingsError(f"Setting {name} is for the vllm engine, but the engine is transformers.")
    present = {"cuda": gpu_count() > 0, "mps": torch.backends.mps.is_available(), "cpu": True}
    if settings.device == "auto":
        return next(device for device, found in present.items() if found)
    if not present[settings.device]:
        raise ResourceError(f"Too few GPUs: the device is set to {settings.device}, and none was found.")
    return settings.device


def free_memory(device: str) -> int:
    """Returns the bytes that a model may take on one device."""
    if device == "cuda":
        import torch

        # This is the total, because reading what is free would leave a CUDA context in this process.
        return int(torch.cuda.get_device_properties(0).total_memory)
    return min(psutil.virtual_memory().available, _container_limit())


def _container_limit() -> int:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            return int(Path("/sys/fs/cgroup", name).read_text())
        except (OSError, ValueError):
            continue
    return psutil.virtual_memory().total
