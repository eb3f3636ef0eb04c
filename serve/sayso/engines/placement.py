"""Whether a model fits, known before its weights are downloaded."""

from sayso.checkpoint import Weights
from sayso.checkpoint.backbone import Backbone
from sayso.engines.hardware import DEFAULT_CACHE_GIB, GIB, Placement, free_memory, gpu_has_bfloat16
from sayso.errors import ResourceError
from sayso.settings import ModelSettings


def choose_dtype(backbone: Backbone, settings: ModelSettings, placement: Placement) -> str:
    # torch emulates bfloat16 on such a GPU, but vLLM's kernels do not.
    lacks_bfloat16 = placement == Placement("vllm", "cuda") and not gpu_has_bfloat16()
    if settings.dtype == "bfloat16" and lacks_bfloat16:
        raise ResourceError("Setting dtype is bfloat16, which vLLM cannot run on this GPU. Set it to float16.")
    if settings.dtype != "auto":
        return settings.dtype
    if placement == Placement("transformers", "cpu"):
        # float32 is exact, and most CPUs only emulate the 16-bit types.
        return "float32"
    return "float16" if backbone.dtype == "float16" or lacks_bfloat16 else "bfloat16"


def cache_bytes(settings: ModelSettings) -> int:
    return int((settings.cache_gib or DEFAULT_CACHE_GIB) * GIB)


def weights_bytes(weights: Weights, settings: ModelSettings, dtype: str) -> int:
    """Returns the size of the weights. For a quantized model it is a lower bound, at 4 bits each."""
    is_quantized = weights.backbone.quantized or settings.engine_args.get("quantization")
    return weights.parameters * (4 if is_quantized else 32 if dtype == "float32" else 16) // 8


def check_memory(weights: Weights, settings: ModelSettings, placement: Placement, copies: int = 1) -> None:
    """Refuses what cannot fit: `copies` of the model on one device, or in this machine's memory."""
    backbone = weights.backbone
    dtype = choose_dtype(backbone, settings, placement)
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
