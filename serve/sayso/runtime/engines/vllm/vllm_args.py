"""The arguments and the environment that vLLM starts with."""

import logging
import os
from typing import Any

from safetensors import safe_open

from sayso.errors import CheckpointError, SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG, HEAD, Backbone
from sayso.runtime.checkpoint.merging import should_merge
from sayso.runtime.engines.hardware import cores
from sayso.runtime.engines.placement import Placement, cache_bytes, choose_dtype
from sayso.runtime.engines.vllm import adapter as vllm_adapter
from sayso.runtime.engines.vllm import model_classes
from sayso.runtime.engines.vllm.plugins import scheduler as vllm_scheduler

# The most labels in one request. vLLM 0.35 would take 256, but a remote server of 0.34 or older takes only these.
MAX_LABELS = 128
# A step of up to so many tokens replays CUDA graphs. On most GPUs vLLM stops at 512, which is less than most states.
_GRAPH_TOKENS = 2048
# Full graphs serve only decoding. With them, a hybrid model does not start unless the cache has a block for each of
# max_num_seqs.
GRAPHS = {"cudagraph_mode": "PIECEWISE", "max_prefill_cudagraph_capture_tokens": _GRAPH_TOKENS}
EXTENSION = "sayso.runtime.engines.vllm.plugins.worker.Extension"
_SPECULATION = ("speculative_config", "spec_method", "spec_model", "spec_tokens")
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# The key in vLLM's `additional_config` for the files of a text model whose vision encoder is kept apart.
TEXT_FILES = "sayso_text_files"
# The keys in a pooling request's `extra_kwargs`: the prompt's marks, and how many of its last tokens they may name.
MARKS, TAIL = "sayso_marks", "sayso_tail"


def set_environment(device: str) -> None:
    """Keeps vLLM on loopback and off standard output. Call it before importing vLLM."""
    os.environ.update(environment(device, dict(os.environ)))


def environment(device: str, present: dict[str, str]) -> dict[str, str]:
    defaults = {
        # One replica never spans machines.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
        # Forking a process that has threads, as ours does, can deadlock the child.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        "VLLM_LOGGING_LEVEL": "WARNING",
    }
    if device == "cpu":
        defaults["TORCH_COMPILE_DISABLE"] = "1"
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, cores()))
    return defaults | present | {"VLLM_NO_USAGE_STATS": "1"}


def cache_args(device: str, *, hybrid: bool) -> dict[str, int]:
    """Cache hits land on the end of a unit or of a block, so these make that finer than vLLM's defaults do."""
    if device == "cpu":
        return {"prefix_match_unit": 8} if hybrid else {"block_size": 32}
    # vLLM grows a hybrid model's block in steps of block_size, and the unit must divide the result.
    return {"prefix_match_unit": 64, "block_size": 64} if hybrid else {}


