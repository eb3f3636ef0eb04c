"""What a gateway does when replicas fail, freeze, drain or are full. Ray is left out, and time is simulated."""

import asyncio
import dataclasses
import time

import pytest

from sayso.core.decision import Question, Request, Result, Usage, Work
from sayso.errors import (
    DeadlineError,
    EngineCrashError,
    EngineError,
    OverloadedError,
    TooLongError,
    UnanswerableError,
    UnavailableError,
    UnsupportedRequestError,
)
from sayso.operation import metrics
from sayso_cluster.gateway import batches, crashes, roster
from sayso_cluster.gateway.affinity import affinity, order
from sayso_cluster.gateway.dispatch import PLACEMENT_SECONDS, Dispatcher, ReplicaDiedError
from tests.clock import simulated

REQUEST = Request("A box.", (Question("q", "noul", "Is it wet?", {"false": None, "true": None}),))
REPLICAS = A, B, C, D = list(order(affinity(REQUEST), "wxyz"))
FOR_EVER = 10**6


class Cluster:
    """By replica: the error that it raises, the seconds that a decision takes, and the health that it reports."""

    def __init__(self, replicas=REPLICAS):
        self.errors, self.seconds, self.health, self.asked, self.requests = {}, {}, {}, [], []
        self.lacking = ()
        self.offer(replicas)
        self.dispatcher = Dispatcher(self, self.send, metrics.discard)

    def offer(self, replicas):
        self.offered = replicas
        roster.offer(self, replicas)

    async def send(self, ticket, method, *arguments):
        if not self.offered:
            await asyncio.sleep(FOR_EVER)
        replica, ticket.accepted = ticket.place(self.offered), True
        if method == "health":
            await asyncio.sleep(FOR_EVER if self.health.get(replica) == "frozen" else 0)
            return self.health.get(replica, "ready")
        self.asked.append(replica)
        self.requests.append(arguments[0])
        await asyncio.sleep(self.seconds.get(replica, 0))
        if self.errors.get(replica) is ReplicaDiedError:
            raise ReplicaDiedError("why")
        if replica in self.lacking:
            error = UnsupportedRequestError("No such question.")
            error.lacks_fit = True
            if len(arguments[0]) == 1 and not arguments[0][0].in_batch:
                return [error]
            raise error
        result = Result((), Usage(1, 1, 1, 0), Work(0, 0, 0, 1, 0, 0), replica)
        return [self.errors[replica]("why") if replica in self.errors else result] * len(arguments[0])

    async def answerer(self, request=REQUEST):
        return (await batches.decide(self.dispatcher, [request], 2 * FOR_EVER))[0].replica


@simulated
async def test_a_full_replicas_request_goes_to_the_least_loaded_other_as_overflow():
    cluster = Cluster([A, B, C])
    cluster.seconds = {A: 2, B: FOR_EVER}
    states = (dataclasses.replace(REQUEST, state=str(number)) for number in range(99))
    busy = asyncio.ensure_future(cluster.answerer(next(r for r in states if next(order(affinity(r), [A, B, C])) == B)))
    await asyncio.sleep(0.1)
    cluster.errors[A] = OverloadedError
    assert await cluster.answerer() == C and cluster.requests[-1][0].is_overflow
    assert cluster.dispatcher.roster.state(A) == "ready" and not busy.done()


@pytest.mark.parametrize(("error", "tries"), [(OverloadedError, 2), (UnanswerableError, 2), (EngineError, 3)])
@simulated
async def test_a_failure_is_tried_on_other_replicas_but_not_on_all(error, tries):
    cluster = Cluster()
    cluster.errors = dict.fromkeys(REPLICAS, error)
    with pytest.raises(error):
        await cluster.answerer()
    assert len(set(cluster.asked)) == len(cluster.asked) == tries

    cluster = Cluster()
    cluster.errors = {A: error}
    assert await cluster.answerer() != A


@pytest.mark.parametrize("error", [OverloadedError, UnanswerableError, EngineError, ReplicaDiedError])
@simulated
async def test_the_only_replica_is_asked_once_and_gets_the_next_request_too(error):
    cluster = Cluster([A])
    cluster.errors[A] = error
    with pytest.raises(error):
        await cluster.answerer()
    cluster.errors.clear()
    assert await cluster.answerer() == A and cluster.asked == [A, A]


