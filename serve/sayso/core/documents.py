"""The JSON files that users keep: each has a format version, is read strictly, and is written whole or not at all."""

import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sayso.core import strict_json
from sayso.errors import DataError, InvalidRequestError

# The permissions of a file that only its owner and its group can read.
PRIVATE = 0o640
# A state or a question may nest as deep as the limit allows, and Sayso's files put up to five levels around it.
_WRAPPING = 8


def optional() -> Any:
    """Returns a field that is None by default, and is then not written. So older files keep their bytes and hashes."""
    return Field(None, exclude_if=lambda value: value is None)


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def of(cls, value: Any, where: object) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            problem = error.errors()[0]
            raise DataError(f"{where}: {'.'.join(map(str, problem['loc'])) or 'value'}: {problem['msg']}.") from None


class Document(Record):
    FORMAT: ClassVar[str]
    LATEST_VERSION: ClassVar[int] = 1

    format_version: int = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        with named(path):
            return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, text: bytes, where: object) -> Self:
        value = parse(text, where)
        if not isinstance(value, dict) or value.pop("format", None) != cls.FORMAT:
            raise DataError(f"{where} is not a {cls.FORMAT} file.")
        if type(version := value.get("format_version")) is not int or not 1 <= version <= cls.LATEST_VERSION:
            raise DataError(
                f"{where} has the unknown format version {version!r:.40}. "
                f"This release reads up to version {cls.LATEST_VERSION}."
            )
        return cls.of(value, where)

    def text(self) -> bytes:
        return pretty({"format": self.FORMAT, **self.model_dump(mode="json")})


def parse(text: bytes, where: object, first_line: int = 1) -> Any:
    try:
        return strict_json.parse(text.rstrip(b"\r\n"), first_line, _WRAPPING)
    except InvalidRequestError as error:
        raise DataError(f"{where}: {error.problems[0]['msg']}.") from None


def line(value: object) -> bytes:
    """Returns one line of JSON Lines. Keys keep their order, which the model sees."""
    # A lone surrogate, as in an id that is passed through, becomes its JSON escape.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace") + b"\n"


def pretty(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def digest(value: object) -> str:
    return hashlib.sha256(line(value)).hexdigest()


def file_digest(path: Path) -> str:
    with named(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def named(path: Path) -> Iterator[None]:
    """Turns an `OSError` into a `DataError` that names the file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}.") from None


def mode_from(*sources: Path) -> int:
    """Returns the permissions of a file that is made from these. They shut out whoever cannot read one of them."""
    mode = 0o666
    for source in sources:
        with named(source):
            found = source.stat().st_mode
        if not found & stat.S_IRGRP:
            mode &= ~stat.S_IRWXG
        if not found & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
    return mode


def create(path: Path, mode: int) -> None:
    """Makes an empty file if there is none, and leaves it with no permissions beyond `mode`."""
    with named(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with named(path):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, mode))
        if (found := path.stat().st_mode) & 0o666 & ~mode:
            path.chmod(found & mode)


def write(path: Path, parts: Iterable[bytes], mode: int = PRIVATE) -> None:
    """A file that is replaced gains no reader, whatever `mode` says."""
    with named(path):
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        draft = path.parent / f".{path.name}.{os.getpid()}"
        try:
            draft.touch(mode & mode_from(path) if path.exists() else mode)
            with draft.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
