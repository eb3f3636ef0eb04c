"""An account of vLLM's cache of blocks, in this process or behind a server."""

from sayso.runtime.engines.completions import CompletionEngine
from sayso.runtime.engines.vllm.plugins.scheduler import SECOND_SNAPSHOT_BLOCKS
from sayso.runtime.prompts import Prompt

# A hybrid model keeps a block in each group of layers; Qwen3.5 has three recurrent groups and one of attention.
_CACHE_GROUPS = 4


class BlockCacheEngine(CompletionEngine):
    """Estimates how much of the cache each request takes. `uses_custom_scheduler` says that plugins/scheduler runs."""

    def __init__(
        self, max_labels: int, unit: int | None, block_size: int, blocks: int, uses_custom_scheduler: bool = False
    ) -> None:
        super().__init__(max_labels, unit, stops_anywhere=uses_custom_scheduler)
        self.block_size, self._blocks = block_size, blocks

    def footprint(self, tokens: int) -> float:
        return self._blocks_for(tokens) / self._blocks if self.snapshot_unit else 0.0

    def record_request(self, prompt: Prompt, cached_tokens: int, *, keep: int = 0) -> None:
        new = len(prompt) - cached_tokens
        if not self.stops_anywhere:
            taken = (_CACHE_GROUPS if self.snapshot_unit else 1) * (new // self.block_size + 2)
        elif keep - cached_tokens >= (self.snapshot_unit or 1):
            taken = self._blocks_for(new)
        else:
            # A question that stays within a block reuses the blocks of the questions before it.
            crosses_block = cached_tokens // self.block_size < (len(prompt) - 1) // self.block_size
            taken = self._blocks_for(new) if crosses_block else 0
        self.turnover += taken / self._blocks

    def _blocks_for(self, tokens: int) -> int:
        whole = tokens // self.block_size
        return whole + _CACHE_GROUPS + (_CACHE_GROUPS - 1 if whole >= SECOND_SNAPSHOT_BLOCKS else 0)
