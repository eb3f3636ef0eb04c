"""Engines read token ids and return one logprob for each label, or a head's scores. They know nothing of questions."""

import asyncio

from sayso.errors import EngineError, SettingsError
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights
from sayso.runtime.engines.base import Engine, Export, Vocabulary
from sayso.runtime.engines.placement import check_memory, place

_CONNECT_SECONDS = 120


async def load_engine(
    weights: Weights, vocabulary: Vocabulary, settings: ModelSettings, export: Export | None = None
) -> tuple[Engine, Weights]:
    """Returns the engine and the weights as it runs them. A server may have a shorter context, or no vision."""
    if settings.is_remote:
        return await _connect(await asyncio.to_thread(weights.hashed), vocabulary, settings)
    placement = place(settings, weights)
    check_memory(weights, settings, placement)
    weights.fetch()
    weights = await asyncio.to_thread(weights.hashed)
    if placement.engine == "vllm":
        from sayso.runtime.engines.vllm.engine import VllmEngine

        return await VllmEngine.start(weights, vocabulary, settings, placement.device, export), weights
    if weights.encoder:
        from sayso.runtime.engines.transformers.encoders import EncoderEngine

        return EncoderEngine(weights, settings, placement.device), weights
    from sayso.runtime.engines.transformers.engine import TransformersEngine

    return TransformersEngine(weights, settings, placement.device), weights


async def _connect(weights: Weights, vocabulary: Vocabulary, settings: ModelSettings) -> tuple[Engine, Weights]:
    from sayso.runtime.engines.remote.llama_server import LlamaServerEngine
    from sayso.runtime.engines.remote.server import Server
    from sayso.runtime.engines.remote.vllm_http import VllmHttpEngine

    url, *others = settings.engine_url
    if others:
        raise SettingsError("Setting engine_url has several servers, and only a cluster has several replicas.")
    server = Server(url)
    try:
        kind = VllmHttpEngine if settings.engine == "vllm-http" else LlamaServerEngine
        async with asyncio.timeout(_CONNECT_SECONDS):
            connected = await kind.connect(server, weights, vocabulary, settings.engine_model)
    except BaseException as error:
        server.close()
        if isinstance(error, TimeoutError):
            raise EngineError(f"{url}: It did not answer in {_CONNECT_SECONDS} s.") from None
        if isinstance(error, LookupError | TypeError | AttributeError):
            raise EngineError(f"{url}: Its answers are not those of {settings.engine}.") from error
        if isinstance(error, EngineError | SettingsError):
            raise type(error)(f"{url}: {error}") from None
        raise
    server.is_started = True
    return connected
