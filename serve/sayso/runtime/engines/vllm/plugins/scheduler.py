"""Runs in vLLM's engine process. It computes a hybrid model's state once, and keeps nothing else in the cache.

A hybrid model can resume only from a snapshot of its recurrent layers, and a prompt must end an engine step to leave
one. So each prompt names the one position where it wants a snapshot, which is usually the end of its state. The first
prompt about a new state stops there, and the others wait for that step. In the next step they all go on together.
A *fork* is where two states part, as at the end of a shared opening. It gets a snapshot in the same way.

A snapshot is as large as some 3,000 tokens of state. No later prompt continues a question, so a snapshot of each
question would do nothing but push the states out.

A model with a scorer keeps nothing but its states either, hybrid or not. The scorer reads the hidden states of a
question's tokens, and a token that comes from the cache has none.
"""

import inspect
import pkgutil
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from sayso.operation.patching import require_names
from sayso.runtime.engines.completions import MIN_SAVING

NAME = f"{__name__}.scheduler"
# The key among a request's extra arguments. Its value is the number of leading tokens to keep in the cache.
KEEP = "sayso_keep"
# The key for the length of its state, whose opening may be worth keeping even if the state is not.
STATE = "sayso_state"
# The share of the cache that running prompts may take, unless that leaves a batch fewer prompts than this.
RUNNING_SHARE = 1 / 3
FEWEST_RUNNING = 8
# A state of so many blocks is also kept at its last whole one, in case it comes back with another ending.
SECOND_SNAPSHOT_BLOCKS = 4
# On a CPU, a step of so many tokens already takes much longer than reading the weights.
FIRST_STEP = 256
# The forks are looked for among so many units of recent states, which take about 10 MB.
_REMEMBERED_UNITS = 2**16


def is_active(scheduler_cls: object, *, caches: bool, speculates: bool) -> bool:
    """Says whether vLLM runs with our changes under these arguments. Speculation would move the snapshots."""
    is_ours = isinstance(scheduler_cls, str) and inspect.unwrap(pkgutil.resolve_name(scheduler_cls)) is scheduler
    return is_ours and caches and not speculates


def is_active_in(config: Any) -> bool:
    caches, speculates = config.cache_config.enable_prefix_caching, bool(config.speculative_config)
    return is_active(config.scheduler_config.scheduler_cls, caches=caches, speculates=speculates)


def scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """vLLM calls this in place of a scheduler class. It returns vLLM's usual scheduler, with our changes.

    Each change reads the names that it uses before the first step, so a vLLM that lacks one does not start.
    """
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    kind = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    built = kind(vllm_config=vllm_config, **arguments)
    if not is_active_in(vllm_config):
        return built
    if not vllm_config.model_config.is_hybrid:
        coordinator = built.kv_cache_manager.coordinator
        cache_blocks = coordinator.cache_blocks
        coordinator.cache_blocks = lambda request, tokens: cache_blocks(request, min(tokens, _argument(request, KEEP)))
        return built
    snapshots = _Snapshots(built, is_cpu=vllm_config.device_config.device_type == "cpu")
    _stop_at_snapshots(built, snapshots)
    _cache_up_to_snapshots(built.kv_cache_manager.coordinator, snapshots)
    _compute_each_snapshot_once(built, snapshots)
    _share_snapshots_without_delay(built.kv_cache_manager)
    if vllm_config.scheduler_config.max_num_active_seqs is None:
        # A running prompt holds a block in each group of layers.
        cache = built.kv_cache_config
        room = int(RUNNING_SHARE * cache.num_blocks / len(cache.kv_cache_groups))
        built.max_num_active_reqs = min(built.max_num_active_reqs, max(room, FEWEST_RUNNING))
    return built


def _argument(request: Any, key: str) -> int:
    extra = request.pooling_params.extra_kwargs if request.pooling_params else request.sampling_params.extra_args
    return int((extra or {}).get(key, 0))


