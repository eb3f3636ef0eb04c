"""Which of vLLM's model classes runs a checkpoint that has no language head to generate with."""

from typing import Any

from sayso.runtime.checkpoint import Weights
from sayso.runtime.checkpoint.backbone import CONFIG
from sayso.runtime.checkpoint.head import CLEF_CONFIG


def scorer_args(weights: Weights) -> dict[str, Any]:
    """The model runs as a pooling model, and plugins/pooler.py then takes the place of its pooler."""
    arguments: dict[str, Any] = {"runner": "pooling", "convert": "embed"}
    if weights.backbone.bare:
        arguments["hf_overrides"] = {"architectures": [weights.backbone.architecture]}
    elif weights.backbone.source.has(CLEF_CONFIG):
        # vLLM would run such a folder in its own class for Clef, which lacks the fused kernels.
        arguments |= _fused(weights, "SaysoClef")
    return arguments if weights.shares_prefixes else arguments | {"enable_prefix_caching": False}


def readout_args(weights: Weights) -> dict[str, Any]:
    """A causal backbone generates, with the readout as its language head, and so shares prefixes like any other.

    A non-causal one is a classifier, in vLLM's own class for d3.
    """
    if not weights.causal:
        from vllm.config import PoolerConfig

        # vLLM finds its class by the checkpoint's files.
        return {
            "runner": "pooling",
            "pooler_config": PoolerConfig(task="classify", seq_pooling_type="LAST", use_activation=False),
            "enable_prefix_caching": False,
            "enable_chunked_prefill": False,
        }
    return {"convert": "none"} | _fused(weights, "SaysoReadout", tie_word_embeddings=False)


def _fused(weights: Weights, model_class: str, **overrides: Any) -> dict[str, Any]:
    """Returns the arguments that run the checkpoint in a class of plugins/models.py."""
    # vLLM's fused Qwen3.5 gets CUDA graphs only if the model or its text model has one of Qwen's own class names.
    text_overrides = overrides | {"architectures": ["Qwen3_5ForCausalLM"]}
    text_config = weights.backbone.source.read_json(CONFIG).get("text_config", {})
    return {
        "model_class_overrides": {model_class: f"sayso.runtime.engines.vllm.plugins.models:{model_class}"},
        "hf_overrides": {"architectures": [model_class], **overrides, "text_config": text_overrides},
        # vLLM reads this from the config only for architectures that it knows by name.
        "mamba_ssm_cache_dtype": text_config.get("mamba_ssm_dtype") or "auto",
    }
