"""Sends a request to a replica, and to another if that one fails or is full. Decisions have no side effects."""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from sayso.core.decision import Outcome, Request, Result
from sayso.errors import (
    EngineCrashError,
    EngineError,
    OverloadedError,
    RequestError,
    UnanswerableError,
    UnavailableError,
)
from sayso.operation import metrics
from sayso.runtime.health import HealthState
from sayso_cluster.gateway.affinity import Affinity, affinity
from sayso_cluster.gateway.crashes import Crashes
from sayso_cluster.gateway.ledger import Ledger, Ticket
from sayso_cluster.gateway.roster import QUIET_SECONDS, Roster

MOST_REPLICAS = 3
# How long a request waits for a replica to accept it. The SDKs give up after 10 s.
PLACEMENT_SECONDS = 5.0
NO_REPLICA = "No replica is ready. Try again shortly."
ALL_FULL = "Every replica is full. Try again shortly."
_LOOK_SECONDS = 0.25
_NO_WORK = Affinity(b"", b"", 0, 0)

# Calls a replica's method, by its name and with any arguments, on the replica that the ticket chooses.
Send = Callable[..., Awaitable[Any]]


class ReplicaDiedError(UnavailableError):
    """A replica's process ended after it had accepted the call."""


class _SuspectError(EngineError):
    """The request's replica is suspect, and another is ready."""


