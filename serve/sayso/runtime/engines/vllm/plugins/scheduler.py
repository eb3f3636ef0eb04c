"""Runs in vLLM's engine process. It computes a hybrid model's state once, and keeps nothing else in the cache.

A hybrid model can resume only from a snapshot of its recurrent layers, and a prompt must end an engine step to leave
one. So each prompt names the one position where it wants a snapshot, which is usually the end of its state. The first
prompt about a new state stops there, and the others wait for that step. In the next step they all go on together.

A snapshot is as large as some 3,000 tokens of state. No later prompt continues a question, so a snapshot of each
question would do nothing but push the states out.

A model with a scorer keeps nothing but its states either, hybrid or not. The scorer reads the hidden states of a
question's tokens, and a token that comes from the cache has none.
"""

import inspect
import pkgutil
from collections.abc import Callable
from operator import attrgetter
from typing import Any

NAME = f"{__name__}.scheduler"
# The key among a request's extra arguments. Its value is the number of leading tokens to keep in the cache.
KEEP = "sayso_keep"
# The share of the cache that running prompts may take, unless that leaves a batch fewer prompts than this.
RUNNING_SHARE = 1 / 3
FEWEST_RUNNING = 8
# A state of so many blocks is also kept at its last whole one, in case it comes back with another ending.
SECOND_SNAPSHOT_BLOCKS = 4
# The argument of vLLM's allocate_slots for the tokens that a starting prompt has found in the cache.
_FOUND = "num_new_computed_tokens"


def is_ours(scheduler_cls: object) -> bool:
    return isinstance(scheduler_cls, str) and inspect.unwrap(pkgutil.resolve_name(scheduler_cls)) is scheduler


def is_active(config: Any) -> bool:
    """Says whether vLLM runs with our changes under this config. Speculation would move the snapshots."""
    is_plain = config.cache_config.enable_prefix_caching and not config.speculative_config
    return bool(is_plain) and is_ours(config.scheduler_config.scheduler_cls)


def scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """vLLM calls this in place of a scheduler class. It returns vLLM's usual scheduler, with our changes.

    Each change reads the names that it uses before the first step, so a vLLM that lacks one does not start.
    """
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    built = kind(vllm_config=vllm_config, **arguments)
    if not is_active(vllm_config):
        return built
    if not vllm_config.model_config.is_hybrid:
        coordinator = built.kv_cache_manager.coordinator
        cache_blocks = coordinator.cache_blocks
        coordinator.cache_blocks = lambda request, tokens: cache_blocks(request, min(tokens, _kept(request)))
        return built
    unit = built.hash_block_size if built.mamba_partial_cache_hit else built.block_size

    def snapshot_of(request: Any) -> int:
        return int(_kept(request) // unit * unit)

    _stop_at_snapshots(built, snapshot_of)
    _cache_up_to_snapshots(built.kv_cache_manager.coordinator, snapshot_of)
    _compute_each_snapshot_once(built, snapshot_of)
    _share_snapshots_without_delay(built.kv_cache_manager)
    if vllm_config.scheduler_config.max_num_active_seqs is None:
        # A running prompt holds a block in each group of layers.
        cache = built.kv_cache_config
        room = int(RUNNING_SHARE * cache.num_blocks / len(cache.kv_cache_groups))
        built.max_num_active_reqs = min(built.max_num_active_reqs, max(room, FEWEST_RUNNING))
    return built


def _kept(request: Any) -> int:
    extra = request.pooling_params.extra_kwargs if request.pooling_params else request.sampling_params.extra_args
    return int((extra or {}).get(KEEP, 0))


def _stop_at_snapshots(built: Any, snapshot_of: Callable[[Any], int]) -> None:
    """vLLM would also stop at a prompt's last block and last unit, and at the end of a block that it has begun."""
    vllms_own, block = built._mamba_block_aligned_split, built.block_size

    def next_chunk(request: Any, room: int, *found: int) -> int:
        start, snapshot = request.num_computed_tokens + sum(found), snapshot_of(request)
        stop = request.num_prompt_tokens
        if start < snapshot:
            last_block = snapshot // block * block
            second_snapshot = last_block if last_block - start >= SECOND_SNAPSHOT_BLOCKS * block else 0
            # This is where vLLM has seen another prompt part from this one.
            fork = request.shared_prefix_boundary // block * block
            stop = min(stop for stop in (snapshot, second_snapshot, fork) if stop > start)
        return int(stop - start if 0 < stop - start <= room else vllms_own(request, room, *found))

    built._mamba_block_aligned_split = next_chunk


def _cache_up_to_snapshots(coordinator: Any, snapshot_of: Callable[[Any], int]) -> None:
    """A block that was never cached is the first to be used again."""
    cache_blocks = coordinator.cache_blocks

    def cache(request: Any, tokens: int) -> None:
        if tokens <= (snapshot := snapshot_of(request)):
            # vLLM keeps the snapshot at the last unit before a prompt's final token, so it is shown such a prompt.
            length, request.num_prompt_tokens = request.num_prompt_tokens, snapshot + 1
            cache_blocks(request, tokens)
            request.num_prompt_tokens = length

    coordinator.cache_blocks = cache


def _compute_each_snapshot_once(built: Any, snapshot_of: Callable[[Any], int]) -> None:
    """A prompt waits while a running one is on its way to the same snapshot. Other prompts may pass it."""
    from vllm.v1.request import RequestStatus

    manager, is_ready = built.kv_cache_manager, built._handle_blocked_waiting_request
    allocate_slots, new_step_starts = manager.allocate_slots, manager.new_step_starts
    if _FOUND not in inspect.signature(allocate_slots).parameters:
        raise AttributeError(f"vLLM's allocate_slots has no argument named {_FOUND}.")
    # By the snapshot's hash, the request that computes it.
    computing: dict[bytes, Any] = {}

    def hash_of(request: Any) -> bytes | None:
        units = snapshot_of(request) // built.hash_block_size
        return request.block_hashes[units - 1] if units else None

    def allocate(request: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = allocate_slots(request, *args, **kwargs)
        start = request.num_computed_tokens + kwargs.get(_FOUND, 0)
        if blocks is not None and start < snapshot_of(request) and (key := hash_of(request)):
            computing[key] = request
        return blocks

    def start_step() -> None:
        new_step_starts()
        # If that request was cancelled or preempted, the next one takes its place.
        for key, request in list(computing.items()):
            if request.status != RequestStatus.RUNNING or request.num_computed_tokens >= snapshot_of(request):
                del computing[key]

    manager.allocate_slots, manager.new_step_starts = allocate, start_step
    built._handle_blocked_waiting_request = lambda request: hash_of(request) not in computing and is_ready(request)


def _share_snapshots_without_delay(manager: Any) -> None:
    """When a prompt goes on past its snapshot, vLLM copies the snapshot aside and lets nobody use it for one step.

    All of a step's copies are made at once and before the model runs, so the others can copy from the original.
    That is also needed for right answers: no block may be copied in the same step in which a copy fills it.
    """
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager

    allocate_slots, take_copies = manager.allocate_slots, manager.take_kv_cache_block_copies
    groups = [group for group in manager.coordinator.single_type_managers if isinstance(group, MambaManager)]
    if not groups:
        raise AttributeError("vLLM has no MambaManager for this hybrid model's recurrent layers.")
    for group in groups:
        attrgetter("cached_blocks_this_step", "_pending_cow_copies")(group)

    def allocate(request: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = [len(group._pending_cow_copies) for group in groups]
        blocks = allocate_slots(request, *args, **kwargs)
        # A request that is only now starting makes a copy for its own use, and overwrites it in this step.
        if request.num_computed_tokens:
            for group, count in zip(groups, earlier, strict=True):
                group.cached_blocks_this_step -= {copy.block_hash for _, copy in group._pending_cow_copies[count:]}
        return blocks

    def copies_from_originals() -> tuple[list[Any], Any]:
        copies, retained = take_copies()
        original = {target: source for source, target in copies}
        return [copy._replace(src_block_id=original.get(copy[0], copy[0])) for copy in copies], retained

    manager.allocate_slots, manager.take_kv_cache_block_copies = allocate, copies_from_originals
