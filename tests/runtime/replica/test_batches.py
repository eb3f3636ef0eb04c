"""A batch on one replica, with a scripted engine and simulated time."""

import asyncio
import time
from unittest import mock

import pytest

from sayso.core.decision import Result
from sayso.errors import DeadlineError
from sayso.operation.settings import ModelSettings
from sayso.runtime.formats.prompts.encoder import Encoder
from sayso.runtime.replica.replica import Replica
from sayso.runtime.scheduler.limits import Limits
from tests import samples
from tests.clock import simulated
from tests.scripted import ScriptedEngine


class OneAtATime(ScriptedEngine):
    """It answers ten prompts a second."""

    def __init__(self):
        super().__init__()
        self.seconds, self.turn = 0.1, asyncio.Lock()

    async def complete(self, *args, **kwargs):
        async with self.turn:
            return await super().complete(*args, **kwargs)


@pytest.fixture
def replica(checkpoint):
    return lambda: Replica(checkpoint, OneAtATime(), ModelSettings(model="unused"), Limits.for_server(20))


@pytest.fixture
def requests(make_request):
    return lambda count: [make_request(f"Box {n}", {"q": samples.noul("Is it wet?")}) for n in range(count)]


@simulated
async def test_a_batch_may_take_longer_than_a_request_may_wait_and_lets_other_requests_in(replica, requests):
    replica, (other, *batch), began = replica(), requests(151), time.monotonic()
    running = asyncio.ensure_future(replica.decide(batch, 20))
    await asyncio.sleep(5)
    await replica.decide([other])
    assert time.monotonic() - began < 5 + 3
    assert all(isinstance(outcome, Result) for outcome in await running)
    assert time.monotonic() - began == pytest.approx(15.1, abs=0.2)


@simulated
async def test_at_the_deadline_the_answers_so_far_are_kept_and_the_rest_is_dropped(replica, requests):
    replica = replica()
    outcomes = await replica.decide(requests(100), 4.05)
    assert [type(outcome) for outcome in outcomes] == [Result] * 40 + [DeadlineError] * 60
    await asyncio.sleep(1)
    # One call was cut short, and then the watchdog sent a probe.
    assert len(replica.engine.calls) <= 40 + 2 and not replica.engine.running


@simulated
async def test_the_questions_are_tokenized_once(replica, requests):
    replica = replica()
    with mock.patch.object(Encoder, "__call__", autospec=True, side_effect=Encoder.__call__) as encode:
        await replica.decide(requests(10), 20)
    assert sum("wet" in text for call in encode.call_args_list for text in call.args[1]) == 1
