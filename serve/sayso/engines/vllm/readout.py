"""How vLLM runs a bare backbone with a readout.

A causal one generates, with the readout as its language head, and so shares prefixes like any other model.
A non-causal one is a classifier, in vLLM's own class for d3.
"""

from typing import Any

from sayso.checkpoint import Weights
from sayso.checkpoint.backbone import CONFIG

_OURS = "SaysoReadout"


def engine_args(weights: Weights) -> dict[str, Any]:
    if not weights.causal:
        from vllm.config import PoolerConfig

        # vLLM finds its class by the checkpoint's files.
        return {
            "runner": "pooling",
            "pooler_config": PoolerConfig(task="classify", seq_pooling_type="LAST", use_activation=False),
            "enable_prefix_caching": False,
            "enable_chunked_prefill": False,
        }
    untied = {"tie_word_embeddings": False}
    # vLLM's fused Qwen3.5 gets CUDA graphs only if the model or its text model has one of Qwen's own class names.
    text_overrides = untied | {"architectures": ["Qwen3_5ForCausalLM"]}
    text_config = weights.backbone.source.read_json(CONFIG).get("text_config", {})
    return {
        "convert": "none",
        "model_class_overrides": {_OURS: f"sayso.engines.vllm.plugins.readout_model:{_OURS}"},
        "hf_overrides": {"architectures": [_OURS], **untied, "text_config": text_overrides},
        # vLLM reads this from the config only for architectures that it knows by name.
        "mamba_ssm_cache_dtype": text_config.get("mamba_ssm_dtype") or "auto",
    }
