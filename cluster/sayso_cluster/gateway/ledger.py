"""One gateway's own account of its work in flight. What Ray tells a router can be 10 s old."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

from sayso_cluster.gateway.affinity import Affinity, choose, order

SHUN_SECONDS = 10.0
# How long a replica is taken to hold a state that it was sent, and the most states that are remembered.
MEMORY_SECONDS = 30.0
MEMORY_STATES = 16_384


@dataclass(slots=True)
class _Stay:
    """One state's requests in flight on one replica."""

    state_tokens: int
    question_tokens: int = 0
    requests: int = 0


class Ledger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._loads: Counter[str] = Counter()
        self._stays: dict[tuple[bytes, str], _Stay] = {}
        # For each state, when it was last sent to each replica.
        self._sent: LRUCache[bytes, dict[str, float]] = LRUCache(MEMORY_STATES)
        self._shunned_until: dict[str, float] = {}
        # Those that Ray last offered.
        self._replicas: Collection[str] = ()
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
            self._shunned_until = {r: until for r, until in self._shunned_until.items() if until > now}
            loads = {r: self._loads[r] for r in [r for r in replicas if r not in self._shunned_until] or replicas}
            sent = {
                r: at for r, at in self._sent.get(key.state, {}).items() if r in loads and now - at < MEMORY_SECONDS
            }
            holders = {r: self._stays.get((key.state, r), _Stay(0)).question_tokens for r in sent}
            replica = choose(key, loads, holders)
            self._sent[key.state] = sent | {replica: now}

            if (key.state, replica) not in self._stays:
                self._stays[key.state, replica] = _Stay(0 if replica in sent else key.state_tokens)
                self._loads[replica] += self._stays[key.state, replica].state_tokens
            stay = self._stays[key.state, replica]
            stay.requests += 1
            stay.question_tokens += key.question_tokens
            self._loads[replica] += key.question_tokens
            return replica

    def release(self, key: Affinity, replica: str) -> None:
        with self._lock:
            stay = self._stays[key.state, replica]
            stay.requests -= 1
            stay.question_tokens -= key.question_tokens
            self._loads[replica] -= key.question_tokens
            if not stay.requests:
                self._loads[replica] -= self._stays.pop((key.state, replica)).state_tokens
            if not self._loads[replica]:
                del self._loads[replica]

    def shun(self, replica: str) -> None:
        """Sends nothing to `replica` for a while, unless there is no other."""
        with self._lock:
            self._shunned_until[replica] = self._clock() + SHUN_SECONDS

    def pardon(self, replica: str) -> None:
        with self._lock:
            self._shunned_until.pop(replica, None)

    def offered(self, replicas: Collection[str]) -> None:
        self._replicas = replicas

    def knows(self, replica: str) -> bool:
        return replica in self._replicas

    def has_other(self, replica: str) -> bool:
        """Whether a request could go to another replica, and one that is not shunned."""
        with self._lock:
            return any(r != replica and self._shunned_until.get(r, 0) <= self._clock() for r in self._replicas)


class Ticket:
    """One call's line to the ledger. The gateway hands it to the router among the call's arguments."""

    def __init__(self, ledger: Ledger, key: Affinity, only: str | None = None) -> None:
        """With `only`, the call goes to that replica while it is there, shunned or not."""
        self._only = only
        self._ledger = ledger
        self._key = key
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

    def place(self, replicas: Collection[str], *, elsewhere: bool = False) -> str:
        """May be called again, when Ray could not reach the replica that was chosen."""
        self._ledger.offered(replicas)
        if self._only and self._only in replicas:
            replicas = [self._only]
        elif elsewhere:
            replicas = [replica for replica in replicas if replica != self.replica] or replicas
        with self._lock:
            if self._closed:
                # The caller has left, and Ray is about to notice.
                return next(iter(replicas))
            if self.replica:
                self._ledger.release(self._key, self.replica)
            self.replica = self._ledger.place(self._key, replicas)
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
