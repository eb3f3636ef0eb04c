"""Finds the line that names a table's columns. Titles may come first. A doubtful header is an error."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from sayso.core.arguments import argument
from sayso.data.tables import readers
from sayso.data.tables.readers import UnreadableError

# The header is among this many lines. As many again are read, to compare it with the rows below it.
HEADER_WITHIN = 50
LINES_READ = 2 * HEADER_WITHIN
DELIMITERS = ",;\t|"
# A column's name is a few words. It has a letter, and neither ends like a sentence nor holds a date or a time.
_DATE = re.compile(r"\d[-/.:]\d")
_NAME = re.compile(rf"(?=.*[^\W\d])(?!.*{_DATE.pattern})(\S+ ){{0,4}}\S*[^\s.!:。]")
_LONGEST_LINE = 2**18


def fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Reading:
    """One of a file's first records, as it reads with one delimiter."""

    line: int
    cells: list[str]
    # None in a workbook.
    delimiter: str | None = None
    # Each delimiter has a space after it, as the commas of a sentence do.
    is_prose: bool = False

    @cached_property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @cached_property
    def width(self) -> int:
        """The number of cells up to the last one that is filled. A column may have no name, as pandas' index has."""
        return max((at for at, cell in enumerate(self.cells, 1) if cell), default=0)

    @cached_property
    def names(self) -> set[str]:
        return set(map(fold, self.filled))

    @property
    def is_like_header(self) -> bool:
        return bool(self.filled) and all(len(cell) <= 64 and _NAME.fullmatch(cell) for cell in self.filled)

    @property
    def is_like_title(self) -> bool:
        """A title is one sentence, or a word and a date. Any other line could be a header."""
        if len(self.filled) == 2 and not self.is_prose:
            return any(map(_DATE.search, self.filled))
        return (self.width == 1 or self.is_prose) and not self.is_like_header


class NoHeaderError(UnreadableError):
    """No line has the columns."""


def readings(lines: Iterable[str], skipped: int, *, quoting: bool) -> list[Reading]:
    """Reads a text file's first `lines` with every delimiter. They follow `skipped` others."""
    head = [line[:_LONGEST_LINE] for line in lines]
    found = (reading for delimiter in DELIMITERS for reading in _read(head, delimiter, skipped, quoting))
    return sorted(found, key=lambda reading: (reading.line, -len(reading.cells)))


def _read(head: list[str], delimiter: str, skipped: int, quoting: bool) -> Iterator[Reading]:
    start = 0
    while True:
        try:
            for line, cells in readers.delimited(head, delimiter, start, quoting=quoting):
                is_prose = 0 < head[line - 1].count(delimiter) == head[line - 1].count(f"{delimiter} ")
                yield Reading(skipped + line, cells, delimiter, is_prose)
            return
        except readers.BrokenQuotesError as error:
            # A title may have a stray quote. One in a row is reported when the rows are read.
            start = error.line


def named(head: Sequence[Reading], line: int, needed: Sequence[str]) -> Reading:
    """Returns the header that the user has said is on `line`."""
    there = [reading for reading in head if reading.line == line]
    if header := next((reading for reading in there if reading.names >= set(map(fold, needed))), None):
        return header
    raise NoHeaderError(lacking(needed, there[0].filled if there else []), f"line {line}")


def find(head: Sequence[Reading], needed: Sequence[str], optional: Sequence[str]) -> Reading:
    """Returns the header: the first line that has the `needed` names, unless it is a title or a row of data."""
    must, wanted = set(map(fold, needed)), set(map(fold, [*needed, *optional]))
    top = [reading for reading in head if reading.filled and reading.line <= HEADER_WITHIN]
    candidates = [reading for reading in top if reading.names >= must]
    if not candidates:
        likeliest = max(top, key=lambda r: (len(r.names & must), len(r.filled) > 1 and not r.is_prose), default=None)
        raise NoHeaderError(lacking(needed, likeliest.filled if likeliest else []))
    header = candidates[0]
    if header.width == 1:
        header = _below_title(head, header, candidates, needed, wanted) or header
    if len(header.names & wanted) == 1:
        _check_is_no_row(head, header, needed)
    for other in candidates:
        has_more = len(other.names & wanted) > len(header.names & wanted)
        is_wider = other.width > header.width and _fits_rows(head, other) and not _fits_rows(head, header)
        if other.line > header.line and other.is_like_header and (has_more or is_wider):
            raise _doubt(header, other)
    return header


