"""The production engine: vLLM's `AsyncLLM`, with prefix caching."""

import dataclasses
import gc
import itertools
from collections.abc import Sequence
from typing import Any, Self

from sayso.checkpoint import Weights
from sayso.engines import vllm_args, vllm_scheduler
from sayso.engines.protocol import Prompt, Reply
from sayso.errors import CheckpointError, EngineError, SaysoError, SettingsError, one_line
from sayso.settings import ModelSettings

_ADAPTER_ID = 1
# A hybrid model keeps a block in each group of layers; Qwen3.5 has three recurrent groups and one of attention.
_CACHE_GROUPS = 4


class VllmEngine:
    name = "vllm"
    max_labels = vllm_args.MAX_LABELS

    def __init__(self, llm: Any, adapter: Any) -> None:
        self._llm = llm
        self._adapter = adapter
        self._request_ids = itertools.count()
        self._cache = llm.vllm_config.cache_config
        self._blocks_used = 0
        self.checkpoint_unit: int | None = None
        if llm.vllm_config.model_config.is_hybrid and self._cache.enable_prefix_caching:
            self.checkpoint_unit = self._cache.prefix_match_unit or self._cache.block_size

    @classmethod
    async def start(cls, weights: Weights, settings: ModelSettings, device: str, export_as: str | None = None) -> Self:
        vllm_args.set_environment(device)
        from vllm.lora.request import LoRARequest
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        adapter = LoRARequest("decision", _ADAPTER_ID, str(weights.adapter.folder)) if weights.adapter else None
        try:
            arguments = _arguments(weights, settings, device)
            # The offline class's batch sizes suit prefill; AsyncLLM's own default is 2,048 tokens.
            options: dict[str, Any] = {"usage_context": UsageContext.LLM_CLASS}
            if export_as:
                from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger

                arguments.served_model_name = export_as
                options["stat_loggers"] = [RayPrometheusStatLogger]
            engine = cls(AsyncLLM.from_engine_args(arguments, **options), adapter)
        except SaysoError:
            raise
        except Exception as error:
            raise EngineError(f"vLLM did not start: {one_line(error)}") from error
        if not weights.adapter:
            return engine
        try:
            await engine._llm.add_lora(adapter)
            unapplied = (await engine._llm.collective_rpc("sayso_unapplied_layers", args=(_ADAPTER_ID,)))[0]
        except Exception as error:
            engine.close()
            raise EngineError(f"vLLM did not load the adapter: {one_line(error)}") from error
        if unapplied:
            engine.close()
            raise CheckpointError(
                f"{weights.adapter.folder}: vLLM would silently drop {len(unapplied)} of the adapter's "
                f"layers, such as {unapplied[0]}."
            )
        return engine

    @property
    def turnover(self) -> float:
        return self._blocks_used / int(self._cache.num_gpu_blocks)

    def footprint(self, tokens: int) -> float:
        blocks = _CACHE_GROUPS + tokens // int(self._cache.block_size)
        return blocks / int(self._cache.num_gpu_blocks) if self.checkpoint_unit else 0.0

    async def score(self, prompt: Prompt, labels: Sequence[int], *, keep: bool = False) -> Reply:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input

        # A prompt that could not be split has no prefix request to put its state in the cache.
        keep = keep or not prompt.prefix.tokens
        params = SamplingParams(
            temperature=0,
            max_tokens=1,
            detokenize=False,
            logprob_token_ids=list(labels),
            skip_clone=True,
            extra_args=None if keep else {vllm_scheduler.TRANSIENT: True},
        )
        try:
            outputs = self._llm.generate(
                tokens_input(prompt.tokens), params, str(next(self._request_ids)), lora_request=self._adapter
            )
            output = [output async for output in outputs][-1]
            logprobs = {label: entry.logprob for label, entry in output.outputs[0].logprobs[0].items()}
        except Exception as error:
            raise EngineError(f"vLLM failed: {one_line(error)}") from error
        cached = output.num_cached_tokens or 0
        # A prompt that is not kept still takes its blocks while it runs.
        self._blocks_used += _CACHE_GROUPS * ((len(prompt) - cached) // self._cache.block_size + 2)
        return Reply(logprobs, cached)

    def check(self) -> None:
        if self._llm.errored:
            raise EngineError("vLLM's engine process has died.")

    def close(self) -> None:
        self._llm.shutdown()
        # AsyncLLM's finalizer prints a traceback if it is left until the interpreter exits.
        del self._llm
        gc.collect()


def _arguments(weights: Weights, settings: ModelSettings, device: str) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs

    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown := sorted(settings.engine_args.keys() - known):
        raise SettingsError(f"engine_args: vLLM has no argument named {', '.join(unknown)}.")
    arguments = AsyncEngineArgs(**vllm_args.engine_args(weights, settings, device, hybrid=False))
    if arguments.create_model_config().is_hybrid:
        return AsyncEngineArgs(**vllm_args.engine_args(weights, settings, device, hybrid=True))
    return arguments
