"""An account of vLLM's cache of blocks, in this process or behind a server."""

from dataclasses import dataclass

from sayso.core.prompts import Prompt
from sayso.engines.vllm.plugins.scheduler import SECOND_SNAPSHOT_BLOCKS

# A hybrid model keeps a block in each group of layers; Qwen3.5 has three recurrent groups and one of attention.
_CACHE_GROUPS = 4


@dataclass(slots=True)
class BlockCache:
    """The part of the `Engine` protocol that is about the cache."""

    block_size: int
    blocks: int
    snapshot_unit: int | None
    # Whether `vllm_scheduler` decides what is cached, and how many prompts run.
    uses_custom_scheduler: bool = False
    _used: int = 0

    @property
    def turnover(self) -> float:
        return self._used / self.blocks

    def footprint(self, tokens: int) -> float:
        return self._taken(tokens) / self.blocks if self.snapshot_unit else 0.0

    def record_request(self, prompt: Prompt, cached_tokens: int, *, keep: bool = True) -> None:
        new = len(prompt) - cached_tokens
        if not self.uses_custom_scheduler:
            self._used += _CACHE_GROUPS * (new // self.block_size + 2)
        elif keep:
            self._used += self._taken(new) if new > (self.snapshot_unit or 0) else 0
        elif cached_tokens // self.block_size < (len(prompt) - 1) // self.block_size:
            # Questions that stay within a block take turns in the blocks of those before them.
            self._used += self._taken(new)

    def _taken(self, tokens: int) -> int:
        whole = tokens // self.block_size
        return whole + _CACHE_GROUPS + (_CACHE_GROUPS - 1) * (whole >= SECOND_SNAPSHOT_BLOCKS)
