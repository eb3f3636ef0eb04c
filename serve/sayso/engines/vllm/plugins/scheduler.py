"""Runs in vLLM's engine process, and keeps a hybrid model's cache for the states.

A snapshot of the recurrent layers is as large as some 3,000 tokens of state. Every prompt holds one while it runs,
and would leave it behind. No later prompt continues a question, so those would do nothing but push the states out.
A snapshot also costs a step of the engine, since the prompt must stop where it is taken.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

NAME = f"{__name__}.scheduler"
# The key in a request's `extra_args`.
TRANSIENT = "sayso_transient"
# The share of the cache that running prompts may take, unless that leaves a batch fewer prompts than this.
RUNNING_SHARE = 1 / 3
FEWEST_RUNNING = 8
# A state of so many blocks is also kept at its last whole one, in case it comes back with another ending.
SECOND_SNAPSHOT_BLOCKS = 4


def scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """vLLM calls this in place of a scheduler class. It returns vLLM's usual scheduler, with our changes."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    built = kind(vllm_config=vllm_config, **arguments)
    if not vllm_config.cache_config.enable_prefix_caching:
        return built
    _cache_only_what_is_new_and_wanted(built.kv_cache_manager, built.hash_block_size)
    # Speculation moves the snapshots.
    if built.mamba_partial_cache_hit and not vllm_config.speculative_config:
        unit = None if built.mamba_has_prefill_checkpoint_blocks else built.hash_block_size
        built._mamba_block_aligned_split = partial(next_chunk, built._mamba_block_aligned_split, built.block_size, unit)
    if vllm_config.scheduler_config.max_num_active_seqs is None:
        # A running prompt holds a block in each group of layers.
        cache = built.kv_cache_config
        room = int(RUNNING_SHARE * cache.num_blocks / len(cache.kv_cache_groups))
        built.max_num_active_reqs = min(built.max_num_active_reqs, max(room, FEWEST_RUNNING))
    return built


def next_chunk(
    vllms_own: Callable[..., int], block: int, unit: int | None, request: Any, room: int, *found: int
) -> int:
    """Returns how many tokens the next step computes. vLLM would stop at the prompt's last block and last unit.

    There is no `unit` where the kernels take a snapshot without stopping, as CUDA's do. They take one only at the
    prompt's last unit, and only in a step that crosses a block's end.
    """
    start, end = request.num_computed_tokens + sum(found), request.num_prompt_tokens
    last_block, fits = (end - 1) // block * block, 0 < room == end - start
    if fits and _is_transient(request) and start >= last_block:
        return room
    # The boundary is where vLLM has seen another prompt part from this one.
    if not fits or request.shared_prefix_boundary > start:
        return vllms_own(request, room, *found)
    if unit:
        stops = [end] if _is_transient(request) else [end, (end - 1) // unit * unit]
        if start % block:
            # A block that is begun may be cached as whole, so it must be filled.
            stops.append(start - start % block + block)
    else:
        stops = [start + vllms_own(request, room, *found)]
    if not _is_transient(request) and last_block - start >= SECOND_SNAPSHOT_BLOCKS * block:
        stops.append(last_block)
    return int(min(stop for stop in stops if stop > start) - start)


def _is_transient(request: Any) -> bool:
    return TRANSIENT in (getattr(request.sampling_params, "extra_args", None) or ())


def _cache_only_what_is_new_and_wanted(manager: Any, unit: int) -> None:
    """A block that was never cached is the first to be used again."""
    allocate_slots, cache_blocks = manager.allocate_slots, manager.coordinator.cache_blocks

    def allocate(request: Any, *args: Any, **kwargs: Any) -> Any:
        if (hit := kwargs.get("num_new_computed_tokens")) is not None:
            # vLLM would keep a second copy of the last block of a prompt that found its own snapshot.
            request.sayso_was_cached = request.num_prompt_tokens - hit <= unit
        return allocate_slots(request, *args, **kwargs)

    def cache(request: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_transient(request) and not getattr(request, "sayso_was_cached", False):
            cache_blocks(request, *args, **kwargs)

    manager.allocate_slots, manager.coordinator.cache_blocks = allocate, cache
