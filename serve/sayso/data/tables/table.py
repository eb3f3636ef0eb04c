"""A user's file or data frame as rows, with its columns found by their names."""

import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO, cast

from sayso.core import documents
from sayso.core.arguments import argument
from sayso.data.tables import header, json_tables, parquet_reader, quoting, readers
from sayso.data.tables.header import LINES_READ, NoHeaderError, Reading, fold
from sayso.data.tables.readers import Record, UnreadableError
from sayso.errors import DataError, InvalidRequestError

# For a file with one column, whose commas are text.
_NO_DELIMITER = "\x1f"
_UNCOMPUTED = "a formula has no saved value. Open the workbook in a spreadsheet, and save it"
_PARQUET, _ZIP, _OLD_EXCEL = b"PAR1", b"PK\3\4", b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True, slots=True)
class Row:
    # Such as "line 7".
    place: str
    # The columns that were asked for, under those names, however the file spells them.
    cells: dict[str, Any] = field(default_factory=dict)
    # Why this row cannot be used. The rows after it can.
    problem: str | None = None
    # If it was asked for: every column, under the file's own names.
    whole: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Wanted:
    """The columns to find. The file must have those that are `needed`."""

    needed: Sequence[str] = ()
    optional: Sequence[str] = ()
    whole: bool = False
    # Columns that other tools add. They are read if they are there, and are never a reason to refuse a file.
    marks: Sequence[str] = ()

    def find(self, names: Sequence[str], place: str | None) -> dict[str, int]:
        """Returns each column's position among `names`. The exact spelling wins over another case."""
        columns = {}
        for name in (*self.needed, *self.optional, *self.marks):
            found = [at for at, cell in enumerate(names) if cell == name]
            found = found or [at for at, cell in enumerate(names) if fold(cell) == fold(name)]
            if len(found) > 1 and (name in self.needed or (name in self.optional and not self.whole)):
                raise UnreadableError(f"two columns are named {name!r}. Rename one of them", place)
            if found:
                columns[name] = found[0]
        return columns


class BaseTable(ABC):
    """Base class of Table and Frame. `name` is what messages call it."""

    name: str

    @abstractmethod
    def rows(self, wanted: Wanted) -> Iterator[Row]:
        """Yields the rows, from the first. Raises `DataError` if they cannot be read."""

    @property
    @abstractmethod
    def mode(self) -> int:
        """The permissions of a file that is made from these rows."""

    def check_unchanged(self) -> None:  # noqa: B027 - Only a file can be changed by another program.
        """Raises `DataError` if the rows are no longer those that were opened."""

    def refuse(self, reason: str, place: str | None = None) -> DataError:
        return DataError(f"{self.name}{f', {place}' if place else ''}: {reason.rstrip('.')}.")


class Frame(BaseTable):
    """A pandas, Polars or Arrow table. Its cells are read as they would be from the same table saved as Parquet."""

    # A frame has no permissions to pass on, so the user's umask decides.
    mode = 0o666

    def __init__(self, frame: object, name: str = "The frame") -> None:
        import narwhals

        self.name = name
        try:
            self.frame: narwhals.DataFrame[Any] = narwhals.from_native(cast("Any", frame), eager_only=True)
        except TypeError:
            kind = type(frame).__name__
            raise self.refuse(f"this is a {kind}. Give a pandas or Polars DataFrame, or an Arrow Table") from None
        except narwhals.exceptions.DuplicateError as error:
            raise self.refuse(f"two columns have one name ({' '.join(str(error).split())}). Rename one") from None

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        import narwhals
        import pyarrow

        frame = self.frame
        if (index := narwhals.maybe_get_index(frame)) is not None:
            # pandas' index is a column only if it has a name. Its columns' names need not be text.
            named = [name for name in index.names if name is not None and name not in frame.columns]
            native = frame.to_native().reset_index(named).reset_index(drop=True)
            frame = narwhals.from_native(native.set_axis(list(map(str, native.columns)), axis=1))

        def batches(columns: list[str]) -> Any:
            # A column that is not asked for may hold objects that Arrow has no type for.
            unused = [name for name in frame.columns if name not in columns]
            return frame.drop(unused).to_arrow().to_batches(parquet_reader.BATCH_ROWS)

        try:
            yield from _typed_rows(frame.columns, batches, wanted)
        except UnreadableError as error:
            raise self.refuse(error.reason, error.place) from None
        except (pyarrow.ArrowException, TypeError, ValueError, OverflowError) as error:
            # pyarrow names the column in the last of its error's arguments.
            raise self.refuse(
                f"a column cannot be read ({error.args[-1]}). Give its cells one type, such as str"
            ) from None


