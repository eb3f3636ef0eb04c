"""Spreads a batch over the replicas, with one call to each."""

import asyncio
import contextvars
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from sayso.client.pacing import all_or_none
from sayso.core.decision import Outcome, Request, Result
from sayso.errors import DeadlineError, EngineError, SaysoError, UnanswerableError
from sayso_cluster.gateway.dispatch import Dispatcher, ReplicaDiedError
from sayso_cluster.gateway.ledger import Ticket

# A replica gets this share of the time that is left, so that the answers that it has by then still arrive.
_REPLICAS_SHARE = 0.95
# The states of a replica that has failed are sent again singly, and at most so many at once.
RETRIES_AT_ONCE = 16


async def decide(dispatcher: Dispatcher, requests: Sequence[Request], seconds: float) -> list[Outcome]:
    """This is `Backend.decide` in a cluster."""
    if len(requests) > 1:
        return await _spread(dispatcher, requests, seconds)
    try:
        async with asyncio.timeout(seconds):
            return [await dispatcher.decide_alone(*requests)]
    except TimeoutError:
        return [DeadlineError.after(seconds)]


async def _spread(dispatcher: Dispatcher, requests: Sequence[Request], seconds: float) -> list[Outcome]:
    outcomes: list[Outcome] = [DeadlineError.after(seconds)] * len(requests)
    retrying, ends_at = asyncio.Semaphore(RETRIES_AT_ONCE), time.monotonic() + seconds

    async def decide_alone(index: int) -> None:
        try:
            async with retrying:
                outcomes[index] = await dispatcher.decide_alone(requests[index])
        except SaysoError as error:
            outcomes[index] = error

    async def decide_on(replica: str | None, tickets: dict[int, Ticket]) -> None:
        found = await dispatcher.decide_together(replica, [requests[i] for i in tickets], seconds * _REPLICAS_SHARE)
        failed = []
        for (index, ticket), outcome in zip(tickets.items(), found, strict=True):
            # A state counts towards its replica's load until that replica has answered.
            ticket.close()
            if isinstance(outcome, EngineError | ReplicaDiedError) and not isinstance(outcome, UnanswerableError):
                failed.append(index)
            else:
                outcomes[index] = outcome
        # Alone, a state is tried on other replicas, and is banned if two of them crash while it runs.
        await asyncio.gather(*map(decide_alone, failed))

    with ExitStack() as stack, suppress(TimeoutError):
        groups: defaultdict[str | None, dict[int, Ticket]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                ticket = stack.enter_context(closing(dispatcher.place(request)))
                groups[ticket.replica][index] = ticket
            except UnanswerableError as error:
                outcomes[index] = error
        # Ray's router confuses concurrent calls that carry one HTTP request's id. An empty context has no such id.
        tasks = [asyncio.create_task(decide_on(*group), context=contextvars.Context()) for group in groups.items()]
        async with asyncio.timeout(seconds):
            await all_or_none(tasks)
    await _agree_on_fits(dispatcher, requests, outcomes, ends_at)
    return outcomes


async def _agree_on_fits(
    dispatcher: Dispatcher, requests: Sequence[Request], outcomes: list[Outcome], ends_at: float
) -> None:
    """Replicas take up new fits at different moments, and one batch must not have answers from both.

    The states that had other fits than most are asked again, on a replica that had the commonest.
    """
    results = {at: outcome for at, outcome in enumerate(outcomes) if isinstance(outcome, Result)}
    if len(counts := Counter(result.fits_sha256 for result in results.values())) < 2:
        return
    kept = max(results.values(), key=lambda result: counts[result.fits_sha256])
    while others := [
        at for at, o in enumerate(outcomes) if isinstance(o, Result) and o.fits_sha256 != kept.fits_sha256
    ]:
        seconds, again = ends_at - time.monotonic(), [requests[at] for at in others]
        for at in others:
            outcomes[at] = DeadlineError.after(seconds)
        with suppress(TimeoutError):
            asking = dispatcher.decide_together(kept.replica, again, seconds * _REPLICAS_SHARE)
            for at, outcome in zip(others, await asyncio.wait_for(asking, seconds), strict=True):
                outcomes[at] = outcome
                # That replica may have changed its fits meanwhile.
                kept = outcome if isinstance(outcome, Result) else kept
