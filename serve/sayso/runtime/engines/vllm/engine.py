"""The production engine: vLLM's `AsyncLLM`, with prefix caching."""

import dataclasses
import gc
import itertools
import logging
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import psutil

from sayso.errors import CheckpointError, EngineCrashError, EngineError, SaysoError, SettingsError, one_line
from sayso.operation.settings import ModelSettings
from sayso.runtime.checkpoint import Weights, merging
from sayso.runtime.checkpoint.adapter import Adapter
from sayso.runtime.engines.base import Export, Output, Vocabulary
from sayso.runtime.engines.replies import logprob
from sayso.runtime.engines.vllm import adapter as vllm_adapter
from sayso.runtime.engines.vllm import cache_check, vllm_args
from sayso.runtime.engines.vllm.block_cache import BlockCacheEngine
from sayso.runtime.engines.vllm.image_inputs import ImageInputs
from sayso.runtime.engines.vllm.plugins import scheduler as vllm_scheduler
from sayso.runtime.engines.vllm.reaper import Reaper
from sayso.runtime.prompts import Prefix, Prompt

_ADAPTER_ID = 1
# On a GPU, Triton compiles two kernels for each new power of two of labels, and the request waits for that. So labels
# are padded to one of these counts, and each count is asked once at the start.
_LABEL_COUNTS = (8, 32, vllm_args.MAX_LABELS)


class VllmEngine(BlockCacheEngine):
    name = "vllm"

    def __init__(self, llm: Any, weights: Weights) -> None:
        from vllm.lora.request import LoRARequest

        self._llm = llm
        self._reaper = Reaper(_processes(llm))
        lora = weights.adapter if llm.vllm_config.lora_config else None
        self._adapter = LoRARequest("decision", _ADAPTER_ID, str(lora.folder)) if lora else None
        self._images = ImageInputs(llm)
        self._causal = weights.causal
        self._labels, self._scorer = weights.labels, weights.scorer
        # Which pooling task a scorer's requests name depends on the class that vLLM has chosen.
        self._task = ""
        self._request_ids = itertools.count()
        self.precision = str(llm.vllm_config.model_config.dtype)
        max_labels = vllm_args.MAX_LABELS if weights.causal else len(weights.labels)
        cache, unit = llm.vllm_config.cache_config, None
        if llm.vllm_config.model_config.is_hybrid and cache.enable_prefix_caching:
            unit = cache.prefix_match_unit or cache.block_size
        uses_custom_scheduler = bool(unit) and vllm_scheduler.is_active_in(llm.vllm_config)
        super().__init__(max_labels, unit, cache.block_size, cache.num_gpu_blocks, uses_custom_scheduler)

    @classmethod
    async def start(
        cls, weights: Weights, vocabulary: Vocabulary, settings: ModelSettings, device: str, export: Export | None
    ) -> Self:
        merging.check(weights, settings)
        vllm_args.set_environment(device)
        # vLLM reads an adapter's files once, and keeps it.
        with tempfile.TemporaryDirectory(prefix="sayso-adapter-") as folder, ExitStack() as on_failure:
            if weights.adapter and weights.adapter.needs_renaming and not merging.should_merge(weights, settings):
                adapter = vllm_adapter.rewrite(weights, weights.adapter, Path(folder))
                weights = dataclasses.replace(weights, adapter=adapter)
            with _explaining("vLLM did not start"):
                engine = cls(_launch(_arguments(weights, settings, device), device, export), weights)
            on_failure.callback(engine.close)
            await engine._prepare(weights, device)
            await cache_check.check(engine, weights, vocabulary, engine._llm.vllm_config, device)
            on_failure.pop_all()
        return engine

    async def _prepare(self, weights: Weights, device: str) -> None:
        if weights.adapter and self._adapter:
            await self._load_adapter(weights.adapter)
        elif weights.adapter and not all(await self._llm.collective_rpc("sayso_has_merged")):
            raise EngineError("vLLM loaded the base model without its adapter. Set merge_adapter to false.")
        extension = self._llm.vllm_config.parallel_config.worker_extension_cls
        speeds_up_cpu = device == "cpu" and extension == vllm_args.EXTENSION
        if speeds_up_cpu and self.snapshot_unit:
            await self._llm.collective_rpc("sayso_copy_whole_blocks")
        if weights.scorer:
            with _explaining("vLLM did not load the model's head"):
                await self._llm.collective_rpc("sayso_attach_scorer", args=(pickle.dumps(self._scorer),))
            self._task = next(task for task in await self._llm.get_supported_tasks() if task.startswith("token_"))
        elif weights.causal and device == "cuda":
            await self._compile_label_kernels()
        elif weights.causal and speeds_up_cpu:
            await self._llm.collective_rpc("sayso_cut_head", args=(weights.labels,))

    async def _load_adapter(self, adapter: Adapter) -> None:
        with _explaining("vLLM did not load the adapter"):
            await self._llm.add_lora(self._adapter)
            unapplied = (await self._llm.collective_rpc("sayso_unapplied_layers", args=(_ADAPTER_ID,)))[0]
        if unapplied:
            raise CheckpointError(
                f"{adapter.folder}: vLLM would silently drop {len(unapplied)} of the adapter's layers, such as "
                f"{unapplied[0]}. Leave lora_target_modules and enable_lora_embedding_modules out of engine_args."
            )

    async def _compile_label_kernels(self) -> None:
        label = self._labels[0]
        for count in _LABEL_COUNTS:
            await self.complete(Prompt(Prefix([label]), [label], (label,) * count))

    async def complete(self, prompt: Prompt, *, keep: int = 0) -> Output:
        from vllm.inputs import tokens_input

        await self.check()
        # A prompt that could not be split does not say where its state ends, so all of it is kept.
        keep = keep if prompt.prefix.tokens else len(prompt) - 1
        images, salt = prompt.prefix.images, prompt.prefix.salt
        ask = self._llm.generate if self._causal and not self._scorer else self._llm.encode
        try:
            request = await self._images.input(images, prompt.tokens, salt) if images else tokens_input(prompt.tokens)
            if salt:
                request["cache_salt"] = salt
            replies = ask(request, self._params(prompt, keep), str(next(self._request_ids)), lora_request=self._adapter)
            reply = [reply async for reply in replies][-1]
            logprobs, values = self._read(reply)
        except Exception as error:
            raise (EngineCrashError if self._llm.errored else EngineError)(f"vLLM failed: {one_line(error)}") from error
        self.record_request(prompt, cached := reply.num_cached_tokens or 0, keep=keep)
        found = [logprob(logprobs.get(label), label) for label in prompt.labels]
        return Output(found, values=values, computed_tokens=len(prompt) - cached)

    def _params(self, prompt: Prompt, keep: int) -> Any:
        from vllm import PoolingParams, SamplingParams

        if not self._causal:
            return PoolingParams(task="classify", use_activation=False)
        labels, state = prompt.labels, len(prompt.prefix.tokens)
        asked: dict[str, Any] = {vllm_scheduler.KEEP: keep, vllm_scheduler.STATE: state}
        if self._scorer:
            tail = len(prompt) if self._scorer.reads_state else len(prompt.suffix)
            asked |= {vllm_args.MARKS: prompt.marks, vllm_args.TAIL: tail if prompt.marks else 1}
            # Only a hybrid model has to choose which states are worth keeping.
            asked[vllm_scheduler.KEEP] = keep if self.snapshot_unit else state
            return PoolingParams(task=self._task, skip_reading_prefix_cache=False, extra_kwargs=asked)
        count = next(count for count in _LABEL_COUNTS if count >= len(labels))
        padded = [*labels, *[labels[-1]] * (count - len(labels))]
        return SamplingParams(
            temperature=0, max_tokens=1, detokenize=False, logprob_token_ids=padded, skip_clone=True, extra_args=asked
        )

    def _read(self, reply: Any) -> tuple[dict[int, float], list[float]]:
        """Returns the logprobs by label, or a scorer's values."""
        if self._scorer:
            return {}, reply.outputs.data.tolist()
        if self._causal:
            return {label: entry.logprob for label, entry in reply.outputs[0].logprobs[0].items()}, []
        return dict(zip(self._labels, reply.outputs.data.double().log_softmax(-1).tolist(), strict=True)), []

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
    """Returns the engine's core processes and their workers."""
    cores = [psutil.Process(core.pid) for core in llm.engine_core.resources.engine_manager.processes]
    return [process for core in cores for process in (core, *core.children(recursive=True))]


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except SaysoError:
        raise
    except Exception as error:
        raise EngineError(f"{failure}: {one_line(error)}") from error