@simulated
async def test_a_replica_that_failed_is_passed_over_for_a_while():
    cluster = Cluster()
    cluster.errors[A] = EngineError
    await cluster.answerer()
    cluster.errors.clear()
    assert await cluster.answerer() == B and cluster.dispatcher.roster.state(A) == "out"
    await asyncio.sleep(roster.EJECTION_SECONDS)
    assert await cluster.answerer() == A


@pytest.mark.parametrize("crash", [EngineCrashError, ReplicaDiedError])
@simulated
async def test_an_input_that_crashes_two_replicas_is_refused_for_a_while(crash):
    cluster = Cluster()
    cluster.errors = dict.fromkeys(REPLICAS, crash)
    for _ in range(3):
        with pytest.raises(UnanswerableError, match="Two replicas crashed"):
            await cluster.answerer()
    assert cluster.asked == [A, B]
    cluster.errors.clear()
    assert await cluster.answerer(dataclasses.replace(REQUEST, state="Another box."))
    await asyncio.sleep(crashes.MEMORY_SECONDS)
    assert await cluster.answerer() == A


@simulated
async def test_identical_requests_that_meet_one_crash_are_not_banned():
    cluster = Cluster()
    cluster.errors[A], cluster.seconds[B] = EngineCrashError, 1
    assert await asyncio.gather(*(cluster.answerer() for _ in range(3))) == [B] * 3


@simulated
async def test_a_request_that_was_answered_between_two_crashes_is_not_blamed():
    cluster = Cluster()
    for crashing, answering in ((A, B), (B, C)):
        cluster.errors = {crashing: EngineCrashError}
        assert await cluster.answerer() == answering


@pytest.mark.parametrize("health", ["frozen", "suspect", "out"])
@simulated
async def test_a_request_leaves_a_suspect_replica_which_gets_no_more_until_it_is_ready(health):
    cluster, began = Cluster(), time.monotonic()
    cluster.seconds[A], cluster.health[A] = FOR_EVER, health
    assert await cluster.answerer() == B and time.monotonic() - began < 3.5
    await asyncio.sleep(60)
    assert await cluster.answerer() == B and cluster.asked == [A, B, B]
    cluster.seconds.clear()
    cluster.health.clear()
    await asyncio.sleep(5)
    assert await cluster.answerer() == A


@simulated
async def test_a_request_moves_once_so_that_a_wrong_suspicion_never_fails_it():
    cluster = Cluster()
    cluster.seconds, cluster.health = dict.fromkeys(REPLICAS, 15), dict.fromkeys(REPLICAS, "suspect")
    assert await cluster.answerer() == B and cluster.asked == [A, B]


@pytest.mark.parametrize("is_draining", [False, True])
@simulated
async def test_a_replica_that_is_slow_or_draining_keeps_its_request(is_draining):
    cluster = Cluster()
    cluster.seconds[A] = 15
    answerer = asyncio.ensure_future(cluster.answerer())
    await asyncio.sleep(2)
    cluster.offer(REPLICAS[1:] if is_draining else REPLICAS)
    assert cluster.dispatcher.roster.state(A) == ("draining" if is_draining else "ready")
    assert await answerer == A and cluster.asked == [A]


@simulated
async def test_with_no_replica_a_request_is_refused_before_the_sdks_give_up():
    cluster, began = Cluster([]), time.monotonic()
    with pytest.raises(UnavailableError):
        await cluster.answerer()
    assert PLACEMENT_SECONDS <= time.monotonic() - began < 6 and not cluster.dispatcher.tickets


BATCH = [dataclasses.replace(REQUEST, state=f"Box {number}") for number in range(100)]


def answerers(outcomes):
    return [outcome.replica if isinstance(outcome, Result) else type(outcome) for outcome in outcomes]


@simulated
async def test_a_batch_takes_one_call_to_each_replica_and_its_states_go_home():
    cluster = Cluster()
    found = answerers(await batches.decide(cluster.dispatcher, BATCH, 20))
    assert found == [next(order(affinity(request), REPLICAS)) for request in BATCH]
    assert sorted(cluster.asked) == sorted(REPLICAS) and not cluster.dispatcher._ledger.loads


