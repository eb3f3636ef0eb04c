"""The lines of a keys file that may be caught half written.

A line that is cut can grant more than the whole one: it has lost its limits, or the start of a key has become a key.
Only a last line without a newline can be cut. A Kubernetes Secret ends like that too, so more evidence is needed.
"""

import re

# The start of a key can be guessed if it is shorter than this.
_STRONG_LENGTH = 16


def entry_of(line: bytes) -> bytes:
    """Returns a line's key and options, with single spaces and without its comment."""
    return b" ".join(re.sub(rb"(^|\s)#.*", b"", line).split())


def _secret(entry: bytes) -> bytes:
    return entry.partition(b" ")[0]


def _options(entry: bytes) -> set[bytes]:
    return {word.partition(b"=")[0] for word in entry.split()[1:]}


def _is_narrowed(earlier: bytes, entry: bytes) -> bool:
    """Says whether `entry` is the start of `earlier` and grants less, as `rate=10` does beside `rate=100`."""
    rest = rb"[0-9.]+" if entry.split()[-1].startswith(b"rate=") else rb",\S+"
    return bool(_options(entry) and re.fullmatch(re.escape(entry) + rest, earlier))


class KeyLines:
    """Remembers a file's earlier versions, and judges each new one by them."""

    def __init__(self) -> None:
        self._in_use: list[bytes] = []
        # Each key's latest entry. Removed keys stay, because a slow writer empties the file before it fills it again.
        self._seen: dict[bytes, bytes] = {}
        self._had_final_newline = False

    def update(self, text: bytes, *, in_place: bool) -> tuple[list[bytes], str | None]:
        """Returns the entries to use, by line, and why the last line was refused if it was.

        `in_place` says that the file was written over, and not replaced by another as a Secret's is.
        """
        *whole, end = re.split(rb"\r\n|[\r\n]", text.removeprefix(b"\xef\xbb\xbf"))
        entries, last = list(map(entry_of, whole)), entry_of(end)
        self._seen |= {_secret(entry): entry for entry in entries if entry}
        # A comment shows that the entry before it is complete.
        is_open = last and last not in self._in_use and not re.search(rb"\s#", end)
        if sign := self._sign_of_cut(last, in_place=in_place) if is_open else None:
            refusal = f"line {len(entries) + 1} looks cut short, because it has no final newline and {sign}"
            present = set(map(_secret, entries))
            self._in_use = entries + [entry for entry in self._cut_off(last) if _secret(entry) not in present]
            return self._in_use, refusal
        # A narrowed line may be a harmless cut, so the whole one must still be known when it comes back.
        if last and not _is_narrowed(self._seen.get(_secret(last), b""), last):
            self._seen[_secret(last)] = last
        # Only a new file starts afresh, because a version that was taken may have been cut just before a newline.
        self._had_final_newline = bool(text and not end) or (in_place and self._had_final_newline)
        self._in_use = [*entries, last]
        return self._in_use, None

    def _sign_of_cut(self, last: bytes, *, in_place: bool) -> str | None:
        if (earlier := self._seen.get(_secret(last), b"")) == last:
            return None
        if in_place and self._had_final_newline:
            return "the file had one before"
        if _is_narrowed(earlier, last):
            return None
        if any(entry.startswith(last) for entry in self._seen.values()):
            return "is the start of an earlier line"
        if any(_options(entry) - _options(last) for entry in (self._seen.values() if in_place else [earlier])):
            return "lacks an option that an earlier line has"
        if not (earlier or _options(last)):
            shortest = min(map(len, self._seen), default=0)
            least = shortest if in_place and shortest >= _STRONG_LENGTH else min(shortest / 2, _STRONG_LENGTH)
            if len(last) < least:
                return "its key is shorter than the others"
        return None

    def _cut_off(self, last: bytes) -> list[bytes]:
        """Returns the entry in use that was cut. Those after it are not kept, because they may have been removed."""
        own = [entry for entry in self._in_use if _secret(entry) == _secret(last)]
        return own or [entry for entry in self._in_use if entry.startswith(last)][-1:]