class Dispatcher:
    def __init__(self, deployment: Hashable, send: Send, record: metrics.Recorder) -> None:
        self._send, self._record = send, record
        self._ledger, self.crashes = Ledger(), Crashes()
        self.roster = Roster(deployment, self._ask_state)
        self.tickets: set[Ticket] = set()
        # Only replicas open the checkpoint, so this is what they said last.
        self.shares_prefixes = True

    async def decide_alone(self, request: Request) -> Outcome:
        """Returns the error if a replica refuses the state itself, and raises any other."""
        self.crashes.refuse_if_banned(request)
        began, key = time.perf_counter(), affinity(request, shares_prefixes=self.shares_prefixes)
        answered: tuple[list[Outcome], Ticket] = await self.call("decide", key, request)
        [outcome], ticket = answered
        if isinstance(outcome, Result):
            self._note_answer(request, outcome)
            metrics.record_routing(self._record, outcome, time.perf_counter() - began, ticket.destination)
        return outcome

    def _note_answer(self, request: Request, result: Result) -> None:
        self.crashes.forget(request)
        self.shares_prefixes = result.shares_prefixes
        # Only the engine's own work shows that it runs.
        if result.usage.computed_tokens:
            self.roster.heard(result.replica)

    def place(self, request: Request) -> Ticket:
        """Chooses a replica for a state of a batch, if Ray offers any. The caller must close the ticket."""
        self.crashes.refuse_if_banned(request)
        key = affinity(request, shares_prefixes=self.shares_prefixes)
        ticket = Ticket(self._ledger, key, partial(self.roster.candidates, ()))
        if offered := self.roster.offered:
            ticket.place(offered)
            self._record(metrics.ROUTED, 1, ticket.destination)
        return ticket

    async def decide_together(
        self, replica: str | None, requests: list[Request], seconds: float, lacking: Sequence[str] = ()
    ) -> list[Outcome]:
        """Makes one call for a part of a batch. If that call fails, each request has its error.

        The replicas in `lacking` have no fit for the questions.
        """

        def narrow(replicas: Collection[str]) -> Collection[str]:
            return [replica] if replica and replica in replicas else self.roster.candidates(lacking, replicas)

        ticket = Ticket(self._ledger, _NO_WORK, narrow)
        outcomes: list[Outcome]
        try:
            outcomes = await self._attempt(ticket, "decide", [requests, seconds], [])
        except TimeoutError:
            outcomes = [self._unplaced()] * len(requests)
        except RequestError as error:
            return await self.decide_together(None, requests, seconds, self._lacking_too(error, ticket, lacking))
        except (OverloadedError, EngineError, UnavailableError) as error:
            outcomes = [error] * len(requests)
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, Result):
                self._note_answer(request, outcome)
            elif ticket.replica and isinstance(outcome, EngineCrashError | ReplicaDiedError):
                # No state is blamed, because most of them had not even started.
                self.roster.eject(ticket.replica)
        return outcomes

    async def call(self, method: str, key: Affinity = _NO_WORK, request: Request | None = None) -> tuple[Any, Ticket]:
        tried: list[str] = []
        failures: list[type[Exception]] = []
        lacking: Sequence[str] = ()
        while True:
            arguments = [[request], None] if request else []
            ticket = Ticket(self._ledger, key, partial(self.roster.candidates, (*tried, *lacking)))
            # A suspicion may be wrong, so it never fails a request. After one move, the request waits where it is.
            may_move = _SuspectError not in failures and len(tried) + 1 < MOST_REPLICAS
            try:
                reply = await self._attempt(ticket, method, arguments, tried if may_move else None)
                # Another replica may have room, be well, or have a fit that this one lacks.
                lacks_fit = request and isinstance(reply[0], RequestError) and reply[0].lacks_fit
                if lacks_fit or (request and isinstance(reply[0], OverloadedError | EngineError)):
                    raise reply[0]
                return reply, ticket
            except TimeoutError:
                raise self._unplaced() from None
            except RequestError as error:
                lacking = self._lacking_too(error, ticket, [*tried, *lacking])
            except (OverloadedError, EngineError, ReplicaDiedError) as error:
                if not ticket.replica:
                    raise
                tried.append(ticket.replica)
                if not self._may_retry(error, request, tried, failures):
                    raise
                failures.append(type(error))
                if request and isinstance(error, OverloadedError):
                    key = dataclasses.replace(key, by_load=True)
                    request = dataclasses.replace(request, is_overflow=True)

    def _lacking_too(self, error: RequestError, ticket: Ticket, others: Sequence[str]) -> list[str]:
        """Replicas take up new fits at different moments, so the lack of one is raised only once all have refused."""
        if not (error.lacks_fit and ticket.replica and self.roster.ready(lacking := [*others, ticket.replica])):
            raise error
        return lacking

    def _unplaced(self) -> OverloadedError | UnavailableError:
        """Returns the error for a call that no replica has accepted in time."""
        is_busy = any(other.is_running for other in self.tickets)
        return OverloadedError(ALL_FULL) if is_busy else UnavailableError(NO_REPLICA)

    def _may_retry(
        self, error: Exception, request: Request | None, tried: list[str], failures: list[type[Exception]]
    ) -> bool:
        """Draws the consequences of a failure on the last replica that was `tried`."""
        if isinstance(error, _SuspectError):
            self._record(metrics.ENGINE_FAULTS, 1, "moved")
            return True
        if isinstance(error, OverloadedError | UnanswerableError):
            # The replica itself is well, and one second opinion is enough.
            return type(error) not in failures and len(tried) < MOST_REPLICAS and bool(self.roster.ready(tried))
        self.roster.eject(tried[-1])
        has_crashed = isinstance(error, EngineCrashError | ReplicaDiedError)
        if request and has_crashed and self.crashes.count(request, tried[-1]):
            metrics.record_fault(self._record, "banned", "Two replicas crashed during one request.")
            self.crashes.refuse_if_banned(request)
        return len(tried) < MOST_REPLICAS and bool(self.roster.offered.difference(tried))

    async def _attempt(self, ticket: Ticket, method: str, arguments: Sequence[object], tried: list[str] | None) -> Any:
        """Raises `TimeoutError` if no replica accepts the call. With `tried`, it gives up on a suspect replica."""
        loop, is_suspect = asyncio.get_running_loop(), False
        timer: asyncio.Handle

        def look(unplaced_since: float) -> None:
            nonlocal timer, is_suspect
            # A replica that is full may yet send the call back.
            unplaced_since = loop.time() if ticket.is_running else unplaced_since
            if tried is not None and (replica := ticket.replica) and self.roster.ready([*tried, replica]):
                self.roster.check_if_quiet(replica)
                is_suspect = self.roster.state(replica) is HealthState.SUSPECT
            if is_suspect or loop.time() - unplaced_since > PLACEMENT_SECONDS:
                patience.reschedule(0)
            else:
                timer = loop.call_later(_LOOK_SECONDS, look, unplaced_since)

        # A timer costs each request less than a task would.
        timer = loop.call_later(QUIET_SECONDS, look, loop.time())
        self.tickets.add(ticket)
        try:
            async with asyncio.timeout(None) as patience:
                return await self._send(ticket, method, *arguments)
        except TimeoutError as error:
            raise (_SuspectError("The replica has stopped answering.") if is_suspect else error) from None
        finally:
            timer.cancel()
            self.tickets.remove(ticket)
            ticket.close()

    async def _ask_state(self, replica: str) -> HealthState:
        with closing(Ticket(self._ledger, _NO_WORK, lambda all_: [replica] if replica in all_ else all_)) as ticket:
            return HealthState(await self._send(ticket, "health"))