@pytest.mark.parametrize("fault", [ReplicaDiedError, EngineError, "frozen"])
@simulated
async def test_the_states_of_a_replica_that_fails_go_to_the_others(fault):
    cluster = Cluster()
    if fault == "frozen":
        cluster.seconds[A], cluster.health[A] = FOR_EVER, fault
    else:
        cluster.errors[A] = fault
    assert set(answerers(await batches.decide(cluster.dispatcher, BATCH, 20))) == {B, C, D}


@simulated
async def test_a_slow_replica_loses_only_its_own_states_at_the_deadline():
    cluster = Cluster([A, B])
    cluster.seconds[A] = FOR_EVER
    assert set(answerers(await batches.decide(cluster.dispatcher, BATCH, 20))) == {B, DeadlineError}
    assert not cluster.dispatcher._ledger.loads and not cluster.dispatcher.tickets


@simulated
async def test_a_state_that_crashes_replicas_is_banned_and_the_rest_of_its_batch_is_not():
    cluster, bad = Cluster(), BATCH[50]

    async def send(ticket, method, *arguments):
        reply = await cluster.send(ticket, method, *arguments)
        if method == "decide" and bad in arguments[0]:
            raise ReplicaDiedError("why")
        return reply

    dispatcher = Dispatcher(cluster, send, metrics.discard)
    for _ in range(2):
        cluster.requests.clear()
        found = answerers(await batches.decide(dispatcher, BATCH, 20))
        assert found.pop(50) is UnanswerableError and set(found) <= set(REPLICAS)
    assert not any(bad in sent for sent in cluster.requests)


@simulated
async def test_the_states_of_a_failed_replica_do_not_flood_another():
    cluster = Cluster([A, B])
    cluster.errors[A], cluster.seconds[B] = EngineError, 1
    running = asyncio.ensure_future(batches.decide(cluster.dispatcher, BATCH, 20))
    await asyncio.sleep(0.5)
    assert len(cluster.dispatcher.tickets) == 1 + batches.RETRIES_AT_ONCE
    assert set(answerers(await running)) == {B}


@simulated
async def test_with_no_replica_a_batch_is_refused_as_soon_as_a_request_is():
    cluster, began = Cluster([]), time.monotonic()
    assert set(answerers(await batches.decide(cluster.dispatcher, BATCH, 20))) == {UnavailableError}
    assert time.monotonic() - began < 6


@pytest.mark.parametrize("changes_meanwhile", [False, True])
@simulated
async def test_a_batch_has_one_version_of_the_fits_while_replicas_take_up_another(changes_meanwhile):
    cluster, fits = Cluster(), {A: "new", B: "old", C: "old", D: "old"}

    async def send(ticket, method, *arguments):
        if changes_meanwhile and len(cluster.asked) >= len(REPLICAS):
            fits.update(dict.fromkeys(fits, "new"))
        results = await cluster.send(ticket, method, *arguments)
        return [dataclasses.replace(result, fits_sha256=fits[result.replica]) for result in results]

    results = await batches.decide(Dispatcher(cluster, send, metrics.discard), BATCH, 20)
    assert [result.fits_sha256 for result in results] == ["new" if changes_meanwhile else "old"] * len(BATCH)


@simulated
async def test_one_state_keeps_its_time_limit_and_has_its_refusal_in_its_place():
    cluster = Cluster()
    cluster.errors[A] = TooLongError
    [refused] = await batches.decide(cluster.dispatcher, [REQUEST], 20)
    cluster.seconds = dict.fromkeys(REPLICAS, FOR_EVER)
    [late] = await batches.decide(cluster.dispatcher, [REQUEST], 0.1)
    assert (type(refused), type(late), cluster.asked) == (TooLongError, DeadlineError, [A, A])


@pytest.mark.parametrize("states", [1, 20])
@simulated
async def test_a_fit_is_missing_only_if_every_ready_replica_lacks_it(states):
    cluster = Cluster()
    requests = [REQUEST, *(dataclasses.replace(REQUEST, state=str(number)) for number in range(1, states))]
    requests = [request.changed(in_batch=states > 1) for request in requests]
    cluster.lacking = (A, B, C)
    assert [result.replica for result in await batches.decide(cluster.dispatcher, requests, 9)] == [D] * states
    assert sorted(cluster.dispatcher.roster.ready(())) == sorted(REPLICAS)
    cluster.lacking = REPLICAS
    with pytest.raises(UnsupportedRequestError, match="No such question"):
        await batches.decide(cluster.dispatcher, requests, 9)
