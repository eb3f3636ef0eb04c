"""Downloads from the model hub, and says why when that fails."""

from functools import partial
from pathlib import Path

from sayso.errors import CheckpointError, one_line
from sayso.runtime.checkpoint.busy import is_busy, retry_while_busy


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the repository's folder. A busy hub is asked again, and the files that have arrived are kept."""
    from huggingface_hub import snapshot_download

    repository, inner = split(name)
    fetch = partial(snapshot_download, repository, revision=revision, allow_patterns=[inner + p for p in patterns])
    try:
        return Path(retry_while_busy(fetch, _status, "hub", repository))
    except Exception as error:
        raise CheckpointError(f"Model {name} {_explain(error, revision)}") from error


def split(name: str) -> tuple[str, str]:
    """Returns the repository's name, and what the names of the model's files begin with there."""
    parts = name.split("/")
    return "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])


def _status(error: BaseException | None) -> int:
    """Returns the HTTP status behind `error`, or 0. The hub's client may wrap it in a cache error."""
    from huggingface_hub.errors import HfHubHTTPError

    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error.response.status_code if isinstance(error, HfHubHTTPError) else 0


def _explain(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    if is_busy(status := _status(error)):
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
