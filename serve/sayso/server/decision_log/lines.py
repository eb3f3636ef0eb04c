"""The lines of a decision log, and the keyed hash that stands for a state in them."""

import hmac
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import StrictBool, StrictInt

from sayso.core import documents
from sayso.core.decision import Content, Kind, Referral
from sayso.errors import DataError
from sayso.runtime.calibration.file import Asked

KEY_FILE = "hash.key"
# Version 3 has sets, and lists as their labels.
LATEST_VERSION = 3
Label = StrictBool | StrictInt | str | list[str]
_LOG = logging.getLogger("sayso")


class _Line(documents.Record):
    format_version: Literal[1, 2, 3] = 1
    time: str
    request_id: str
    # The position of the state in a batch.
    index: int
    tenant: str | None


class LoggedAnswer(documents.Record):
    type: Kind
    question_sha256: str
    probabilities: dict[str, float]
    fit: str | None
    act: bool | None
    # The question's text is logged only with the state, because it may quote the state. A saved question's cannot.
    asked: Asked | None = documents.optional()
    # Only a cascade's answers have this.
    model: str | None = documents.optional()
    # Version 1 has none of these three.
    fit_id: str | None = documents.optional()
    refer: Referral | None = documents.optional()
    # The saved question that the request named. The hash and the text are those of the wording that was answered.
    saved: str | None = documents.optional()


class DecisionLine(_Line):
    client_request_id: str | None = documents.optional()
    model: str
    # The name that the request used, if that is a route's.
    route: str | None = documents.optional()
    calibration_file_sha256: str | None = documents.optional()
    state_hash: str
    # Images are never logged.
    images: int
    answers: dict[str, LoggedAnswer]
    state: Content | None = documents.optional()


class ShadowLine(DecisionLine):
    """What a shadow answered. No client saw it, and it never holds the state."""


class FeedbackLine(_Line):
    labels: dict[str, Label]


LineT = TypeVar("LineT", DecisionLine, ShadowLine, FeedbackLine)
# The names of each kind's files begin with these.
STEMS = {DecisionLine: "decisions", ShadowLine: "shadows", FeedbackLine: "feedback"}


def state_hash(key: bytes, state: Content, images: Sequence[bytes] = ()) -> str:
    """`images` are digests. Without the key, nobody can test a guess at the state against this hash."""
    # The readers of users' files trim a cell, and a state must be found there again.
    state = state.strip() if isinstance(state, str) else state
    return hmac.digest(key, documents.line(state) + b"".join(images), "sha256")[:16].hex()


def read_key(path: Path) -> bytes:
    if not (key := path.read_bytes().strip()):
        raise OSError(f"{path} is empty")
    return key


def make_key(folder: Path) -> bytes:
    """Returns the folder's key. Of several gateways that find none, the first one's becomes everyone's."""
    if not (path := folder / KEY_FILE).exists():
        make_folder(folder)
        draft = folder / f".{KEY_FILE}.{secrets.token_hex(8)}"
        try:
            with open(draft, "x", opener=private) as file:
                file.write(secrets.token_hex(32) + "\n")
            with suppress(FileExistsError):
                path.hardlink_to(draft)
        finally:
            draft.unlink(missing_ok=True)
    return read_key(path)


def make_folder(folder: Path) -> None:
    """A new folder is closed to other users, because its files' names say who the tenants are."""
    folder.mkdir(0o770, parents=True, exist_ok=True)


def private(path: str, flags: int) -> int:
    """Opens a file that, if it is new, only its owner and its group can read."""
    return os.open(path, flags, documents.PRIVATE)


def read(folder: Path, kind: type[LineT], on_damage: Callable[[str], None] = _LOG.warning) -> Iterator[LineT]:
    """Yields the lines of one kind, from the folder and from those inside it. A server may be writing there.

    A damaged line is skipped, and `on_damage` is told where it is and what is wrong with it.
    """
    for path in sorted(folder.rglob(f"{STEMS[kind]}-*.jsonl")):
        # A gateway may have deleted an old file since it was listed.
        with documents.named(path), suppress(FileNotFoundError), path.open("rb") as file:
            for number, text in enumerate(file, 1):
                # A line without its end is still being written, or was cut off by a full disk.
                if text.endswith(b"\n") and text.strip():
                    try:
                        yield _parse(text, kind, f"{path}, line {number}", number)
                    except _LaterVersionError:
                        raise
                    except DataError as error:
                        on_damage(str(error))


class _LaterVersionError(DataError):
    """Such a line is not damaged, and skipping it would leave out all that a later release wrote."""


def _parse(text: bytes, kind: type[LineT], where: str, number: int) -> LineT:
    value = documents.parse(text, where, number)
    if isinstance(value, dict) and type(version := value.get("format_version")) is int and version > LATEST_VERSION:
        raise _LaterVersionError(
            f"{where} has the unknown format version {version!r:.40}. "
            f"This release reads up to version {LATEST_VERSION}."
        )
    return kind.of(value, where)
