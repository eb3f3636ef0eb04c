"""The one policy for sending a request again. It tries until it knows who is to blame for a failure."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from sayso.client.pacing import Pace
from sayso.client.transport import BUSY, MALFORMED, REFUSED, REQUEST_AT_FAULT, TIMED_OUT, Reply

# How long a server may answer nothing before a call gives up.
PATIENCE_SECONDS = 60.0
# After so many failures that are not the server's load, a request is suspected of causing them.
TRIES = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
# The server does not have this method at all.
_NOT_IMPLEMENTED = 501


async def send_patiently(
    send: Callable[[], Awaitable[Reply]],
    pace: Pace,
    answers_probe: Callable[[], Awaitable[bool]] | None = None,
    slow_down: Callable[[], None] = lambda: None,
) -> tuple[Reply, bool]:
    """Returns the last reply, and whether this request alone is to blame if that is a failure.

    No route has an effect that a second request would double, so sending one again is safe.
    """
    faults, pause, is_suspect = 0, _FIRST_PAUSE, False
    first_failed_at: float | None = None
    while True:
        status = (reply := await send()).status
        if status == 200 or status in REQUEST_AT_FAULT:
            return reply, True
        # Without any sign of life from the server, these most often mean a wrong URL.
        if status == _NOT_IMPLEMENTED or (status in (REFUSED, MALFORMED) and not (first_failed_at or pace.answered_at)):
            return reply, False
        if status in (*BUSY, TIMED_OUT):
            slow_down()
        has_failed = status >= 500 or status in (TIMED_OUT, MALFORMED)
        if has_failed and status not in BUSY:
            faults += 1
        first_failed_at = first_failed_at or time.monotonic()
        is_gone = time.monotonic() - max(first_failed_at, pace.answered_at or 0) > PATIENCE_SECONDS
        # A firewall may forbid a request for its text.
        may_be_to_blame = status == 403 or (has_failed and (is_suspect or is_gone or faults >= TRIES))
        if may_be_to_blame and answers_probe and await answers_probe():
            if is_suspect:
                return reply, True
            # The outage may have ended just now, so the request is blamed only if it fails once more.
            is_suspect = True
            continue
        is_final = 300 <= status < 500 and status not in (*BUSY, 408)
        if is_gone or is_final or reply.retry_after > PATIENCE_SECONDS:
            return reply, False
        await asyncio.sleep(max(reply.retry_after, pause) * random.uniform(1, 1.5))
        pause = min(2 * pause, _LONGEST_PAUSE)
