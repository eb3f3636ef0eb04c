"""Asks a second model what a live request asked, after its answer has been sent, and counts how often they agree."""

import asyncio
import contextvars
import dataclasses
from collections.abc import Callable, Sequence

from sayso.core.answers import chosen, worded
from sayso.core.decision import Outcome, Request, Result
from sayso.errors import SaysoError
from sayso.operation import metrics
from sayso.server.backend import Answered, Served

# What one gateway's shadows may hold. Beyond either, a request gets no shadow.
MAX_REQUESTS = 256
MAX_BYTES = 2**26
_BYTES_PER_TOKEN = 4


OnAnswer = Callable[[Answered, Result], None]


class Shadows:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._label = seconds, metrics.BoundedLabels()
        self._tasks: set[asyncio.Task[None]] = set()
        self._bytes = 0

    def start(self, route: str, shadow: Served, states: Sequence[Answered], on_answer: OnAnswer) -> None:
        """Returns at once, and never raises."""
        size = sum(map(_size, states))
        if len(self._tasks) >= MAX_REQUESTS or self._bytes + size > MAX_BYTES:
            shadow.record(metrics.SHADOWED_STATES, len(states), route, "skipped")
            return

        def release(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            self._bytes -= size

        self._bytes += size
        # Ray cancels the calls that carry a request's context when that request ends.
        task = asyncio.create_task(self._compare(route, shadow, states, on_answer), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(release)

    async def _compare(self, route: str, shadow: Served, states: Sequence[Answered], on_answer: OnAnswer) -> None:
        # A saved question goes with its wording too, for a shadow that does not know its name.
        requests = [
            dataclasses.replace(live.request, questions=tuple(worded(live.request, live.result)), low_priority=True)
            for live in states
        ]
        outcomes: Sequence[Outcome | None]
        try:
            outcomes = await shadow.backend.decide(requests, self._seconds)
        except SaysoError:
            outcomes = [None] * len(requests)
        for live, request, outcome in zip(states, requests, outcomes, strict=True):
            shadow.record(metrics.SHADOWED_STATES, 1, route, "answered" if isinstance(outcome, Result) else "failed")
            if isinstance(outcome, Result):
                self._count_agreement(route, shadow.record, request, live.result, outcome)
                on_answer(dataclasses.replace(live, request=request), outcome)

    def _count_agreement(
        self, route: str, record: metrics.Recorder, request: Request, live: Result, shadow: Result
    ) -> None:
        for verdict, ours, theirs in zip(
            live.verdicts, _likeliest(request, live), _likeliest(request, shadow), strict=True
        ):
            record(metrics.SHADOW_ANSWERS, 1, route, self._label(verdict.fit or "none"), str(ours == theirs).lower())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()


def _likeliest(request: Request, result: Result) -> list[set[str]]:
    """Options are compared by name, because two models may have different wordings of a saved question."""
    pairs = zip(worded(request, result), result.probabilities, strict=True)
    return [
        set(chosen(dict(zip(q.options, p, strict=True)))) if q.kind == "set" else {list(q.options)[p.index(max(p))]}
        for q, p in pairs
    ]


def _size(live: Answered) -> int:
    return _BYTES_PER_TOKEN * live.result.usage.input_tokens + sum(len(image.data) for image in live.request.images)
