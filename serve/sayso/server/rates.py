"""The arithmetic of a key's rate, in one server and across a cluster's gateways. Callers pass in the time.

A token bucket holds one second's worth of requests, and is kept as the time at which it will be full again. Each
gateway decides from its own copy. A few times a second it reports what it took to one `Totals`, and gets back the
cluster's buckets. What several gateways took at once leaves a debt, which the key then waits off.
"""

import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

# A gateway reports this often, and counts by itself once it has had no reply for this long.
REPORT_SECONDS = 0.25
SILENCE_SECONDS = 2.0
# Refusals are counted over so many reports.
_RECENT_REPORTS = 8

# A tenant's hash, and a rate.
Bucket = tuple[str, float]


@dataclass(frozen=True, slots=True)
class Report:
    """Machines share no clock, so times are in seconds from now, here and in a `Reply`."""

    # How many were taken since the last report, and when the bucket would be full again after those alone.
    taken: Mapping[Bucket, tuple[int, float]]
    refused: Mapping[Bucket, int]


@dataclass(frozen=True, slots=True)
class Reply:
    full_in: Mapping[Bucket, float]
    refused: Mapping[Bucket, int]
    gateways: int


def full_after(full_at: float, rate: float, taken: int, full_at_alone: float) -> float:
    """Returns when a bucket is full again after `taken` more, which would have left a full one at `full_at_alone`."""
    return max(full_at + taken / rate, full_at_alone)


def tokens(full_in: float, rate: float) -> float:
    return max(1, rate) - max(0, full_in) * rate


def chance(available: float, refused_elsewhere: int) -> float:
    """Returns the odds of a request that finds a token.

    Under a flood, every gateway would take the same tokens, and the key would swing between bursts and long debts.
    So the tokens are shared by lot with the requests that the others are likely to get before their next report.
    """
    return available / max(available, refused_elsewhere / _RECENT_REPORTS)


def share(refused_here: int, refused_elsewhere: int, gateways: int) -> float:
    """Returns the part of a rate that a gateway allows while it hears nothing of the others.

    Only a key that they were refusing is held to a part. The parts add up to less than 2, and none is so small that
    a client is shut out when it moves.
    """
    if refused_elsewhere < _RECENT_REPORTS:
        return 1
    return max(1 / gateways, refused_here / (refused_here + refused_elsewhere))


class Rates:
    """One server's or gateway's buckets. There is at most one for each key that it has known."""

    def __init__(self, draw: random.Random | None = None) -> None:
        self._draw = draw or random.Random()
        self._full_at: defaultdict[Bucket, float] = defaultdict(lambda: -math.inf)
        self._taken: dict[Bucket, tuple[int, float]] = {}
        self._refused = deque([Counter[Bucket]()], _RECENT_REPORTS)
        # A refused request is taken to have as many states as the last one that was let in.
        self._states = Counter[Bucket]()
        self._reported, self._reported_at = Report({}, {}), -math.inf
        # The last exchange that came to its end, and when it began.
        self._last, self._heard_at = (self._reported, Reply({}, {}, 1)), -math.inf

    def take(self, bucket: Bucket, now: float, *, is_first: bool = True) -> float:
        """Takes a token and returns 0, or returns the seconds to wait. Only a batch's later states are not first."""
        rate, (report, reply) = bucket[1], self._last
        here = report.refused.get(bucket, 0)
        elsewhere, is_alone = reply.refused.get(bucket, 0) - here, self._is_alone(now)
        available = tokens(self._full_at[bucket] - now, rate)
        wait = (1 - available) / rate if available < 1 - 1e-6 else 0
        if is_first and not (wait or is_alone) and self._draw.random() >= chance(available, elsewhere):
            wait = REPORT_SECONDS
        if wait:
            if is_first:
                self._refused[-1][bucket] += max(1, self._states[bucket])
            return wait
        own_rate = rate * share(here, elsewhere, reply.gateways) if is_alone else rate
        self._full_at[bucket] = max(self._full_at[bucket], now) + 1 / own_rate
        taken, full_at_alone = self._taken.get(bucket, (0, now))
        self._taken[bucket] = taken + 1, max(full_at_alone, now) + 1 / rate
        self._states[bucket] = 1 if is_first else self._states[bucket] + 1
        return 0

    def report(self, now: float) -> Report:
        # What was taken during a silence is forgiven, or its debt could shut the key out for as long again.
        taken = {} if self._is_alone(now) else {bucket: (n, at - now) for bucket, (n, at) in self._taken.items()}
        refused = Counter[Bucket]()
        for each in self._refused:
            refused.update(each)
        self._reported, self._reported_at, self._taken = Report(taken, refused), now, {}
        self._refused.append(Counter())
        return self._reported

    def hear(self, reply: Reply) -> None:
        """Takes the reply to the last report. Its times count from that report, so a late one refuses nothing more."""
        self._last, self._heard_at = (self._reported, reply), self._reported_at
        for bucket, full_in in reply.full_in.items():
            full_at = full_after(self._heard_at + full_in, bucket[1], *self._taken.get(bucket, (0, -math.inf)))
            self._full_at[bucket] = max(self._full_at[bucket], full_at)

    def _is_alone(self, now: float) -> bool:
        return now - self._heard_at > SILENCE_SECONDS


class Totals:
    """The cluster's buckets. It holds only those in use, and may be replaced by a new one at any time."""

    def __init__(self) -> None:
        self._full_at: dict[Bucket, float] = {}
        self._refused = Counter[Bucket]()
        # Each gateway's last refusals and their time, oldest first.
        self._gateways: dict[str, tuple[float, Mapping[Bucket, int]]] = {}

    def add(self, gateway: str, report: Report, now: float) -> Reply:
        self._forget(gateway)
        self._gateways[gateway] = now, report.refused
        self._refused.update(report.refused)
        while self._gateways[oldest := next(iter(self._gateways))][0] < now - SILENCE_SECONDS:
            self._forget(oldest)
        for bucket, (taken, full_in) in report.taken.items():
            self._full_at[bucket] = full_after(self._full_at.get(bucket, -math.inf), bucket[1], taken, now + full_in)
        # A bucket that has just filled may have been empty when a gateway took what it has yet to report.
        self._full_at = {bucket: at for bucket, at in self._full_at.items() if at > now - SILENCE_SECONDS}
        full_in_by_bucket = {bucket: at - now for bucket, at in self._full_at.items() if at > now}
        return Reply(full_in_by_bucket, dict(self._refused), len(self._gateways))

    def _forget(self, gateway: str) -> None:
        if gateway in self._gateways:
            self._refused -= Counter(self._gateways.pop(gateway)[1])
