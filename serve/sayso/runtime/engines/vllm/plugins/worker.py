"""Code that runs inside vLLM's worker process."""

import pickle
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from sayso.runtime.engines.vllm.plugins.loader import Loader
from sayso.runtime.engines.vllm.plugins.pooler import ScorerPooler


class Extension:
    """vLLM mixes this into its worker class. Naming it is also what makes each worker register Sayso's loader."""

    model_runner: Any
    vllm_config: Any
    device: Any

    def sayso_has_merged(self) -> bool:
        return Loader.has_merged

    def sayso_attach_scorer(self, pickled: bytes) -> None:
        """Puts the checkpoint's own head in the place of the pooler that the model was built with."""
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            model.pooler = ScorerPooler(model.pooler.get_supported_tasks(), pickle.loads(pickled).load(self.device))

    def sayso_convert_head_once(self) -> None:
        """On a CPU, vLLM would convert the whole head to float32 again in every step."""

        @cache
        def converted(head: Any) -> Any:
            return SimpleNamespace(quant_method=head.quant_method, weight=head.weight.float())

        def apply(vllms_own: Any, head: Any, *args: Any) -> Any:
            return vllms_own(converted(head), *args)

        for module in self.model_runner.get_model().modules():
            if isinstance(module, LogitsProcessor) and module.head_dtype != self.vllm_config.model_config.dtype:
                module._apply_head = partial(apply, module._apply_head)

    def sayso_unapplied_layers(self, adapter_id: int) -> list[str]:
        """Returns the adapter's layers that vLLM loaded but found no module for."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(set(manager.get_adapter(adapter_id).loras) - set(manager.modules))
