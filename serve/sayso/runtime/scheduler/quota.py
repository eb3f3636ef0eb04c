"""Bounds what a replica holds, in a way that no tenant can use up."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sayso.core.decision import Request
from sayso.errors import OverloadedError


def overloaded(request: Request) -> OverloadedError:
    why = "has no time to spare for a low-priority key" if request.low_priority else "is full"
    return OverloadedError(f"The server {why}. Try again shortly.")


class Quota:
    """At each priority, a tenant may hold half of what the others leave. So some is always left for a newcomer."""

    def __init__(self, limit: float) -> None:
        self._free = limit
        self._held: Counter[tuple[str, bool]] = Counter()

    @contextmanager
    def holding(self, request: Request, amount: int) -> Iterator[None]:
        owner = request.tenant, request.low_priority
        if amount and self._held[owner] + amount > self._free - amount:
            raise overloaded(request)
        self._held[owner] += amount
        self._free -= amount
        try:
            yield
        finally:
            self._held[owner] -= amount
            self._free += amount