@dataclass(eq=False)
class Table(BaseTable):
    """A file of rows. It may be read several times, and must stay as it was when this was made."""

    path: Path
    encoding: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    # Whether quotes enclose cells. With None they do in CSV, and a TSV file shows whether they do.
    quoting: bool | None = None

    def __post_init__(self) -> None:
        self.name = str(self.path)
        with documents.named(self.path):
            self._version = _version(self.path)
        if not (self.path.is_file() or self.path.is_dir()):
            raise self.refuse("it is read more than once, so it should be a file and not a pipe")

    @property
    def mode(self) -> int:
        return documents.mode_from(self.path)

    def check_unchanged(self) -> None:
        try:
            is_unchanged = _version(self.path) == self._version
        except FileNotFoundError:
            is_unchanged = False
        if not is_unchanged:
            raise self.refuse("it has changed since this command started. Work on a copy that nothing writes to")

    def digest(self) -> str:
        digest = documents.file_digest(self.path)
        self.check_unchanged()
        return digest

    def rows(self, wanted: Wanted) -> Iterator[Row]:
        """Yields every row that is not empty."""
        with self._open() as (file, start):
            if start == _PARQUET:
                self._check_unused("Parquet", sheet=self.sheet, header_line=self.header_line, quoting=self.quoting)
                with parquet_reader.opened(file) as opened:
                    batches = partial(opened.iter_batches, parquet_reader.BATCH_ROWS, None)
                    yield from _typed_rows(opened.schema_arrow.names, batches, wanted)
            elif start == _OLD_EXCEL:
                raise UnreadableError("this is an .xls workbook, or one with a password. Save it as .xlsx or CSV")
            elif start == _ZIP:
                self._check_unused("a workbook", quoting=self.quoting)
                yield from self._workbook_rows(file, wanted)
            else:
                self._check_unused("a text file", sheet=self.sheet)
                yield from self._text_rows(readers.open_text(file, start, self.encoding), wanted)

    def typed_columns(self, kept: Sequence[str]) -> Iterator[Any]:
        """Yields these columns as Arrow's record batches, if the file is Parquet."""
        with self._open() as (file, start):
            if start == _PARQUET and kept:
                with parquet_reader.opened(file) as opened:
                    yield from parquet_reader.columns(opened, Wanted(kept).find(opened.schema_arrow.names, None))

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], bytes]]:
        try:
            with documents.named(self.path), readers.open_bytes(self.path) as file:
                start = file.read(4)
                file.seek(0)
                yield file, start
        except UnreadableError as error:
            # A file that is being written looks broken.
            self.check_unchanged()
            raise self.refuse(error.reason, error.place) from None
        self.check_unchanged()

    @staticmethod
    def _check_unused(kind: str, **options: object) -> None:
        for name, value in options.items():
            if value is not None:
                raise UnreadableError(f"this is {kind}, for which {argument(name)} has no meaning")

    def _text_rows(self, text: TextIO, wanted: Wanted) -> Iterator[Row]:
        opening, suffix = readers.opening(text), Path(self.path.name.lower().removesuffix(".gz")).suffix
        if not opening:
            raise UnreadableError("the file is empty")
        is_array = opening in ("[{", "[]") or (opening[0] == "[" and suffix == ".json")
        is_table = self.header_line and "json" not in suffix
        is_named_lines = suffix in (".jsonl", ".ndjson")
        if not is_table and (is_array or opening[0] == "{" or is_named_lines):
            self._check_unused("JSON", header_line=self.header_line, quoting=self.quoting)
            if is_array:
                return _object_rows(readers.json_array(text), wanted)
            return _object_rows(json_tables.objects(text, wanted.needed, is_named_lines=is_named_lines), wanted)
        skipped = (self.header_line or 1) - 1
        head = itertools.islice(readers.lines(text), skipped, skipped + LINES_READ)
        found = self._header(header.readings(head, skipped, quoting=self.quoting is not False), wanted)
        delimiter = found.delimiter if found.delimiter and len(found.cells) > 1 else _NO_DELIMITER
        if self.quoting is not None:
            return self._record_rows(readers.below(text, found.line, delimiter, quoting=self.quoting), found, wanted)
        is_csv = suffix == ".csv" if delimiter == _NO_DELIMITER else delimiter != "\t"
        return self._record_rows(quoting.records(text, found, delimiter, is_csv=is_csv), found, wanted)

    def _workbook_rows(self, file: IO[bytes], wanted: Wanted) -> Iterator[Row]:
        with readers.workbook(file) as sheets:
            every, skipped, headers, errors = ", ".join(map(repr, sheets)), (self.header_line or 1) - 1, {}, []
            if self.sheet is None:
                titles = [title for title, (values, _) in sheets.items() if values.sheet_state == "visible"]
            else:
                titles = [title for title in sheets if fold(title) == fold(self.sheet)]
            if not titles:
                raise UnreadableError(f"there is no such sheet; it has {every}. Name one with {argument('sheet')}")
            others = f". The sheets are {every}, and {argument('sheet')} names one" if len(titles) > 1 else ""
            for title in titles:
                head = itertools.islice(readers.sheet_records(sheets[title]), skipped, skipped + LINES_READ)
                try:
                    headers[title] = self._header([Reading(*record) for record in head], wanted)
                except UnreadableError as error:
                    errors.append(UnreadableError(error.reason + others, f"sheet {title!r}"))
                    if not isinstance(error, NoHeaderError):
                        raise errors[-1] from None
            if not headers:
                raise errors[0]
            if len(headers) > 1:
                several = ", ".join(map(repr, headers))
                raise UnreadableError(f"several sheets have the columns: {several}. Name one with {argument('sheet')}")
            [(title, found)] = headers.items()
            records = itertools.islice(readers.sheet_records(sheets[title]), found.line, None)
            yield from self._record_rows(records, found, wanted)

    def _header(self, head: Sequence[Reading], wanted: Wanted) -> Reading:
        if not wanted.needed:
            advice = f"For a table of rows, give {argument('questions')} or {argument('label')}"
            raise UnreadableError(f"logged requests are JSON. {advice}")
        if self.header_line:
            return header.named(head, self.header_line, wanted.needed)
        return header.find(head, wanted.needed, wanted.optional)

    def _record_rows(self, records: Iterable[Record], found: Reading, wanted: Wanted) -> Iterator[Row]:
        width = found.width
        names = [name or f"column {at}" for at, name in enumerate(found.cells[:width], 1)]
        columns = wanted.find(names, f"line {found.line}")
        asked = [at for name, at in columns.items() if name not in wanted.marks]
        first, last, names = columns[wanted.needed[0]], max(asked), readers.distinct(names)
        for line, cells in records:
            if not any(cells):
                continue
            if first < len(cells) and fold(cells[first][:200]) in found.names and self._is_header(line, cells, found):
                continue
            if found.delimiter is None:
                # In a sheet no cell can slip into another's column, so one without a name above it does no harm.
                cells += [""] * (width - len(cells))
                used = cells if wanted.whole else [cells[at] for at in asked]
                problem = _UNCOMPUTED if any(isinstance(cell, readers.Formula) for cell in used) else None
            else:
                is_ragged = any(cells[width:]) or not last < len(cells) <= len(found.cells)
                problem = f"it has {len(cells)} cells, and the header has {width}" if is_ragged else None
            picked = {name: cells[at] for name, at in columns.items() if at < len(cells)}
            yield Row(f"line {line}", picked, problem, _whole(names, cells) if wanted.whole else {})

    def _is_header(self, line: int, cells: list[str], found: Reading) -> bool:
        """Says whether a row is the header again, as in files that were joined."""
        again, first = ([fold(cell) for cell in each if cell] for each in (cells, found.cells))
        if sorted(again) != sorted(first) or (len(first) == 1 and self.header_line):
            return False
        if len(first) == 1:
            advice = f"Delete it if it is the header, or give {argument('header_line', found.line)} if it is a row"
            raise UnreadableError(f"this is the same as the header in line {found.line}. {advice}", f"line {line}")
        if again != first:
            raise UnreadableError("this is the header again, with its columns in another order", f"line {line}")
        return True


