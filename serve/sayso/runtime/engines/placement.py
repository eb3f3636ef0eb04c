"""Which engine and device run a model, and whether it fits. All of it is known before the weights are downloaded."""

import importlib.metadata
import importlib.util
from dataclasses import dataclass

import psutil
from packaging.version import Version

from sayso.errors import ResourceError, SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.hardware import cpu_has_bfloat16, free_memory, gpu_count, gpu_has_bfloat16

GIB = 2**30
DEFAULT_CACHE_GIB = 2.0
# Sayso changes private parts of vLLM's scheduler, so it runs only the release that its tests run.
TESTED_VLLM = "0.35.0"


@dataclass(frozen=True, slots=True)
class Placement:
    engine: str
    device: str


def choose_engine(settings: ModelSettings, weights: Weights | None = None) -> str:
    if settings.engine != "auto":
        return settings.engine
    if weights and weights.encoder:
        return "transformers"
    wants_gpu = settings.device in ("auto", "cuda")
    return "vllm" if wants_gpu and importlib.util.find_spec("vllm") and gpu_count() else "transformers"


def place(settings: ModelSettings, weights: Weights | None = None) -> Placement:
    """Resolves `auto`, and refuses an engine or a device that this machine lacks."""
    engine = choose_engine(settings, weights)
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
    if Version(version).public != TESTED_VLLM:
        raise ResourceError(f"vLLM {version} is installed, and the vllm engine runs only {TESTED_VLLM}. {remedy}")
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


def choose_dtype(weights: Weights, settings: ModelSettings, placement: Placement) -> str:
    # torch emulates bfloat16 on such a GPU, but vLLM's kernels do not.
    lacks_bfloat16 = placement == Placement("vllm", "cuda") and not gpu_has_bfloat16()
    if settings.dtype == "bfloat16" and lacks_bfloat16:
        raise ResourceError("Setting dtype is bfloat16, which vLLM cannot run on this GPU. Set it to float16.")
    if settings.dtype != "auto":
        return settings.dtype
    if placement == Placement("transformers", "cpu"):
        return "bfloat16" if cpu_has_bfloat16() else "float32"
    if weights.encoder:
        # Its makers' package runs it so, and it is small enough for float32.
        return weights.backbone.dtype
    return "float16" if weights.backbone.dtype == "float16" or lacks_bfloat16 else "bfloat16"


def cache_bytes(settings: ModelSettings) -> int:
    return int((settings.cache_gib or DEFAULT_CACHE_GIB) * GIB)


def weights_bytes(weights: Weights, settings: ModelSettings, dtype: str) -> int:
    """Returns the size of the weights. For a quantized model it is a lower bound, at 4 bits each."""
    is_quantized = weights.backbone.quantized or settings.engine_args.get("quantization")
    return weights.parameters * (4 if is_quantized else {"float32": 32, "int8": 8}.get(dtype, 16)) // 8


def check_memory(weights: Weights, settings: ModelSettings, placement: Placement, copies: int = 1) -> None:
    """Refuses what cannot fit: `copies` of the model on one device, or in this machine's memory."""
    backbone = weights.backbone
    dtype = choose_dtype(weights, settings, placement)
    need = weights_bytes(weights, settings, dtype) // settings.tensor_parallel
    if placement == Placement("vllm", "cpu"):
        # This build takes its whole cache at the start.
        need += cache_bytes(settings)
    if settings.engine_args.get("cpu_offload_gb") or need * copies <= (free := free_memory(placement.device)):
        return
    remedies = ["a smaller model"]
    remedies += ["dtype bfloat16"] if dtype == "float32" else []
    remedies += ["fewer replicas"] if copies > 1 else []
    remedies += ["a smaller cache_gib"] if placement == Placement("vllm", "cpu") else []
    remedies += ["a larger tensor_parallel"] if placement == Placement("vllm", "cuda") else []
    raise ResourceError(
        f"Too little memory: {copies} x {backbone.source.name} in {dtype} needs at least "
        f"{need * copies / GIB:.1f} GiB, and the {placement.device} has {free / GIB:.1f} GiB. "
        f"Use {', or '.join(remedies)}."
    )
