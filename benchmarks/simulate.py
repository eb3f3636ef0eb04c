"""Drives the real routing code over simulated replicas with LRU caches.

A replica computes one request at a time at a fixed rate. A word is a token. Requests arrive at random through
several gateways, each of which knows only its own requests. Every cache starts empty.
"""

import functools
import heapq
import random
import statistics
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sayso.bench.workloads import Item, Shape, generate, word_count
from sayso.core.decision import Question, Request
from sayso_cluster.gateway.affinity import Affinity, affinity
from sayso_cluster.gateway.ledger import Ledger

TOKENS_PER_SECOND = 15_000
QUESTION_TOKENS = 40
BLOCK_TOKENS = 32
STATES_PER_REPLICA = 16
# About two and a half times a replica's share of the states: they all fit the cluster, but not one replica.
CACHE_TOKENS = 44_000
REQUESTS_PER_STATE = 20


@dataclass(frozen=True, slots=True)
class Job:
    key: Affinity
    # The hash of each whole block of the state, together with those before it.
    blocks: list[int]
    tokens: int
    # How many of them a perfect cache would hold.
    known: int


@dataclass
class Replica:
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)
    free_at: float = 0.0
    requests: int = 0

    def compute(self, job: Job) -> int:
        """The tokens that the job costs here. Like vLLM, it evicts a state from its end."""
        hits = next((i for i, block in enumerate(job.blocks) if block not in self.blocks), len(job.blocks))
        for block in reversed(job.blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > CACHE_TOKENS // BLOCK_TOKENS:
            self.blocks.popitem(last=False)
        # The part of a block at the state's end is the engine's waste, not the router's.
        return job.tokens - (job.known if hits >= job.known // BLOCK_TOKENS else hits * BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class Outcome:
    work_ratio: float
    p95_wait_ms: float
    # The busiest replica's computed tokens over the mean.
    imbalance: float
    p50_ms: float
    p95_ms: float


def make_items(workload: str, replicas: int, seed: int, visits: int) -> Iterator[Item]:
    states = STATES_PER_REPLICA * replicas
    return generate(workload, Shape(states=states), str(seed), visits * states)


def make_jobs(workload: str, replicas: int, seed: int, visits: int = REQUESTS_PER_STATE) -> list[Job]:
    @functools.cache
    def blocks(state: str) -> list[int]:
        words, chain = state.split(), [0]
        for start in range(0, len(words) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            chain.append(hash((chain[-1], *words[start : start + BLOCK_TOKENS])))
        return chain[1:]

    jobs = []
    for item in make_items(workload, replicas, seed, visits):
        asked = [
            Question(name, "noul", q["instructions"], {"false": None, "true": None})
            for name, q in item.questions.items()
        ]
        tokens = word_count(item.state) + QUESTION_TOKENS * len(asked)
        jobs.append(Job(affinity(Request(item.state, tuple(asked))), blocks(item.state), tokens, item.known_words))
    return jobs


def arrival_rate(jobs: list[Job], count: int, load: float, speed: float = TOKENS_PER_SECOND) -> float:
    return load * count * speed * len(jobs) / sum(job.tokens - job.known for job in jobs)


def simulate(
    jobs: list[Job],
    count: int,
    load: float,
    seed: int,
    *,
    by_state: bool,
    gateways: int = 2,
    speed: float = TOKENS_PER_SECOND,
) -> Outcome:
    """`load` is the arrival rate, as a share of what the cluster could take if it computed only the floor.

    Without `by_state` the rule is Ray's default: the shorter queue of two replicas drawn at random.
    """
    floor, rate = sum(job.tokens - job.known for job in jobs), arrival_rate(jobs, count, load, speed)
    draw, arrivals = random.Random(seed), random.Random(f"arrivals {seed}")
    replicas = {f"{seed}-{index}": Replica() for index in range(count)}
    names = list(replicas)
    now, computed, waits, times = 0.0, Counter[str](), [], []
    ledgers = [Ledger(lambda: now) for _ in range(gateways)]
    running: list[tuple[float, int, str, Ledger]] = []
    for index, job in enumerate(jobs):
        now += arrivals.expovariate(rate)
        while running and running[0][0] <= now:
            _, ended, name, ledger = heapq.heappop(running)
            replicas[name].requests -= 1
            if by_state:
                ledger.release(jobs[ended].key, name)
        ledger = draw.choice(ledgers)
        if by_state:
            name = ledger.place(job.key, names)
        else:
            name = min(draw.sample(names, 2), key=lambda n: replicas[n].requests)
        replica = replicas[name]
        tokens = replica.compute(job)
        computed[name] += tokens
        waits.append(max(0.0, replica.free_at - now))
        replica.free_at = max(replica.free_at, now) + tokens / speed
        times.append(1000 * (replica.free_at - now))
        replica.requests += 1
        heapq.heappush(running, (replica.free_at, index, name, ledger))
    imbalance = max(computed.values()) * count / computed.total()
    return Outcome(computed.total() / floor, 1000 * p95(waits), imbalance, statistics.median(times), p95(times))


def p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]