def _below(head: Sequence[Reading], reading: Reading) -> list[Reading]:
    return [r for r in head if r.line > reading.line and r.delimiter == reading.delimiter and r.filled]


def _fits_rows(head: Sequence[Reading], header: Reading) -> bool:
    """Says whether most of the rows below have the header's width."""
    rows, width = _below(head, header), header.width
    fitting = [row for row in rows if len(row.cells) >= width and not any(row.cells[width:])]
    return 2 * len(fitting) > len(rows)


def _below_title(
    head: Sequence[Reading], first: Reading, candidates: Sequence[Reading], needed: Sequence[str], wanted: set[str]
) -> Reading | None:
    """Returns the wider header below a line of one cell, or None if that line heads a table of one column."""
    for other in candidates:
        if other.width > 1 and (_fits_rows(head, other) or not (other.is_prose or _below(head, other))):
            # With only one of the names, it may be a row of one column, and the lines above it may be rows too.
            between = (r for r in head if first.line < r.line < other.line and r.delimiter == other.delimiter)
            may_be_row = other.is_prose or any(reading.filled for reading in between)
            if len(other.names & wanted) > 1 or not may_be_row:
                return other
            raise _doubt(first, other)
    for other in head:
        is_wide_header = other.width > 1 and other.is_like_header and not other.is_prose
        if other.line > first.line and is_wide_header and (other in candidates or _fits_rows(head, other)):
            raise _doubt(first, other, needed)
    return None


def _check_is_no_row(head: Sequence[Reading], header: Reading, needed: Sequence[str]) -> None:
    """A line with only one of the names may be a row that happens to hold that word, under another header."""

    def width(reading: Reading) -> int:
        return 1 if reading.is_prose and not header.is_prose else reading.width

    above = [reading for reading in head if reading.line < header.line and reading.filled]
    as_wide = [reading for reading in above if width(reading) >= header.width]
    rivals = [reading for reading in as_wide if not reading.is_like_title]
    if as_wide and not header.is_like_header:
        other = (rivals or as_wide)[0]
        advice = f"If the header is line {header.line}, give {argument('header_line')}"
        raise NoHeaderError(f"{lacking(needed, other.filled)}. {advice}")
    used = {reading.line for reading in head if reading.filled}
    # An empty line sets titles apart, except in a file that has one after every row.
    if header.line - 1 not in used and header.line + 1 in used:
        rivals = [rival for rival in rivals if width(rival) > 1]
    if rivals:
        raise _doubt(max(rivals, key=width), header, needed)


def _doubt(first: Reading, second: Reading, needed: Sequence[str] = ()) -> UnreadableError:
    reason = (
        f"the header may be line {first.line} ({_shown(first.filled)}) or line {second.line} "
        f"({_shown(second.filled)}). Say which with {argument('header_line')}"
    )
    for reading in (first, second):
        if not reading.names >= set(map(fold, needed)):
            reason += f". In line {reading.line}, {lacking(needed, reading.filled)}"
    return UnreadableError(reason)


def lacking(needed: Sequence[str], header: Sequence[str]) -> str:
    found = set(map(fold, header))
    missing = ", ".join(repr(name) for name in needed if fold(name) not in found)
    advice = f"{argument('text')}, {argument('label')} and {argument('ids')} name others"
    return f"there is no column named {missing}; it has {_shown(header)}. {advice}"


def _shown(cells: Sequence[str]) -> str:
    return ", ".join(repr(cell[:30]) for cell in cells[:12]) or "none"
