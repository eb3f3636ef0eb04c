"""Gives each of the remote engine's servers to one replica.

Ray's ranks cannot do this, because a replacement starts before the replica that it replaces has given its rank back.
"""

import asyncio
import hashlib
import random
from collections.abc import Sequence

import ray
from ray.exceptions import RayError

_RETRY_SECONDS = 1.0


async def lease(urls: Sequence[str]) -> str:
    """Waits for a URL that no living replica holds.

    The lease is an empty placement group: Ray keeps its name unique, and removes it when its maker dies.
    """
    while True:
        # The order is random, so that a server that is down does not take every attempt.
        for url in random.sample(list(urls), len(urls)):
            try:
                ray.util.placement_group([{"memory": 1}], name=f"sayso-{hashlib.sha256(url.encode()).hexdigest()}")
            except (RayError, ValueError) as error:
                if "already exists" not in str(error):
                    raise
            else:
                return url
        await asyncio.sleep(_RETRY_SECONDS)
