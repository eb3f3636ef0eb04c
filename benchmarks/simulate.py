"""Drives the real routing code over simulated replicas with LRU caches.

A replica computes one request at a time at a fixed rate. A word is a token. Requests arrive at random through
several gateways, each of which knows only its own requests. Every cache starts empty.
"""

import functools
import heapq
import random
import statistics
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from sayso.bench.workloads import Shape, generate, word_count
from sayso.core.decision import Question, Request
from sayso_cluster.gateway.affinity import Affinity, affinity
from sayso_cluster.gateway.ledger import Ledger, Ticket

TOKENS_PER_SECOND = 15_000
QUESTION_TOKENS = 40
BLOCK_TOKENS = 32
GATEWAYS = 2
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


def make_jobs(workload: str, replicas: int, seed: int) -> list[Job]:
    @functools.cache
    def blocks(state: str) -> list[int]:
        words, chain = state.split(), [0]
        for start in range(0, len(words) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            chain.append(hash((chain[-1], *words[start : start + BLOCK_TOKENS])))
        return chain[1:]

    states, jobs = STATES_PER_REPLICA * replicas, []
    for item in generate(workload, Shape(states=states), str(seed), REQUESTS_PER_STATE * states):
        asked = [
            Question(name, "noul", q["instructions"], {"false": None, "true": None})
            for name, q in item.questions.items()
        ]
        tokens = word_count(item.state) + QUESTION_TOKENS * len(asked)
        jobs.append(Job(affinity(Request(item.state, tuple(asked))), blocks(item.state), tokens, item.known_words))
    return jobs


def simulate(jobs: list[Job], count: int, load: float, seed: int, *, by_state: bool) -> Outcome:
    """`load` is the arrival rate, as a share of what the cluster could take if it computed only the floor.

    Without `by_state` the rule is Ray's default: the shorter queue of two replicas drawn at random.
    """
    floor = sum(job.tokens - job.known for job in jobs)
    rate = load * count * TOKENS_PER_SECOND * len(jobs) / floor
    draw, arrivals = random.Random(seed), random.Random(f"arrivals {seed}")
    replicas = {f"{seed}-{index}": Replica() for index in range(count)}
    names = list(replicas)
    now, computed, waits = 0.0, Counter[str](), []
    ledgers = [Ledger(lambda: now) for _ in range(GATEWAYS)]
    running: list[tuple[float, int, str, Ticket]] = []
    for index, job in enumerate(jobs):
        now += arrivals.expovariate(rate)
        while running and running[0][0] <= now:
            _, _, name, ticket = heapq.heappop(running)
            replicas[name].requests -= 1
            ticket.close()
        ticket = Ticket(draw.choice(ledgers), job.key)
        name = ticket.place(names) if by_state else min(draw.sample(names, 2), key=lambda n: replicas[n].requests)
        replica = replicas[name]
        tokens = replica.compute(job)
        computed[name] += tokens
        waits.append(max(0.0, replica.free_at - now))
        replica.free_at = max(replica.free_at, now) + tokens / TOKENS_PER_SECOND
        replica.requests += 1
        heapq.heappush(running, (replica.free_at, index, name, ticket))
    p95 = statistics.quantiles(waits, n=20)[-1]
    return Outcome(computed.total() / floor, 1000 * p95, max(computed.values()) * count / computed.total())
