"""The `calibration` setting: a file's text, its path or its URL in a bucket. The last two may end in its hash."""

import hashlib
import logging
import re
from functools import lru_cache
from pathlib import Path

from sayso.core import documents
from sayso.errors import DataError, SettingsError
from sayso.operation.settings import is_bucket
from sayso.runtime.calibration.file import Calibration
from sayso.runtime.calibration.fits import ServedFits
from sayso.runtime.checkpoint import bucket

MAX_BYTES = 2**28
_HASH = "#sha256="
# A file up to this size travels to the replicas inside their settings.
_INLINE_BYTES = 2**20


def open_fits(setting: str) -> ServedFits:
    return _open(setting)[0]


def pin(setting: str) -> str:
    """Returns a setting that means the same fits on every replica, also on one that starts much later."""
    place = setting.partition(_HASH)[0]
    # A whole path may exist only on the replicas' nodes.
    if not _is_text(setting) and Path(place).is_absolute() and not Path(place).exists():
        return setting
    fits, content = _open(setting)
    if _is_text(setting):
        return setting
    if len(content) <= _INLINE_BYTES:
        return content.decode() if content.isascii() else fits.file.text().decode()
    return f"{place if is_bucket(place) else Path(place).expanduser().absolute()}{_HASH}{fits.file_sha256}"


def followed_file(setting: str | None) -> Path | None:
    """Returns the file whose changes a server follows. Text, a bucket's file and a file with a hash never change."""
    if not setting or _is_text(setting) or is_bucket(setting) or _HASH in setting:
        return None
    return Path(setting).expanduser().absolute()


def _is_text(setting: str) -> bool:
    return setting.lstrip("\ufeff \r\n").startswith("{")


def _open(setting: str) -> tuple[ServedFits, bytes]:
    place, has_hash, expected = ("its text", "", "") if _is_text(setting) else setting.partition(_HASH)
    try:
        if has_hash and not re.fullmatch("[0-9a-fA-F]{64}", expected):
            raise DataError(f"{_HASH} should be followed by 64 hexadecimal digits, and not by {expected[:200]!r}.")
        content = setting.encode() if _is_text(setting) else _read(place)
        if len(content) > MAX_BYTES:
            raise DataError(f"{place} is over the limit of {MAX_BYTES // 2**20} MiB.")
        digest = hashlib.sha256(content).hexdigest()
        if expected and expected.lower() != digest:
            raise DataError(f"{place} has changed: its SHA-256 is {digest}, and should be {expected}.")
        file = Calibration.parse(content, place)
    except DataError as error:
        raise SettingsError(f"Setting calibration: {error}") from None
    if names := dict.fromkeys(fit.name for fit in file.fits if fit.head and fit.threshold and not fit.gate):
        _note_missing_gates(", ".join(names))
    return ServedFits(file, digest), content


@lru_cache(64)
def _note_missing_gates(names: str) -> None:
    """It is cached so that it is said once, since a start opens its file several times."""
    logging.getLogger("sayso").warning(
        "These fits have no gate, so x_act can be true for a state that is unlike their rows: %s. "
        "Run sayso learn on their suite again to get one.",
        names,
    )


def _read(place: str) -> bytes:
    if is_bucket(place):
        return bucket.read_object(place, MAX_BYTES + 1)
    with documents.named(path := Path(place).expanduser()), path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
