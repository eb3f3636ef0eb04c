"""One gateway's own account of its work in flight. What Ray tells a router can be 10 s old."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from sayso_cluster.affinity import Affinity, choose

SHUN_SECONDS = 10.0


@dataclass
class _Account:
    tokens: int = 0
    # For each state in flight, how many requests ask about it and the tokens that it was charged.
    requests: Counter[bytes] = field(default_factory=Counter)
    charged: dict[bytes, int] = field(default_factory=dict)


class Ledger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: dict[str, _Account] = {}
        self._shunned_until: dict[str, float] = {}
        # Ray may run the router in a thread of its own.
        self._lock = threading.Lock()

    @property
    def loads(self) -> dict[str, int]:
        with self._lock:
            return {replica: account.tokens for replica, account in self._accounts.items()}

    def place(self, key: Affinity, replicas: Collection[str]) -> str:
        """Chooses a replica and charges it. Requests about one state share the state's cost."""
        with self._lock:
            now = self._clock()
            self._shunned_until = {r: until for r, until in self._shunned_until.items() if until > now}
            trusted = [r for r in replicas if r not in self._shunned_until] or replicas
            replica = choose(key, {r: self._accounts[r].tokens if r in self._accounts else 0 for r in trusted})
            account = self._accounts.setdefault(replica, _Account())
            if key.state not in account.charged:
                account.charged[key.state] = key.state_tokens
                account.tokens += key.state_tokens
            account.requests[key.state] += 1
            account.tokens += key.question_tokens
            return replica

    def release(self, key: Affinity, replica: str) -> None:
        with self._lock:
            account = self._accounts[replica]
            account.tokens -= key.question_tokens
            account.requests[key.state] -= 1
            if not account.requests[key.state]:
                del account.requests[key.state]
                account.tokens -= account.charged.pop(key.state)
            if not account.requests:
                del self._accounts[replica]

    def shun(self, replica: str) -> None:
        """Sends nothing to `replica` for a while, unless there is no other."""
        with self._lock:
            self._shunned_until[replica] = self._clock() + SHUN_SECONDS


class Ticket:
    """One call's line to the ledger. The gateway hands it to the router among the call's arguments."""

    def __init__(self, ledger: Ledger, key: Affinity) -> None:
        self._ledger = ledger
        self._key = key
        self._lock = threading.Lock()
        self._closed = False
        self.replica: str | None = None

    def place(self, replicas: Collection[str]) -> str:
        """May be called again, when Ray could not reach the replica that was chosen."""
        with self._lock:
            if self._closed:
                # The caller has left, and Ray is about to notice.
                return next(iter(replicas))
            if self.replica:
                self._ledger.release(self._key, self.replica)
            self.replica = self._ledger.place(self._key, replicas)
            return self.replica

    def close(self) -> None:
        with self._lock:
            if self.replica and not self._closed:
                self._ledger.release(self._key, self.replica)
            self._closed = True

    def __reduce__(self) -> tuple[Any, ...]:
        # It means nothing outside the gateway, so the replica receives None.
        return type(None), ()