def engine_args(weights: Weights, settings: ModelSettings, device: str, *, hybrid: bool) -> dict[str, Any]:
    """Returns Sayso's defaults, overridden by the user's `engine_args`, plus the arguments that answers rely on."""
    given = dict(settings.engine_args)
    tuning: dict[str, Any] = {
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        # This many questions fill a batch. On some GPUs, a hybrid model sets a recurrent state aside for each.
        "max_num_seqs": 256,
    }
    hybrid = hybrid and weights.shares_prefixes
    if not weights.causal:
        # A prompt must fit in one batch.
        tuning["max_num_batched_tokens"] = max(weights.context_limit, 16_384)
    tuning |= cache_args(device, hybrid=hybrid)
    if hybrid or (weights.scorer and weights.shares_prefixes):
        tuning["scheduler_cls"] = vllm_scheduler.NAME
    if device == "cpu" or settings.cache_gib:
        tuning["kv_cache_memory_bytes"] = cache_bytes(settings)
    if device == "cpu":
        tuning["enforce_eager"] = True
        # It would only warm the encoder up, on the largest image that there can be.
        tuning["skip_mm_profiling"] = True
        # Unless the checkpoint needs it too, it only makes the worker faster.
        tuning["worker_extension_cls"] = EXTENSION
    else:
        tuning["compilation_config"] = GRAPHS
        if isinstance(users := given.get("compilation_config"), dict):
            given["compilation_config"] = GRAPHS | users
    lora = None if should_merge(weights, settings) else weights.adapter
    if lora and (HEAD in lora.layers or weights.head):
        # vLLM would otherwise leave out the adapter's lm_head, which is the decision head.
        tuning["enable_lora_embedding_modules"] = True

    fixed: dict[str, Any] = {
        "model": str(weights.backbone.source.folder),
        "dtype": choose_dtype(weights, settings, Placement("vllm", device)),
        "max_model_len": weights.context_limit,
        "tensor_parallel_size": settings.tensor_parallel,
        "trust_remote_code": False,
        "skip_tokenizer_init": not weights.processor,
        "generation_config": "vllm",
        "max_logprobs": MAX_LABELS,
        # Taken before any masking, so that chunks share a normaliser.
        "logprobs_mode": "raw_logprobs",
        "enable_lora": lora is not None,
    }
    if settings.tensor_parallel > 1:
        # Inside a Ray actor vLLM would otherwise ask Ray for more GPUs.
        fixed["distributed_executor_backend"] = "mp"
    if processor := weights.processor:
        fixed["limit_mm_per_prompt"] = {"image": processor.max_images, "video": 0, "audio": 0}
        fixed["mm_processor_kwargs"] = dict(processor.arguments)
        fixed["mm_processor_cache_gb"] = 0
    if weights.backbone.multimodal:
        fixed["language_model_only"] = not processor
    if weights.scorer:
        fixed |= model_classes.scorer_args(weights)
    elif weights.backbone.bare:
        fixed |= model_classes.readout_args(weights)
    if weights.backbone.vision_file:
        # vLLM reads the folder of the vision encoder, which has the whole model's config.
        *text_files, _ = map(str, weights.backbone.files())
        fixed |= {"model": str(weights.backbone.config_file.parent), "tokenizer": fixed["model"]}
        fixed |= {"load_format": "safetensors", "additional_config": {TEXT_FILES: text_files}}
        fixed["hf_overrides"] = {"architectures": [weights.backbone.architecture]}
    if weights.adapter or weights.scorer or weights.backbone.vision_file:
        fixed["worker_extension_cls"] = EXTENSION
    if weights.adapter and not lora:
        fixed |= vllm_adapter.merging_args(weights, weights.adapter)
    if lora:
        if lora.rank > _LORA_RANKS[-1]:
            raise CheckpointError(f"{lora.folder}: the rank is {lora.rank}; vLLM takes {_LORA_RANKS[-1]}.")
        fixed["max_lora_rank"] = min(rank for rank in _LORA_RANKS if rank >= lora.rank)
    if taken := sorted(fixed.keys() & settings.engine_args.keys()):
        raise SettingsError(
            f"engine_args cannot set {', '.join(taken)}. Sayso sets that itself, from the checkpoint and "
            "from the settings dtype, context_limit, max_images, image_args and tensor_parallel."
        )
    arguments = tuning | given | fixed
    caches, speculates = arguments["enable_prefix_caching"], any(map(arguments.get, _SPECULATION))
    if hybrid and not vllm_scheduler.is_active(arguments["scheduler_cls"], caches=caches, speculates=speculates):
        # With a unit, vLLM's own scheduler can copy a block in the step that fills it, and its CUDA worker then dies.
        del arguments["prefix_match_unit"]
        if given.get("prefix_match_unit"):
            logging.getLogger("sayso").warning("prefix_match_unit is left out: only Sayso's scheduler makes it safe.")
    if weights.causal and not weights.scorer and not _has_quantized_head(weights.backbone):
        arguments["hf_overrides"] = _with_float32_head(arguments.get("hf_overrides") or {}, weights.backbone)
    return arguments


def _with_float32_head(overrides: dict[str, Any], backbone: Backbone) -> dict[str, Any]:
    """In bfloat16, logits between 32 and 64 are multiples of 0.25, and probabilities would come in coarse steps."""
    head = {"head_dtype": overrides.get("head_dtype", "float32")}
    if backbone.multimodal and "text_config" in backbone.source.read_json(CONFIG):
        # Some multimodal classes build their text model from this part of the config alone.
        return overrides | head | {"text_config": head | overrides.get("text_config", {})}
    return overrides | head


def _has_quantized_head(backbone: Backbone) -> bool:
    """Such a head has scales beside its weights, and vLLM can run it only in the model's own type."""
    for file in backbone.files() if backbone.quantized else ():
        with safe_open(file, "pt") as tensors:
            if any(f"{HEAD}." in name and "scale" in name for name in tensors.keys()):  # noqa: SIM118
                return True
    return False
