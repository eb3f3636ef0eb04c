"""Engines read token ids and return one logprob for each label. They know nothing of questions."""

from sayso.checkpoint import Weights
from sayso.engines.memory import check_memory
from sayso.engines.protocol import Engine
from sayso.hardware import place
from sayso.settings import ModelSettings


async def load_engine(weights: Weights, settings: ModelSettings, export_as: str | None = None) -> Engine:
    """Inside a Ray replica, `export_as` turns on vLLM's own metrics, under that model name."""
    placement = place(settings)
    check_memory(weights, settings, placement)
    weights.fetch()
    if placement.engine == "vllm":
        from sayso.engines.vllm import VllmEngine

        return await VllmEngine.start(weights, settings, placement.device, export_as)
    from sayso.engines.transformers import TransformersEngine

    return TransformersEngine(weights, settings, placement.device)