def _launch(arguments: Any, device: str, export: Export | None) -> Any:
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.loggers import PrometheusStatLogger as Logger

    if export and export.through_ray:
        from vllm.v1.metrics.ray_wrappers import RayPrometheusStatLogger as Logger
    if export:
        arguments.served_model_name = export.model
    # On a GPU, the offline class's large batches suit prefill. A CPU gains little beyond the server's 2,048 tokens,
    # and a new request waits for the step that is running.
    usage = UsageContext.OPENAI_API_SERVER if device == "cpu" else UsageContext.LLM_CLASS
    return AsyncLLM.from_engine_args(arguments, usage_context=usage, stat_loggers=[Logger] if export else None)


def _arguments(weights: Weights, settings: ModelSettings, device: str) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs

    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    if unknown := sorted(settings.engine_args.keys() - known):
        raise SettingsError(f"engine_args: vLLM has no argument named {', '.join(unknown)}.")
    arguments = AsyncEngineArgs(**vllm_args.engine_args(weights, settings, device, hybrid=False))
    if settings.dtype == "auto" and arguments.dtype == "float16" and weights.backbone.dtype != "float16":
        logging.getLogger("sayso").warning("This GPU has no bfloat16, so the model runs in float16.")
    if arguments.create_model_config().is_hybrid:
        return AsyncEngineArgs(**vllm_args.engine_args(weights, settings, device, hybrid=True))
    return arguments