def open_table(source: Any, reading: Sequence[Any] = (), name: str = "The frame") -> BaseTable:
    """Takes a frame or a file's path. `reading` holds the further arguments of a `Table`."""
    return Table(Path(source), *reading) if is_path(source) else Frame(source, name)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_folder(value: Any) -> bool:
    return is_path(value) and Path(value).is_dir()


def listed(names: str | Sequence[str] | None) -> list[str]:
    """Takes one column's name, several, or none."""
    return [names] if isinstance(names, str) else list(names or ())


def _version(path: Path) -> tuple[int, ...]:
    stat = os.stat(path)  # noqa: PTH116 - It is called for every row, and this is the faster way.
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _whole(names: list[str], cells: list[str]) -> dict[str, str | None]:
    unnamed = {f"column {at}": cell for at, cell in enumerate(cells[len(names) :], len(names) + 1) if cell}
    return dict(itertools.zip_longest(names, cells[: len(names)])) | unnamed


def _object_rows(objects: Iterable[tuple[str, Any]], wanted: Wanted) -> Iterator[Row]:
    keys: list[str] | None = None
    for place, value in objects:
        if isinstance(value, InvalidRequestError):
            yield Row(place, problem=value.problems[0]["msg"])
        elif not isinstance(value, dict):
            yield Row(place, problem="a row should be a JSON object")
        else:
            if keys != list(value):
                keys = list(value)
                columns = wanted.find(keys, place)
                problem = None if columns.keys() >= set(wanted.needed) else header.lacking(wanted.needed, keys)
            yield Row(place, {name: value[keys[at]] for name, at in columns.items()}, problem, value)


def _typed_rows(names: list[str], batches: Callable[[list[str]], Iterable[Any]], wanted: Wanted) -> Iterator[Row]:
    """Reads typed columns. `batches` returns Arrow's record batches of some of those that have these `names`."""
    if wanted.whole and len(set(names)) < len(names):
        raise UnreadableError(f"two columns are named {Counter(names).most_common(1)[0][0]!r}. Rename one of them")
    columns = wanted.find(names, None)
    if not columns.keys() >= set(wanted.needed):
        raise UnreadableError(header.lacking(wanted.needed, names))
    read = names if wanted.whole else [names[at] for at in set(columns.values())]
    for number, row in enumerate(parquet_reader.rows(batches(read)), 1):
        yield Row(f"row {number}", {name: row[names[at]] for name, at in columns.items()}, None, row)
