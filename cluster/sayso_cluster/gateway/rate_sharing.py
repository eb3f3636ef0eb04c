"""Carries each gateway's counts of the keys' rates to one actor, and the totals back. No request waits for it.

Ray's own store cannot add, so there every gateway would have to read every other's counts, several times a second.
"""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

from sayso.errors import one_line
from sayso.server.keys import Keys
from sayso.server.rates import REPORT_SECONDS, Reply, Report, Totals

# Ray gives only the head this resource. Another host could vanish with the actor, or be kept running for it.
_ON_THE_HEAD = {"node:__internal_head__": 0.001}


class RateTotals:
    def __init__(self) -> None:
        self._totals = Totals()

    def add(self, gateway: str, report: Report) -> Reply:
        return self._totals.add(gateway, report, time.monotonic())


class RateSharing:
    """Runs in a gateway. The first one that has a key with a rate starts the actor, which ends when that one does."""

    def __init__(self, keys: Keys) -> None:
        context = serve.get_replica_context()
        self._keys, self._gateway, self._name = keys, context.replica_id.unique_id, f"{context.app_name} rates"
        self._actor: Any = None
        self._task = asyncio.create_task(self._share())

    async def _share(self) -> None:
        # Ray's calls block while the head is silent, so they have a thread of their own. They have no time limit,
        # because reports that piled up meanwhile would all be charged when it is back.
        loop, thread, rates = asyncio.get_running_loop(), ThreadPoolExecutor(1), self._keys.rates
        was_shared = True
        while True:
            if self._keys.has_rates:
                try:
                    rates.hear(await loop.run_in_executor(thread, self._send, rates.report(time.monotonic())))
                    was_shared = True
                except Exception as error:
                    # Ray has errors of several classes for an actor that has died, or that two gateways start at once.
                    if was_shared:
                        message = "This gateway counts the keys' rates by itself until it reaches the others again. %s"
                        logging.getLogger("sayso").warning(message, one_line(error))
                    self._actor, was_shared = None, False
            await asyncio.sleep(REPORT_SECONDS)

    def _send(self, report: Report) -> Reply:
        if self._actor is None:
            totals: Any = ray.remote(num_cpus=0, resources=_ON_THE_HEAD)(RateTotals)
            self._actor = totals.options(name=self._name, get_if_exists=True, enable_task_events=False).remote()
        reply: Reply = ray.get(self._actor.add.remote(self._gateway, report))
        return reply
