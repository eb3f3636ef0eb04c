"""The production engine: vLLM's `AsyncLLM`, with prefix caching."""

import dataclasses
import gc
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from sayso.checkpoint import Weights
from sayso.engines import vllm_adapter, vllm_args, vllm_readout, vllm_scheduler
from sayso.engines.protocol import Export, Prompt, Reply
from sayso.engines.reaper import Reaper
from sayso.engines.vllm_cache import BlockCache
from sayso.engines.vllm_images import ImageInputs
from sayso.errors import CheckpointError, EngineError, SaysoError, SettingsError, one_line
from sayso.settings import ModelSettings

_ADAPTER_ID = 1


class VllmEngine(BlockCache):
    name = "vllm"

    def __init__(self, llm: Any, weights: Weights) -> None:
        from vllm.lora.request import LoRARequest

        self._llm = llm
        self._reaper = Reaper(_processes(llm))
        self._adapter = LoRARequest("decision", _ADAPTER_ID, str(weights.adapter.folder)) if weights.adapter else None
        self._images = ImageInputs(llm)
        self._task = vllm_readout.task(weights)
        self._labels = weights.labels
        self._readout = weights.head.rows() if weights.head and self._task == "embed" else None
        self._request_ids = itertools.count()
        self.max_labels = vllm_args.MAX_LABELS if self._task == "generate" else len(weights.labels)
        cache, unit = llm.vllm_config.cache_config, None
        if llm.vllm_config.model_config.is_hybrid and cache.enable_prefix_caching:
            unit = cache.prefix_match_unit or cache.block_size
        scheduling = llm.vllm_config.scheduler_config
        is_sparing = scheduling.scheduler_cls == vllm_scheduler.NAME and not scheduling.max_num_active_seqs
        super().__init__(cache.block_size, cache.num_gpu_blocks, unit, is_sparing)

    @classmethod
    async def start(cls, weights: Weights, settings: ModelSettings, device: str, export: Export | None = None) -> Self:
        vllm_args.set_environment(device)
        # vLLM reads an adapter's files once, and keeps it.
        with tempfile.TemporaryDirectory(prefix="sayso-adapter-") as folder:
            if weights.adapter and weights.adapter.has_bare_names:
                adapter = vllm_adapter.rewrite(weights, weights.adapter, Path(folder))
                weights = dataclasses.replace(weights, adapter=adapter)
            return await cls._start(weights, settings, device, export)

    @classmethod
    async def _start(cls, weights: Weights, settings: ModelSettings, device: str, export: Export | None) -> Self:
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        try:
            arguments = _arguments(weights, settings, device)
            # The offline class's batch sizes suit prefill; AsyncLLM's own default is 2,048 tokens.
            options: dict[str, Any] = {"usage_context": UsageContext.LLM_CLASS}
            if export:
                arguments.served_model_name = export.model
                options["stat_loggers"] = [_stat_logger(export)]
            engine = cls(AsyncLLM.from_engine_args(arguments, **options), weights)
        except SaysoError:
            raise
        except Exception as error:
            raise EngineError(f"vLLM did not start: {one_line(error)}") from error
        if not weights.adapter:
            return engine
        try:
            await engine._llm.add_lora(engine._adapter)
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

    async def score(self, prompt: Prompt, labels: Sequence[int], *, keep: bool = False) -> Reply:
        from vllm.inputs import tokens_input

        try:
            images, salt = prompt.prefix.images, prompt.prefix.salt
            request = await self._images.input(images, prompt.tokens, salt) if images else tokens_input(prompt.tokens)
            if salt:
                request["cache_salt"] = salt
            if self._task != "generate":
                return await self._pool(request, labels)
            # A prompt that could not be split has no prefix request to put its state in the cache.
            keep = keep or not prompt.prefix.tokens
            reply = await self._generate(request, labels, keep)
        except Exception as error:
            raise EngineError(f"vLLM failed: {one_line(error)}") from error
        self.note(prompt, reply.cached_tokens, keep=keep)
        return reply

    async def _generate(self, request: Any, labels: Sequence[int], keep: bool) -> Reply:
        from vllm import SamplingParams

        params = SamplingParams(
            temperature=0,
            max_tokens=1,
            detokenize=False,
            logprob_token_ids=list(labels),
            skip_clone=True,
            extra_args=None if keep else {vllm_scheduler.TRANSIENT: True},
        )
        outputs = self._llm.generate(request, params, str(next(self._request_ids)), lora_request=self._adapter)
        output = [output async for output in outputs][-1]
        logprobs = {label: entry.logprob for label, entry in output.outputs[0].logprobs[0].items()}
        return Reply(logprobs, output.num_cached_tokens or 0)

    async def _pool(self, request: Any, labels: Sequence[int]) -> Reply:
        from vllm import PoolingParams

        params = PoolingParams(task=self._task, use_activation=False)
        outputs = self._llm.encode(request, params, str(next(self._request_ids)))
        pooled = [output async for output in outputs][-1].outputs.data.float()
        logits = pooled if self._readout is None else self._readout @ pooled
        logprobs = dict(zip(self._labels, logits.double().log_softmax(-1).tolist(), strict=True))
        return Reply({label: logprobs[label] for label in labels}, 0)

    async def check(self) -> None:
        if self._llm.errored:
            raise EngineError("vLLM's engine process has died.")

    def close(self) -> None:
        self._llm.shutdown()
        self._reaper.close()
        # AsyncLLM's finalizer prints a traceback if it is left until the interpreter exits.
        del self._llm, self._images
        gc.collect()


def _processes(llm: Any) -> list[psutil.Process]:
    """The engine's core, and its workers."""
    cores = [psutil.Process(core.pid) for core in llm.engine_core.resources.engine_manager.processes]
    return [process for core in cores for process in (core, *core.children(recursive=True))]


def _stat_logger(export: Export) -> Any:
    if export.through_ray:
        from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger

        return RayPrometheusStatLogger
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    return PrometheusStatLogger


def _arguments(weights: Weights, settings: ModelSettings, device: str) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs

    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown := sorted(settings.engine_args.keys() - known):
        raise SettingsError(f"engine_args: vLLM has no argument named {', '.join(unknown)}.")
    arguments = AsyncEngineArgs(**vllm_args.engine_args(weights, settings, device, hybrid=False))
    if arguments.create_model_config().is_hybrid:
        return AsyncEngineArgs(**vllm_args.engine_args(weights, settings, device, hybrid=True))
    return arguments
