"""Remembers the requests during which replicas crashed, so that one input cannot take down a whole cluster."""

import hashlib
import time

from cachetools import TTLCache

from sayso.core.decision import Question, Request
from sayso.errors import UnanswerableError

MOST_CRASHES = 2
MEMORY_SECONDS = 300


class Crashes:
    def __init__(self) -> None:
        self._replicas: TTLCache[bytes, set[str]] = TTLCache(4096, MEMORY_SECONDS, time.monotonic)
        self._questions: tuple[Question, ...] = ()
        self._questions_digest = b""

    def count(self, request: Request, replica: str) -> bool:
        """Notes that `replica` has crashed, and returns whether the request is now banned."""
        key = self._digest(request)
        self._replicas[key] = crashed = self._replicas.get(key, set()) | {replica}
        return len(crashed) >= MOST_CRASHES

    def forget(self, request: Request) -> None:
        """A request that has been answered was not the cause."""
        if self._replicas:
            self._replicas.pop(self._digest(request), None)

    def refuse_if_banned(self, request: Request) -> None:
        if self._replicas and len(self._replicas.get(self._digest(request), ())) >= MOST_CRASHES:
            raise UnanswerableError(
                f"Two replicas crashed while they computed this request, so it is refused for {MEMORY_SECONDS} s."
            )

    def _digest(self, request: Request) -> bytes:
        # The states of a batch share their questions, which may be megabytes.
        if request.questions is not self._questions:
            self._questions = request.questions
            self._questions_digest = _hash([(each.kind, each.instructions, each.options) for each in request.questions])
        return _hash(
            (request.tenant, request.state, self._questions_digest, [image.digest for image in request.images])
        )


def _hash(content: object) -> bytes:
    return hashlib.blake2b(repr(content).encode(), digest_size=16).digest()
