"""A split sends each state to one of its models. If that has no fit for a question, the others are asked in turn."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sayso.core.decision import Outcome, Request
from sayso.errors import RequestError, SaysoError, UnavailableError
from sayso.operation import metrics
from sayso.server.backend import Served
from sayso.server.catalog.routes import Route


async def decide(
    name: str, route: Route, models: Mapping[str, Served], requests: Sequence[Request], seconds: float
) -> list[Outcome]:
    began, orders, weights = time.monotonic(), list(map(route.order, requests)), route.split or {}
    outcomes: dict[int, Outcome] = {}
    # What a model raised is the fault of the questions, and not of one state.
    raised: list[SaysoError] = []

    async def ask(model: str, positions: list[int]) -> None:
        left = seconds + began - time.monotonic()
        try:
            found = await models[model].backend.decide([requests[at] for at in positions], left)
        except SaysoError as error:
            raised.append(error)
            found = [error] * len(positions)
        for at, outcome in zip(positions, found, strict=True):
            # A model may have been given the weight 0 because it is down. The refusal then says more.
            is_out = isinstance(outcome, UnavailableError) and not weights[model]
            if at not in outcomes or not (is_out or _lacks_fit(outcome)):
                outcomes[at] = outcome

    for turn in range(len(weights)):
        groups = defaultdict[str, list[int]](list)
        for at, order in enumerate(orders):
            if at not in outcomes or _lacks_fit(outcomes[at]):
                groups[order[turn]].append(at)
                if turn:
                    models[order[turn - 1]].record(metrics.PASSED_OVER, 1, name, "unsupported")
        if not groups:
            break
        await asyncio.gather(*(ask(model, positions) for model, positions in groups.items()))
    # Only if no model takes the questions are they the whole batch's fault.
    if isinstance(first := outcomes[0], RequestError) and all(
        isinstance(outcome, RequestError) and outcome in raised for outcome in outcomes.values()
    ):
        raise first
    return [outcomes[at] for at in range(len(requests))]


def _lacks_fit(outcome: Outcome) -> bool:
    return isinstance(outcome, RequestError) and outcome.lacks_fit