class _Snapshots:
    """Where a prompt leaves snapshots. It finds the forks by vLLM's hashes, each of which stands for a whole prefix."""

    def __init__(self, built: Any, *, is_cpu: bool) -> None:
        self._built, self._is_cpu, self._block = built, is_cpu, built.block_size
        self._unit: int = built.hash_block_size if built.mamba_partial_cache_hit else built.block_size
        self._hashes_in_unit = self._unit // built.hash_block_size
        # For each prefix of a recent state, the prefix that is one unit longer in the first such state.
        self._longer: dict[bytes, bytes] = {}
        # For each prefix where other states have parted from that one, a few of their longer prefixes.
        self._branches: dict[bytes, set[bytes]] = {}
        # The tokens that each prompt found in the cache.
        self._found: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def note(self, request: Any) -> None:
        if len(self._longer) > _REMEMBERED_UNITS:
            # This loses little, because the forks' snapshots stay in the cache.
            self._longer, self._branches = {}, {}
        for prefix, longer in pairwise(self._prefixes(request)):
            if self._longer.setdefault(prefix, longer) != longer:
                branches = self._branches.setdefault(prefix, set())
                if len(branches) * self._unit < MIN_SAVING:
                    branches.add(longer)

    def _prefixes(self, request: Any) -> list[bytes]:
        step, length = self._hashes_in_unit, max(_argument(request, KEEP), _argument(request, STATE))
        return list(request.block_hashes[step - 1 : length // self._unit * step : step])

    def hash_at(self, request: Any, position: int) -> bytes:
        return bytes(request.block_hashes[position // self._unit * self._hashes_in_unit - 1])

    def last(self, request: Any) -> int:
        return _argument(request, KEEP) // self._unit * self._unit

    def forks(self, request: Any) -> dict[int, int]:
        """Returns the number of branches at each of the state's forks, by position."""
        prefixes = enumerate(self._prefixes(request), 1)
        return {units * self._unit: len(self._branches[each]) for units, each in prefixes if each in self._branches}

    def ahead(self, request: Any, start: int) -> list[int]:
        """Returns the positions of the snapshots that a prompt has yet to leave."""
        if not request.num_computed_tokens:
            self._found[request] = start
        last = self.last(request)
        last_block = last // self._block * self._block
        new_blocks = (last_block - self._found.get(request, 0)) // self._block
        second = [last_block] if new_blocks >= SECOND_SNAPSHOT_BLOCKS else []
        # A short opening, such as a system prompt, is worth a step only once several states have had it.
        forks = [fork for fork, branches in self.forks(request).items() if (fork - start) * branches >= MIN_SAVING]
        # A state that was edited again and again has many forks, so only the last is kept.
        return [position for position in (last, *second, *forks[-1:]) if position > start]

    def begins_slowly(self, request: Any) -> bool:
        """The rest of a burst arrives during its first step, and by then a whole state would be past their fork.

        So a state that is alone in the engine begins with a short step. On a GPU that step would cost more than
        it saves, and vLLM schedules the next one before it has ended.
        """
        if not self._is_cpu or (last := self.last(request)) < 2 * FIRST_STEP:
            return False
        others, state = self._built.requests.values(), self.hash_at(request, last)
        return all(self.last(other) == last and self.hash_at(other, last) == state for other in others)


def _stop_at_snapshots(built: Any, snapshots: _Snapshots) -> None:
    """vLLM would also stop at a prompt's last block and last unit, and at the end of a block that it has begun."""
    vllms_own, add_request = built._mamba_block_aligned_split, built.add_request

    def add(request: Any) -> None:
        snapshots.note(request)
        add_request(request)

    def next_chunk(request: Any, room: int, *found: int) -> int:
        start = request.num_computed_tokens + sum(found)
        stop = min(snapshots.ahead(request, start), default=request.num_prompt_tokens)
        if start < MIN_SAVING and snapshots.begins_slowly(request):
            stop = min(stop, FIRST_STEP)
        return int(stop - start if 0 < stop - start <= room else vllms_own(request, room, *found))

    built.add_request, built._mamba_block_aligned_split = add, next_chunk


def _cache_up_to_snapshots(coordinator: Any, snapshots: _Snapshots) -> None:
    """A block that was never cached is the first to be used again."""
    cache_blocks = coordinator.cache_blocks

    def cache(request: Any, tokens: int) -> None:
        length, last, forks = request.num_prompt_tokens, snapshots.last(request), snapshots.forks(request)
        if tokens > last and tokens not in forks:
            return
        # When more of an attention block is cached, vLLM forgets the fork within it, so that is named again.
        passed = [fork for fork in forks if fork <= request.num_computed_tokens]
        for snapshot in (tokens if tokens in forks else last, *passed):
            # vLLM keeps the snapshot at the last unit before a prompt's final token, so it is shown such a prompt.
            request.num_prompt_tokens = snapshot + 1
            cache_blocks(request, tokens)
        request.num_prompt_tokens = length

    coordinator.cache_blocks = cache


def _compute_each_snapshot_once(built: Any, snapshots: _Snapshots) -> None:
    """A prompt waits while a running one is on its way to a snapshot that it can use. Other prompts may pass it.

    It also waits for the attention blocks that they share. vLLM counts those as cached before the step has filled
    them, so a prompt with an older snapshot in one of them would copy it while it is empty.
    """
    manager, is_ready, block = built.kv_cache_manager, built._handle_blocked_waiting_request, built.block_size
    next_chunk, new_step_starts = built._mamba_block_aligned_split, manager.new_step_starts
    # vLLM schedules the running prompts first. So if one of them was cancelled or preempted, nobody waits for it.
    computing: set[bytes] = set()

    def start_step() -> None:
        new_step_starts()
        computing.clear()

    def announce_chunk(request: Any, room: int, *found: int) -> int:
        start = request.num_computed_tokens + sum(found)
        ahead = snapshots.ahead(request, start)
        block_ends = range(start // block * block + block, max(ahead, default=0), block)
        computing.update(snapshots.hash_at(request, end) for end in (*block_ends, *ahead))
        return int(next_chunk(request, room, *found))

    def may_start(request: Any) -> bool:
        return computing.isdisjoint(request.block_hashes) and is_ready(request)

    manager.new_step_starts = start_step
    built._mamba_block_aligned_split, built._handle_blocked_waiting_request = announce_chunk, may_start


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
    require_names(MambaManager, "cached_blocks_this_step", "_pending_cow_copies")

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
