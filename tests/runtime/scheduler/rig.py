"""A replica's scheduler, recovery and watchdog around an engine without a model. Prompts are made-up token ids."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

from benchmarks.instant import PACED_TOKENS_A_SECOND
from sayso.core.decision import Request
from sayso.errors import OverloadedError
from sayso.operation import metrics
from sayso.runtime.prompts import Prefix, Prompt
from sayso.runtime.replica.recovery import Recovery
from sayso.runtime.replica.watchdog import Watchdog
from sayso.runtime.scheduler.limits import Limits
from sayso.runtime.scheduler.scheduler import Scheduler

DEADLINE = 8
SERVER = Limits.for_server(DEADLINE)
PROBE_LABELS = 5
_NUMBERS = itertools.count(1000)


@dataclass
class Asked:
    seconds: float
    # None for a refusal.
    outcome: object

    @property
    def tokens(self):
        return self.outcome.computed_tokens if self.outcome else 0


class Rig:
    def __init__(self, engine, limits=SERVER):
        self.engine, self.faults = engine, []
        self.watchdog = Watchdog(engine, Prompt(Prefix([7]), [7], tuple(range(PROBE_LABELS))), limits, self.record)
        self.scheduler = Scheduler(engine, Recovery(self.watchdog, self.record).run, limits, shares_prefixes=True)

    def record(self, metric, _, *labels):
        self.faults += labels if metric is metrics.ENGINE_FAULTS else ()

    @property
    def health(self):
        return self.watchdog.state(self.scheduler.speed.tokens_per_second)

    def ask(self, length=670, questions=2, *, state=None, each=40, labels=2, **fields):
        """Starts a request about a state of `length` tokens. Without a number for the `state`, it is a new one."""
        prefix = Prefix([next(_NUMBERS) if state is None else state] * length)
        prompts = [Prompt(prefix, [next(_NUMBERS)] * each, tuple(range(labels))) for _ in range(questions)]
        return asyncio.ensure_future(self._ask(Request("", (), **fields), prompts))

    async def _ask(self, request, prompts):
        began = time.monotonic()
        try:
            with self.scheduler.admitting(request):
                outcome = await self.scheduler.run(request, prompts)
        except OverloadedError:
            outcome = None
        return Asked(time.monotonic() - began, outcome)

    async def offer(self, load, seconds, **fields):
        """Sends requests of 750 tokens on average, at `load` times the paced engine's capacity."""
        draw, tasks, end = random.Random(1), [], time.monotonic() + seconds
        while time.monotonic() < end:
            tasks.append(self.ask(draw.randint(270, 1070), **fields))
            await asyncio.sleep(draw.expovariate(load * PACED_TOKENS_A_SECOND / 750))
        return await asyncio.gather(*tasks)

    async def keep_asking(self, clients, seconds, *args, **fields):
        """Each client sends its next request when the last has ended, and pauses after a refusal."""
        asked, end = [], time.monotonic() + seconds

        async def client():
            while time.monotonic() < end:
                asked.append(last := await self.ask(*args, **fields))
                await asyncio.sleep(0 if last.outcome else 1)

        await asyncio.gather(*(client() for _ in range(clients)))
        return asked
