"""How vLLM runs a bare backbone with a readout.

A causal one generates, with the readout as its language head, and so shares prefixes like any other model.
A non-causal one is pooled: by vLLM's own class for d3 where it has one, else to a hidden state that we multiply.
"""

from typing import Any, Literal

from sayso.checkpoint import Weights
from sayso.checkpoint.backbone import CONFIG

Task = Literal["generate", "classify", "embed"]

_D3 = "D3ForSequenceClassification"
_OURS = "SaysoReadout"


def task(weights: Weights) -> Task:
    if weights.causal:
        return "generate"
    from vllm.model_executor.models.registry import ModelRegistry

    return "classify" if _D3 in ModelRegistry.get_supported_archs() else "embed"


def engine_args(weights: Weights) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if not weights.causal:
        from vllm.config import PoolerConfig

        arguments = {
            "runner": "pooling",
            "pooler_config": PoolerConfig(task=task(weights), seq_pooling_type="LAST", use_activation=False),
            "enable_prefix_caching": False,
            "enable_chunked_prefill": False,
        }
    if task(weights) == "classify":
        # vLLM finds that class by the checkpoint's files.
        return arguments
    overrides = {"tie_word_embeddings": False, "is_causal": weights.causal}
    text_config = weights.backbone.source.read_json(CONFIG).get("text_config", {})
    return arguments | {
        "convert": "none" if weights.causal else "embed",
        "model_class_overrides": {_OURS: f"sayso.engines.vllm_readout_model:{_OURS}"},
        "hf_overrides": {"architectures": [_OURS], **overrides, "text_config": overrides},
        # vLLM reads this from the config only for architectures that it knows by name.
        "mamba_ssm_cache_dtype": text_config.get("mamba_ssm_dtype") or "auto",
    }
