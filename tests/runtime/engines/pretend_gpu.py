"""Runs what vLLM decides in Python on its CUDA platform, with a GPU that is only a compute capability.

No kernel runs. A process has one platform for life, so these functions need a process of their own.
"""

import functools
import inspect
import os
import pkgutil
import sys
from unittest import mock

import pytest

from sayso.operation.settings import ModelSettings
from sayso.runtime.engines.vllm import vllm_args
from sayso.runtime.engines.vllm.engine import _arguments
from sayso.runtime.engines.vllm.plugins import scheduler as vllm_scheduler
from sayso.runtime.formats import open_checkpoint

BLOCK = 832


def install():
    # An earlier test of vLLM on the CPU leaves this in the parent process, and it turns the graphs off.
    os.environ.pop("TORCH_COMPILE_DISABLE", None)
    import torch

    vllm_args.set_environment("cuda")
    for kernels in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{kernels}"] = mock.MagicMock()
    # vLLM asks its kernels this while it is imported.
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: False
    torch.cuda.get_device_capability = mock.Mock(return_value=(8, 0))
    torch.cuda.get_device_name = mock.Mock(return_value="NVIDIA A100")
    torch.cuda.get_device_properties = mock.Mock(return_value=mock.Mock(total_memory=80 * 2**30))
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    vllm.platforms._current_platform = NonNvmlCudaPlatform()


@functools.cache
def config_of(folder, merge=None, **engine_args):
    from vllm.usage.usage_lib import UsageContext

    settings = ModelSettings(model=str(folder), merge_adapter=merge, engine_args=engine_args)
    return _arguments(open_checkpoint(settings).weights, settings, "cuda").create_engine_config(UsageContext.LLM_CLASS)


def describe(folder, merge=None):
    """What vLLM makes of the arguments that Sayso gives it for this release."""
    config = config_of(folder, merge)
    graphs = config.compilation_config
    return {
        "architecture": config.model_config.architecture,
        "graphs": (graphs.cudagraph_mode.name, graphs.max_prefill_cudagraph_capture_tokens),
        "graphs_without_compiling": graphs.use_breakable_cudagraph,
        "our_scheduler": config.scheduler_config.get_scheduler_cls() is vllm_scheduler.scheduler,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "head": str(config.model_config.head_dtype),
        "unit": config.cache_config.prefix_match_unit,
        "rank": config.lora_config and config.lora_config.max_lora_rank,
    }


def model_classes(folder):
    """The modules of the class that vLLM would run this release in, and of its bases."""
    model = config_of(folder).model_config
    return [base.__module__ for base in model.registry.resolve_model_cls(model.architectures, model)[0].__mro__]


def loaded_by_clef(folder, names):
    """Which of the tensors with these names the class for Clef passes on to vLLM's loader."""
    from sayso.runtime.engines.vllm.plugins.models import SaysoClef

    model = SaysoClef.__new__(SaysoClef)
    model.model_config = config_of(folder).model_config
    with mock.patch.object(SaysoClef.__base__, "load_weights", lambda _, weights: [name for name, _ in weights]):
        return model.load_weights((name, None) for name in names)


def schedule(folder, waves, cancel=None, late=(), **cache):
    """Runs waves of (tokens, keep, the state's length) through the real scheduler. A wave's prompts arrive together.

    Returns the steps of the last wave. Each maps a prompt's number to the range of its tokens that the step computes.
    The prompt with the number `cancel` is cancelled after the first step, and the `late` prompts arrive then.
    """
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import RequestStatus

    scheduler = scheduler_of(config_of(folder), **cache)
    for wave in waves:
        requests, steps = {str(name): add(scheduler, str(name), *prompt) for name, prompt in enumerate(wave)}, []
        while scheduler.get_num_unfinished_requests():
            step = scheduler.schedule()
            counts, copies = step.num_scheduled_tokens, step.kv_cache_block_copies or ()
            assert not {source for source, _ in copies} & {target for _, target in copies}
            ends = {name: requests[name].num_computed_tokens for name in counts}
            steps.append({int(name): (end - counts[name], end) for name, end in ends.items()})
            sampled = [[0] if end == requests[name].num_prompt_tokens else [] for name, end in ends.items()]
            scheduler.update_from_output(step, ModelRunnerOutput(list(counts), sampled))
            scheduler.finish_requests(str(cancel), RequestStatus.FINISHED_ABORTED)
            for name, prompt in enumerate(late if len(steps) == 1 else (), len(wave)):
                requests[str(name)] = add(scheduler, str(name), *prompt)
    return steps


def add(scheduler, name, tokens, keep, state):
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher
    from vllm.v1.request import Request

    params = SamplingParams(max_tokens=1, extra_args={vllm_scheduler.KEEP: keep, vllm_scheduler.STATE: state})
    hasher = get_request_block_hasher(scheduler.hash_block_size, sha256)
    scheduler.add_request(request := Request(name, tokens, params, None, block_hasher=hasher))
    return request


def start_without(folder, owner, name):
    """Builds the scheduler over a vLLM in which one class has renamed a method or an attribute."""
    kind = pkgutil.resolve_name(owner)
    with pytest.MonkeyPatch.context() as patch:
        for _, method in inspect.getmembers(kind, inspect.isfunction):
            names = tuple("renamed" if each == name else each for each in method.__code__.co_names)
            patch.setattr(method, "__code__", method.__code__.replace(co_names=names))
        patch.delattr(kind, name, raising=False)
        scheduler_of(config_of(folder))


def scheduler_of(config, block=BLOCK, blocks=200, checkpoints=True, device="cuda"):
    """Over the cache that a worker would report: two recurrent groups and one of attention.

    `checkpoints` says whether the recurrent kernels can leave a snapshot in the middle of a step.
    """
    import torch
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import init_none_hash, resolve_kv_cache_block_sizes
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
    from vllm.v1.structured_output import StructuredOutputManager

    init_none_hash(sha256)
    cache, config.device_config.device_type = config.cache_config, device
    cache.block_size, cache.mamba_block_size, cache.num_gpu_blocks = block, block, blocks
    attention = FullAttentionManager.layer_config(AttentionSpec(block, num_kv_heads=1, head_size=128, dtype=torch.half))
    recurrent = MambaManager.layer_config(
        MambaSpec(block, shapes=((1, 1),), dtypes=(torch.float32,)),
        enable_prefix_caching=True,
        num_prefill_checkpoint_blocks=int(checkpoints),
        prefill_checkpoint_alignment=64 if checkpoints else None,
    )
    layers = {"recurrent": recurrent, "more recurrent": recurrent, "attention": attention}
    groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
    layout = KVCacheConfig(cache.num_gpu_blocks, [], groups, cache.prefix_cache_retention_interval)
    block, unit = resolve_kv_cache_block_sizes(layout, config)
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=layout,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block,
        hash_block_size=unit,
    )
