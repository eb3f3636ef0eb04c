"""How many replicas and gateways a load calls for. Pure functions; Ray adds the delays and the bounds."""

import math
from collections.abc import Sequence

from sayso.runtime.scheduler.meters import Load

# A queue keeps growing while a replica loads, so one step adds at most this many, or doubles the count.
STEP = 4
# After scaling down, each replica must be under QUIET times the target, and under HEADROOM times its capacity.
QUIET = 1 / 3
HEADROOM = 0.7
# A gateway is one event loop, so a core is all that it can use. Gateways are added above the first of these shares of
# a core, and removed only if the rest would stay under the second.
GATEWAY_BUSY = 0.6
GATEWAY_QUIET = 0.4
# A gateway reports its share of a core under this name.
CORES = "cores"


def backlog(loads: Sequence[Load], queued_requests: float) -> float:
    """Returns the tokens in flight. A request in a gateway's queue is not tokenized yet, so it counts as the mean."""
    tokens, requests = sum(load.tokens for load in loads), sum(load.requests for load in loads)
    return tokens + (queued_requests * tokens / requests if requests else 0)


def capacity(loads: Sequence[Load], target: float, known: float | None) -> float | None:
    """Returns one replica's tokens a second, as last seen when the replicas were over the target."""
    rate, busy = sum(load.tokens_per_second for load in loads), sum(load.busy for load in loads)
    return rate / busy if rate and busy and backlog(loads, 0) > target * len(loads) else known


def wanted(loads: Sequence[Load], queued_requests: float, running: int, target: float, each: float | None) -> int:
    """Returns the number of replicas to run. `each` is one replica's capacity.

    One more replica can turn a long queue into none. By the queue alone, the count would then fall and rise
    for ever, so scaling down looks at the rate too.
    """
    tokens = backlog(loads, queued_requests)
    if tokens > target * running:
        return min(math.ceil(tokens / target), max(2 * running, running + STEP))
    by_queue = math.ceil(tokens / (QUIET * target))
    by_rate = math.ceil(sum(load.tokens_per_second for load in loads) / (HEADROOM * each)) if each else 0
    # Queued calls do not keep the last replica, because a load balancer's health checks are among them.
    least = 1 if any(load.busy or load.low_priority_requests for load in loads) else 0
    return min(running, max(by_queue, by_rate, running // 2, least))


def wanted_gateways(cores: Sequence[float]) -> int:
    """Returns the number of gateways to run. `cores` has the share of a core that each running one uses."""
    used = sum(min(share, 1) for share in cores)
    if used > GATEWAY_BUSY * len(cores):
        return math.ceil(used / GATEWAY_BUSY)
    return min(len(cores), max(1, math.ceil(used / GATEWAY_QUIET)))
