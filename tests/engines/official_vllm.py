"""Drives our vLLM engine against whichever vLLM is first on the path, with only the engine core left out.

Arguments go through vLLM's own validation, calls are bound to its signatures, and replies are its own classes.
"""

import asyncio
import inspect
import json
import re
import sys
from unittest import mock

from PIL import Image

from sayso.decision import Question, Request
from sayso.engines import vllm_args
from sayso.engines.protocol import Export, Prefix, Prompt
from sayso.engines.vllm import VllmEngine
from sayso.engines.vllm_scheduler import scheduler
from sayso.formats import open_checkpoint
from sayso.image_sources import read_sources
from sayso.settings import ModelSettings

IMAGES = read_sources([Image.new("RGB", (900, 700))], 1)


async def drive(folder, device):
    import torch
    import vllm
    from vllm.logprobs import Logprob
    from vllm.platforms import current_platform
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.async_llm import AsyncLLM

    # Without a GPU there is no platform. Naming a device is all that building a config needs.
    type(current_platform).device_type = "cpu"
    llm = mock.create_autospec(AsyncLLM, instance=True)
    llm.collective_rpc.return_value = [[]]
    llm.errored = False
    llm.engine_core = mock.MagicMock()

    def from_engine_args(*args, **kwargs):
        bound = signature.bind(*args, **kwargs).arguments
        llm.vllm_config = bound["engine_args"].create_engine_config(bound["usage_context"])
        llm.vllm_config.cache_config.num_gpu_blocks = 1000
        return llm

    async def generate(prompt, params, request_id, **_):
        params.verify(llm.vllm_config.model_config, None, llm.vllm_config.structured_outputs_config, None)
        logprobs = [{label: Logprob(-5.0) for label in params.logprob_token_ids}]
        completion = vllm.CompletionOutput(0, "", [0], None, logprobs)
        tokens = prompt["prompt_token_ids"]
        yield vllm.RequestOutput(request_id, None, tokens, None, [completion], True, num_cached_tokens=2)

    async def encode(prompt, params, request_id, **_):
        params.verify(llm.vllm_config.model_config)
        assert params.task == "classify"
        yield vllm.PoolingRequestOutput(request_id, vllm.PoolingOutput(torch.zeros(255)), [], 0, True)

    llm.generate.side_effect, llm.encode.side_effect = generate, encode
    signature = inspect.signature(AsyncLLM.from_engine_args)
    settings = ModelSettings(model=folder)
    checkpoint = open_checkpoint(settings)
    weights = checkpoint.weights
    with mock.patch.object(AsyncLLM, "from_engine_args", from_engine_args):
        engine = await VllmEngine.start(weights, settings, device, Export("example/jade", through_ray=True))
    assert llm.vllm_config.model_config.served_model_name == "example/jade"
    assert (llm.vllm_config.scheduler_config.get_scheduler_cls() is scheduler) == bool(engine.checkpoint_unit)
    labels = weights.labels[: engine.max_labels]
    reply = await engine.score(Prompt(Prefix([1, 2]), [3], labels), labels)
    assert (list(reply.logprobs), reply.cached_tokens) == (list(labels), 2 * weights.causal)
    assert engine.is_sparing == bool(engine.checkpoint_unit)
    assert weights.causal == llm.vllm_config.cache_config.enable_prefix_caching
    assert getattr(llm.vllm_config.model_config.hf_text_config, "is_causal", True) == weights.causal
    if weights.processor:
        # The real renderer, which must give an image the same tokens as the model's own processor does.
        llm.renderer = renderer_from_config(llm.vllm_config)
        request = Request("Wet.", (Question("q", "noul", None, {"false": None, "true": None}),), images=IMAGES)
        [prompt] = checkpoint.prompts(request)
        await engine.score(prompt, prompt.labels)
    await engine.check()
    engine.close()
    lora = llm.vllm_config.lora_config
    [architecture] = llm.vllm_config.model_config.architectures
    return [vllm.__version__, architecture, engine.checkpoint_unit, lora and lora.max_lora_rank]


def check_what_our_code_inside_vllm_reads():
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.model_manager import LoRAModelManager
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.core_client import MPClient
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.request import Request as EngineRequest
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    for owner, attribute in [
        (LoRAModelRunnerMixin, "self.lora_manager ="),
        (WorkerLoRAManager, "self._adapter_manager ="),
        (LoRAModelManager, "def get_adapter(self, adapter_id"),
        (LoRAModelManager, "self.modules:"),
        (LoRAModel, "self.loras:"),
        (AsyncLLM, "self.vllm_config ="),
        (AsyncLLM, "def errored("),
        (AsyncLLM, "self.engine_core ="),
        (MPClient, "self.resources.engine_manager ="),
        (CoreEngineProcManager, "self.processes:"),
        (EngineCore, "= Scheduler(\n            vllm_config=vllm_config,"),
        (Scheduler, "self.kv_cache_manager ="),
        (Scheduler, "self.kv_cache_config = kv_cache_config"),
        (Scheduler, "self.hash_block_size = hash_block_size"),
        (Scheduler, "self.scheduler_config.max_num_active_seqs"),
        (Scheduler, "num_running >= self.max_num_active_reqs"),
        (Scheduler, "self.kv_cache_manager.allocate_slots("),
        (Scheduler, "num_new_computed_tokens=num_new_local_computed_tokens,"),
        (Scheduler, "self.block_size = block_size"),
        (Scheduler, "self.mamba_partial_cache_hit ="),
        (Scheduler, "self.mamba_has_prefill_checkpoint_blocks ="),
        (EngineRequest, "self.num_prompt_tokens ="),
        (EngineRequest, "self.shared_prefix_boundary = 0"),
        (KVCacheManager, "self.coordinator.cache_blocks(request, "),
        (EngineRequest, "self.sampling_params ="),
    ]:
        assert attribute in inspect.getsource(owner), (owner, attribute)
    # Ours stands in for it, and takes its arguments by position.
    assert list(inspect.signature(Scheduler._mamba_block_aligned_split).parameters)[1:] == [
        *("request", "num_new_tokens", "num_new_local_computed_tokens", "num_external_computed_tokens")
    ]
    calls = re.findall(r"self\._mamba_block_aligned_split\(([^)]*)\)", inspect.getsource(Scheduler))
    assert calls
    assert not any("=" in arguments for arguments in calls)


if __name__ == "__main__":
    vllm_args.set_environment("cuda")
    check_what_our_code_inside_vllm_reads()
    print(json.dumps([asyncio.run(drive(folder, "cuda")) for folder in sys.argv[1:]]))
