"""Downloads from the model hub, and says why when that fails."""

import logging
from pathlib import Path

import tenacity

from sayso.errors import CheckpointError, one_line

# The pauses between tries add up to about this long. Time spent downloading does not count, since that can take hours.
# Within one try, the hub's client repeats some requests up to five times itself.
RETRY_SECONDS = 120


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the download's folder. A busy hub is asked again, and the files that have arrived are kept."""
    from huggingface_hub import snapshot_download

    def report(attempt: tenacity.RetryCallState) -> None:
        status = _busy_status(attempt.outcome.exception() if attempt.outcome else None)
        message = "The hub answered %s for %s. Trying again in %.0f s."
        logging.getLogger("sayso").warning(message, status, name, attempt.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _busy_status(error) is not None),
        # The jitter keeps a cluster's replicas from asking in step.
        wait=tenacity.wait_exponential(max=20) + tenacity.wait_random(0, 1),
        stop=lambda attempt: attempt.idle_for >= RETRY_SECONDS,
        before_sleep=report,
        reraise=True,
    )
    try:
        return Path(retrying(lambda: snapshot_download(name, revision=revision, allow_patterns=patterns)))
    except Exception as error:
        raise CheckpointError(f"Model {name} {_explain(error, revision)}") from error


def _busy_status(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind `error` if it is temporary. The hub's client may wrap it in a cache error."""
    from huggingface_hub.errors import HfHubHTTPError

    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
    return status if status in (408, 429) or status >= 500 else None


def _explain(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    if status := _busy_status(error):
        cause = "limits how often this machine may ask" if status == 429 else "is busy or down"
        remedy = "Try again later" + (", or set HF_TOKEN for a higher limit." if status == 429 else ".")
        return f"could not be downloaded: the hub {cause}. It kept answering with HTTP {status}. {remedy}"
    if isinstance(error, errors.GatedRepoError):
        return "is gated. Accept its terms on the hub and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "was not found: it is no folder, and the hub does not have it. "
            "Check the name, or set HF_TOKEN if it is private."
        )
    if isinstance(error.__cause__, errors.OfflineModeIsEnabled):
        return "was not found: it is no folder, the cache does not have all of it, and HF_HUB_OFFLINE is set."
    return f"is no folder, and could not be downloaded from the hub ({one_line(error.__cause__ or error)})."
