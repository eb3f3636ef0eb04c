"""One state's features, for a caller that has many states in flight on its own event loop."""

from functools import partial

from sayso.core.requests import StateRequest


async def read_features(decider, state):
    return (await decider._background.arun(partial(decider._read, StateRequest(state=state)))).values
