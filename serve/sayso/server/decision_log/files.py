"""One gateway's files in a decision log. Its methods block, so they run on a thread."""

import logging
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sayso.server.decision_log.lines import STEMS, make_folder, private

_FILE_BYTES = 2**26
# A small share has smaller files, so that deleting one loses only a small part of it.
_FEWEST_FILES = 16
# The kind, the time, a random part and the tenant. A file with another name is somebody else's, and is never deleted.
_NAME = re.compile(rf"(?:{'|'.join(STEMS.values())})-\d{{8}}T\d{{6}}\.\d{{6}}-[0-9a-f]{{8}}(?:-(?P<tenant>.+))?\.jsonl")


@dataclass(frozen=True, slots=True)
class _Open:
    path: Path
    # The size at which it is full.
    limit: int


class Files:
    """Appends to a file for each tenant and kind of line, and makes room whenever it begins another.

    Each file holds one tenant's lines, so a tenant can make room by deleting only its own.
    """

    def __init__(self, folder: Path, capacity: int, on_delete: Callable[[int], None]) -> None:
        """`on_delete` is told the number of lines in each file that is deleted."""
        self._folder, self._capacity, self._on_delete = folder, capacity, on_delete
        self._open: dict[tuple[str, str | None], _Open] = {}

    def append(self, stem: str, tenant: str | None, lines: Sequence[bytes]) -> None:
        """Writes all of the lines. If it raises `OSError`, it has written none of them."""
        rest = memoryview(b"".join(lines))
        current = self._open.pop((stem, tenant), None) or self._begin(stem, tenant, len(rest))
        # It is opened each time, because another gateway or the operator may have removed it.
        with open(current.path, "ab", buffering=0, opener=private) as file:
            size = file.tell()
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if size:
                    file.truncate(size)
                else:
                    current.path.unlink()
                raise
            if file.tell() < current.limit:
                self._open[stem, tenant] = current

    def _begin(self, stem: str, tenant: str | None, size: int) -> _Open:
        """Deletes the tenant's oldest files while the folder is too full and the tenant has over an equal share."""
        make_folder(self._folder)
        found = self._by_tenant()
        own = sorted(found[tenant])
        share = self._capacity // len(found)
        limit = min(_FILE_BYTES, share // _FEWEST_FILES)
        others = sum(length for name, files in found.items() if name != tenant for _, length, _ in files)
        excess = sum(length for _, length, _ in own) + max(size, limit) - max(share, self._capacity - others)
        for _, length, path in own:
            if excess > 0:
                self._delete(path)
                excess -= length
        name = f"{stem}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(4)}"
        return _Open(self._folder / (f"{name}-{tenant}.jsonl" if tenant else f"{name}.jsonl"), limit)

    def _by_tenant(self) -> defaultdict[str | None, list[tuple[float, int, Path]]]:
        """Returns each file's time, size and path. Those of ended gateways count too, since nobody else sees them."""
        found = defaultdict(list)
        for path in self._folder.iterdir():
            if match := _NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    found[match["tenant"]].append((status.st_mtime, status.st_size, path))
        return found

    def _delete(self, path: Path) -> None:
        # Of two gateways that delete one file, only the first reports it.
        with suppress(FileNotFoundError):
            with path.open("rb") as file:
                count = sum(1 for _ in file)
            path.unlink()
            message = "The decision log is full, so %s is deleted, with %d lines. decision_log_gib sets its size."
            logging.getLogger("sayso").warning(message, path.name, count)
            self._on_delete(count)
