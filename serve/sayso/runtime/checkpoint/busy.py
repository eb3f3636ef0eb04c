"""Waits out a hub or a bucket that is busy."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")

# The pauses between tries add up to about this long. Time spent downloading does not count, since that can take hours.
# Within one try, the store's own client repeats some requests up to five times.
RETRY_SECONDS = 120


def is_busy(status: int) -> bool:
    return status in (408, 429) or status >= 500


def retry_while_busy(
    download: Callable[[], T], status_of: Callable[[BaseException | None], int], store: str, name: str
) -> T:
    """`status_of` returns the HTTP status behind an error, or 0 if there is none."""

    def report(attempt: tenacity.RetryCallState) -> None:
        status = status_of(attempt.outcome.exception() if attempt.outcome else None)
        message = "The %s answered %s for %s. Trying again in %.0f s."
        logging.getLogger("sayso").warning(message, store, status, name, attempt.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: is_busy(status_of(error))),
        # The jitter keeps a cluster's replicas from asking in step.
        wait=tenacity.wait_exponential(max=20) + tenacity.wait_random(0, 1),
        stop=lambda attempt: attempt.idle_for >= RETRY_SECONDS,
        before_sleep=report,
        reraise=True,
    )
    return retrying(download)
