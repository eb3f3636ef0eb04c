"""Code that runs inside vLLM's worker process."""

import pickle
import sys
from collections.abc import Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from sayso.operation.patching import require_names
from sayso.runtime.engines.vllm.plugins.loader import Loader
from sayso.runtime.engines.vllm.plugins.pooler import ScorerPooler

_COPY = "copy_kv_cache_blocks_inplace"


def _copy_blocks(caches: Sequence[torch.Tensor], count: int, copies: Sequence[tuple[int, int]]) -> None:
    # Layers of different groups lie over the same memory.
    layers = {(each.data_ptr(), each.shape, each.stride(), each.dtype): each for each in caches}
    views = [torch.unflatten(layer, 0, (count, -1)) for layer in layers.values()]
    # In this order each source is read as it was before the step, as in vLLM's own function.
    for source, target in reversed(copies):
        for blocks in views:
            blocks[target] = blocks[source]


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

    def sayso_cut_head(self, labels: Sequence[int]) -> None:
        """Computes only the labels' logits. On a CPU, vLLM would convert and read the whole head in every step."""

        @cache
        def cut(head: Any) -> tuple[torch.Tensor, Any]:
            # Under tensor parallelism, a worker has one range of the head's rows.
            first, end = head.shard_indices.org_vocab_start_index, head.shard_indices.org_vocab_end_index
            rows = torch.tensor([label - first for label in labels if first <= label < end], dtype=torch.long)
            return rows, SimpleNamespace(quant_method=head.quant_method, weight=head.weight[rows].float())

        def apply(vllms_own: Any, head: Any, hidden: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            rows, part = cut(head)
            found = vllms_own(part, hidden, None if bias is None else bias[rows])
            logits: torch.Tensor = found.new_full((*hidden.shape[:-1], len(head.weight)), -torch.inf)
            return logits.index_copy_(-1, rows, found)

        for module in self.model_runner.get_model().modules():
            if isinstance(module, LogitsProcessor) and module.head_dtype != self.vllm_config.model_config.dtype:
                module._apply_head = partial(apply, module._apply_head)

    def sayso_copy_whole_blocks(self) -> None:
        """Each question begins with a copy of its state's snapshot, which on a CPU vLLM makes one byte at a time."""
        update_requests = type(self.model_runner).update_requests
        require_names(update_requests, _COPY)
        setattr(sys.modules[update_requests.__module__], _COPY, _copy_blocks)

    def sayso_unapplied_layers(self, adapter_id: int) -> list[str]:
        """Returns the adapter's layers that vLLM loaded but found no module for."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(set(manager.get_adapter(adapter_id).loras) - set(manager.modules))
