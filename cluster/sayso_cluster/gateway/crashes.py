"""Remembers the requests during which replicas crashed, so that one input cannot take down a whole cluster."""

import hashlib
import time

from cachetools import TTLCache

from sayso.core.decision import Request
from sayso.errors import UnanswerableError

MOST_CRASHES = 2
MEMORY_SECONDS = 300


class Crashes:
    def __init__(self) -> None:
        self._replicas: TTLCache[bytes, set[str]] = TTLCache(4096, MEMORY_SECONDS, time.monotonic)

    def count(self, request: Request, replica: str) -> bool:
        """Notes that `replica` has crashed, and returns whether the request is now banned."""
        key = _digest(request)
        self._replicas[key] = crashed = self._replicas.get(key, set()) | {replica}
        return len(crashed) >= MOST_CRASHES

    def forget(self, request: Request) -> None:
        """A request that has been answered was not the cause."""
        if self._replicas:
            self._replicas.pop(_digest(request), None)

    def refuse_if_banned(self, request: Request) -> None:
        if self._replicas and len(self._replicas.get(_digest(request), ())) >= MOST_CRASHES:
            raise UnanswerableError(
                f"Two replicas crashed while they computed this request, so it is refused for {MEMORY_SECONDS} s."
            )


def _digest(request: Request) -> bytes:
    questions = [(question.sha256, question.saved) for question in request.questions]
    content = request.tenant, request.state, questions, [image.digest for image in request.images]
    return hashlib.blake2b(repr(content).encode(), digest_size=16).digest()
