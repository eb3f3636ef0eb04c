"""One gateway's own account of its work in flight. What Ray tells a router can be 10 s old."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from sayso_cluster.gateway.affinity import Affinity, choose, order

# How long a replica is taken to hold a state that it was sent, and the most states that are remembered.
MEMORY_SECONDS = 30.0
MEMORY_STATES = 16_384


@dataclass(slots=True)
class _InflightState:
    """One state's requests in flight on one replica."""

    state_tokens: int
    question_tokens: int = 0
    requests: int = 0


class Ledger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._loads: Counter[str] = Counter()
        self._inflight: dict[tuple[bytes, str], _InflightState] = {}
        # For each state, when it was last sent to each replica.
        self._sent: LRUCache[bytes, dict[str, float]] = LRUCache(MEMORY_STATES)
        # Ray may run the router in a thread of its own.
        self._lock = threading.Lock()

    @property
    def loads(self) -> dict[str, int]:
        with self._lock:
            return dict(self._loads)

    def place(self, key: Affinity, replicas: Collection[str]) -> str:
        """Chooses a replica and charges it: for the questions, and for the state unless it has that already."""
        with self._lock:
            now = self._clock()
            loads = {replica: self._loads[replica] for replica in replicas}
            sent = {
                r: at for r, at in self._sent.get(key.state, {}).items() if r in loads and now - at < MEMORY_SECONDS
            }
            holders = {r: self._inflight.get((key.state, r), _InflightState(0)).question_tokens for r in sent}
            replica = choose(key, loads, holders)
            self._sent[key.state] = sent | {replica: now}

            if (key.state, replica) not in self._inflight:
                self._inflight[key.state, replica] = _InflightState(0 if replica in sent else key.state_tokens)
                self._loads[replica] += self._inflight[key.state, replica].state_tokens
            inflight = self._inflight[key.state, replica]
            inflight.requests += 1
            inflight.question_tokens += key.question_tokens
            self._loads[replica] += key.question_tokens
            return replica

    def release(self, key: Affinity, replica: str) -> None:
        with self._lock:
            inflight = self._inflight[key.state, replica]
            inflight.requests -= 1
            inflight.question_tokens -= key.question_tokens
            self._loads[replica] -= key.question_tokens
            if not inflight.requests:
                self._loads[replica] -= self._inflight.pop((key.state, replica)).state_tokens
            if not self._loads[replica]:
                del self._loads[replica]


class Ticket:
    """One call's line to the ledger. The gateway hands it to the router among the call's arguments."""

    def __init__(
        self, ledger: Ledger, key: Affinity, narrow: Callable[[Collection[str]], Collection[str]] = list
    ) -> None:
        """`narrow` takes the replicas that Ray offers, and returns those that this call may go to."""
        self._ledger, self._key, self._narrow = ledger, key, narrow
        self._lock = threading.Lock()
        self._closed = False
        self.replica: str | None = None
        # Being chosen is not enough: the replica may be full, or dead.
        self.accepted = False
        # Where acceptance is known too late, the router puts a test here for whether the call has left its queue.
        self.is_sent: Callable[[], bool] = bool
        self.is_home = False

    @property
    def is_running(self) -> bool:
        return self.accepted or self.is_sent()

    @property
    def destination(self) -> str:
        """Says why the call went where it did, for the metrics."""
        return "by_load" if self._key.by_load else "home" if self.is_home else "spilled"

    def place(self, replicas: Collection[str], *, elsewhere: bool = False) -> str:
        """May be called again, when Ray could not reach the replica that was chosen."""
        candidates = self._narrow(replicas)
        if elsewhere:
            candidates = [replica for replica in candidates if replica != self.replica] or candidates
        with self._lock:
            if self._closed:
                # The caller has left, and Ray is about to notice.
                return next(iter(replicas))
            if self.replica:
                self._ledger.release(self._key, self.replica)
            self.replica = self._ledger.place(self._key, candidates)
            self.is_home = self.replica == next(order(self._key, replicas))
            return self.replica

    def close(self) -> None:
        with self._lock:
            if self.replica and not self._closed:
                self._ledger.release(self._key, self.replica)
            self._closed = True
            # It holds the request, which holds this ticket.
            self.is_sent = bool

    def __reduce__(self) -> tuple[Any, ...]:
        # It means nothing outside the gateway, so the replica receives None.
        return type(None), ()
