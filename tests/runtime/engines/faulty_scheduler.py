"""Sayso's scheduler, changed to cache snapshots at wrong positions. It runs in vLLM's engine process."""

from functools import partial, wraps

from sayso.runtime.engines.vllm.plugins.scheduler import scheduler


@wraps(scheduler)
def wrong_at_a_states_end(**arguments):
    """A prompt does not stop at its state's end, and the recurrent state of its very end is cached there."""
    built = scheduler(**arguments)
    coordinator, unit = built.kv_cache_manager.coordinator, built.hash_block_size
    split, cache_blocks = built._mamba_block_aligned_split, coordinator.cache_blocks

    def never_stop_within_a_block(request, room, *found):
        start, tokens = request.num_computed_tokens + sum(found), split(request, room, *found)
        return room if (start + tokens) % built.block_size else tokens

    built._mamba_block_aligned_split = never_stop_within_a_block
    coordinator.cache_blocks = lambda request, tokens: cache_blocks(request, tokens // unit * unit)
    return built


@wraps(scheduler)
def wrong_at_a_blocks_end(**arguments):
    """A prompt runs past the end of a block that it has begun, and the block is cached as if it had been filled."""
    built = scheduler(**arguments)
    for manager in built.kv_cache_manager.coordinator.single_type_managers:
        manager._record_mid_block_states = lambda *_: None
    return built


@wraps(scheduler)
def wrong_in_the_next_step(**arguments):
    """A prompt copies a snapshot from a block that is itself being filled in that step."""
    built = scheduler(**arguments)
    manager = built.kv_cache_manager
    manager.take_kv_cache_block_copies = partial(type(manager).take_kv_cache_block_copies, manager)
    return built
