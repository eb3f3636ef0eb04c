"""Whether a model fits, known before its weights are downloaded."""

from sayso.checkpoint.backbone import Backbone
from sayso.errors import ResourceError
from sayso.hardware import DEFAULT_CACHE_GIB, GIB, Placement, free_memory
from sayso.settings import ModelSettings


def choose_dtype(backbone: Backbone, settings: ModelSettings, placement: Placement) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if placement == Placement("transformers", "cpu"):
        # Exact, and most CPUs only emulate the 16-bit types.
        return "float32"
    return backbone.dtype if backbone.dtype in ("bfloat16", "float16") else "bfloat16"


def cache_bytes(settings: ModelSettings) -> int:
    return int((settings.cache_gib or DEFAULT_CACHE_GIB) * GIB)


def check_memory(backbone: Backbone, settings: ModelSettings, placement: Placement, copies: int = 1) -> None:
    """Refuses what cannot fit: `copies` of the model on one device, or in this machine's memory."""
    dtype = choose_dtype(backbone, settings, placement)
    bits = 32 if dtype == "float32" else 16
    if backbone.quantized or settings.engine_args.get("quantization"):
        bits = 4
    need = backbone.parameters * bits // 8 // settings.tensor_parallel
    if placement == Placement("vllm", "cpu"):
        # This build takes its whole cache at the start.
        need += cache_bytes(settings)
    if settings.engine_args.get("cpu_offload_gb") or need * copies <= (free := free_memory(placement.device)):
        return
    remedies = ["a smaller model"]
    remedies += ["dtype bfloat16"] if bits == 32 else []
    remedies += ["fewer replicas"] if copies > 1 else []
    remedies += ["a smaller cache_gib"] if placement == Placement("vllm", "cpu") else []
    remedies += ["a larger tensor_parallel"] if placement == Placement("vllm", "cuda") else []
    raise ResourceError(
        f"Too little memory: {copies} x {backbone.source.name} in {dtype} needs at least "
        f"{need * copies / GIB:.1f} GiB, and the {placement.device} has {free / GIB:.1f} GiB. "
        f"Use {', or '.join(remedies)}."
    )
