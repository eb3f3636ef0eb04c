"""A model of vLLM's CUDA worker that does no arithmetic, under vLLM's real scheduler and seeded random traffic.

In place of numbers, a block of the cache holds a fingerprint of the tokens that went into it. So the model sees a
prompt that resumes from another's snapshot, a copy from a block that is not filled yet, and a scheduler that stalls.
"""

import random
from collections import deque
from dataclasses import dataclass

from tests.runtime.engines import pretend_gpu

RECURRENT, ATTENTION = (0, 1), 2
# The model follows an attention block's contents in steps of so many tokens.
UNIT = 64
LONGEST = 7000
ARRIVAL_STEPS, IDLE_STEPS = 25, 30


@dataclass
class Row:
    """What the worker knows of one request."""

    tokens: list
    # For each group of layers, the request's blocks.
    tables: list
    computed: int

    def fingerprint(self, length):
        return hash(tuple(self.tokens[:length]))


class Worker:
    def __init__(self, block, unit, checkpoints):
        self._block, self._unit, self._checkpoints = block, unit, checkpoints
        self._rows = {}
        # By block, and then by position within it. A recurrent block has one position, 0.
        self._cache = {}

    def execute(self, step):
        from vllm.v1.outputs import ModelRunnerOutput

        self._update_rows(step)
        self._copy(step.new_block_ids_to_zero or (), step.kv_cache_block_copies or ())
        spans = [(self._rows[name], count) for name, count in step.num_scheduled_tokens.items()]
        snapshots = [snapshot for row, count in spans for snapshot in self._recur(row, row.computed + count)]
        assert len(dict(snapshots)) == len(snapshots), "two prompts write one block"
        self._cache |= {block: {0: fingerprint} for block, fingerprint in snapshots}
        for row, count in spans:
            for end in range(row.computed // UNIT * UNIT + UNIT, row.computed + count + 1, UNIT):
                self._keys(row, end)[end] = row.fingerprint(end)
        for row, count in spans:
            for end in {*range(self._block, row.computed + 1, self._block), row.computed // UNIT * UNIT} - {0}:
                assert self._keys(row, end).get(end) == row.fingerprint(end), "a prompt attends to another's tokens"
            row.computed += count
        sampled = [[0] if row.computed == len(row.tokens) else [] for row, _ in spans]
        return ModelRunnerOutput(list(step.num_scheduled_tokens), sampled)

    def _update_rows(self, step):
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._rows.pop(name, None)
        for new in step.scheduled_new_reqs:
            self._rows[new.req_id] = Row(new.prefill_token_ids, list(map(list, new.block_ids)), new.num_computed_tokens)
        running = step.scheduled_cached_reqs
        for name, added in zip(running.req_ids, running.new_block_ids, strict=True):
            for group, blocks in enumerate(added or ()):
                self._rows[name].tables[group] += blocks

    def _copy(self, zeroed, copies):
        """The real worker makes all of a step's copies in one kernel, and asserts the same."""
        assert not {source for source, _ in copies} & {target for _, target in copies}, "block copies are chained"
        self._cache |= {block: {} for block in zeroed}
        self._cache |= {target: dict(self._cache.get(source, {})) for source, target in copies}

    def _recur(self, row, end):
        """Checks the snapshot that a row resumes from, and yields those that it leaves."""
        from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints

        start = row.computed
        left = {(end - 1) // self._block: end}
        if self._checkpoints and end - start > 1:
            [offset], [column] = compute_mamba_prefill_checkpoints(
                [end], [end - start], self._unit, self._block, UNIT, self._unit, 0
            )
            left = ({column: start + offset} if offset else {}) | left
        for table in (row.tables[group] for group in RECURRENT):
            found = self._cache.get(table[(start - 1) // self._block]) if start else None
            assert not start or found == {0: row.fingerprint(start)}, "a prompt resumes from a wrong snapshot"
            assert table[(end - 1) // self._block], "a prompt has no block for its recurrent state"
            # Block 0 stands for none.
            yield from ((table[column], row.fingerprint(length)) for column, length in left.items() if table[column])

    def _keys(self, row, end):
        return self._cache.setdefault(row.tables[ATTENTION][(end - 1) // self._block], {})


class Traffic:
    """States that are new, come back, grow or fork, and often end beside a block's end."""

    def __init__(self, draw, block):
        self._draw, self._block, self._states = draw, block, []
        self._openings = [self._tokens(LONGEST) for _ in range(3)]

    def _tokens(self, count):
        return self._draw.choices(range(1000), k=count)

    def _state(self):
        draw, block = self._draw, self._block
        if self._states and draw.random() < 0.5:
            return draw.choice(self._states)
        if self._states and draw.random() < 0.5:
            earlier = draw.choice(self._states)
            kept = earlier[: draw.choice([len(earlier), draw.randrange(len(earlier))])]
            state = kept + self._tokens(draw.choice([10, 64, 200, 900, 2000]))
        else:
            beside_an_end = draw.randrange(1, LONGEST // block) * block + draw.choice([-70, -3, 0, 10, 64])
            length = draw.choice([draw.randrange(100, 2 * block), draw.randrange(100, LONGEST), beside_an_end])
            state = draw.choice(self._openings)[:length]
        self._states.append(state[:LONGEST])
        return self._states[-1]

    def prompts(self):
        """Yields one request's prompts as (tokens, keep, the state's length). Its questions begin alike."""
        draw, state, opening = self._draw, self._state(), self._tokens(self._draw.choice([0, 5]))
        keeps = draw.choices(["state", "nothing", "options"], [8, 1, 1])[0]
        for _ in range(draw.choice([1, 2, 5])):
            tokens = state + opening + self._tokens(draw.choice([1, 5, 40, 100, 300, 1000]))
            keep = {"state": len(state) // UNIT * UNIT, "nothing": 0, "options": len(tokens) - 1}[keeps]
            yield tokens, keep, len(state)


def faults(folder, seeds, engine_args=(), forced_unit=None, **cache):
    """Returns, by seed, the first thing that went wrong. `cache` is passed to `pretend_gpu.scheduler_of`."""
    config, found = pretend_gpu.config_of(folder, **dict(engine_args)), {}
    unit = config.cache_config.prefix_match_unit
    config.cache_config.prefix_match_unit = forced_unit or unit
    for seed in seeds:
        scheduler = pretend_gpu.scheduler_of(config, **cache)
        worker = Worker(scheduler.block_size, scheduler.hash_block_size, cache.get("checkpoints", True))
        try:
            _serve(scheduler, worker, random.Random(seed), config.max_concurrent_batches)
        except AssertionError as error:
            found[seed] = str(error)
    config.cache_config.prefix_match_unit = unit
    return found


def _serve(scheduler, worker, draw, depth):
    """As vLLM's engine does, it schedules up to `depth` steps before it reads the first one's output."""
    from vllm.v1.request import RequestStatus

    traffic, requests, in_flight = Traffic(draw, scheduler.block_size), [], deque()
    turn = last_busy = 0
    while (live := [request for request in requests if not request.is_finished()]) or turn < ARRIVAL_STEPS:
        turn += 1
        if live and draw.random() < 0.1:
            scheduler.finish_requests(draw.choice(live).request_id, RequestStatus.FINISHED_ABORTED)
        for _ in range(draw.choice([0, 0, 0, 1, 1, 2, 4]) if turn <= ARRIVAL_STEPS else 0):
            for prompt in traffic.prompts():
                requests.append(pretend_gpu.add(scheduler, str(len(requests)), *prompt))
        step = scheduler.schedule()
        in_flight.append((step, worker.execute(step)))
        if step.total_num_scheduled_tokens or not live:
            last_busy = turn
        assert turn - last_busy < IDLE_STEPS, "the scheduler has stalled"
        assert turn < 3000, "the prompts never end"
        while len(in_flight) >= (depth if step.total_num_scheduled_tokens else 1):
            scheduler.update_from_output(*in_flight.popleft())
