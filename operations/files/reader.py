"""The rows of a CSV or JSON Lines file, in whatever form a spreadsheet saved it."""

import csv
import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

from onceward.core import values
from onceward.core.errors import InvalidEffect, OncewardError

T = TypeVar("T")

MAX_BYTES = 64 * 1024 * 1024
"""For each 100,000 rows that a file may have."""
MAX_ROW = 4 * 1024 * 1024
"""In characters."""
# As many as a spreadsheet has, since one may save all of its empty cells.
MAX_COLUMNS = 2**14
MAX_BLANK_LINES = 2**20
MAX_PROBLEMS = 50
HEADER_WITHIN = 30
_LONGEST_HEADING = 1000
_BLANK = re.compile(r'[\s,;|"]*+')
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

csv.field_size_limit(MAX_BYTES)  # It is rows that are limited.


class UnusableFile(OncewardError):
    """A file has problems, so none of its rows was used."""


def quoted(cell: str) -> str:
    return repr(cell[:60])


def folded(heading: str) -> str:
    """Without what makes no difference to a heading: case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", heading).casefold()


def named_as_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")


class Problems:
    """The first few that a file has, and how many in all."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[str] = []

    def add(self, problem: str) -> None:
        self.count += 1
        if len(self._first) < MAX_PROBLEMS:
            self._first.append(problem)

    def add_fatal(self, problem: str) -> None:
        """What ended the reading is shown, however many came before it."""
        if len(self._first) == MAX_PROBLEMS:
            self._first.pop()
        self.add(problem)

    def raise_if_any(self, heading: str) -> None:
        if not self.count:
            return
        lines = [heading, *self._first]
        if more := self.count - len(self._first):
            lines.append(f"and {more:,} more")
        raise UnusableFile("\n  ".join(lines))


@dataclass(frozen=True)
class Columns:
    """Those that a file should have."""

    names: Collection[str]
    description: str

    def named_by(self, heading: str) -> str | None:
        if heading in self.names:
            return heading
        return self._by_folded.get(folded(heading)) if len(heading) <= _LONGEST_HEADING else None

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        alike = Counter(map(folded, self.names))
        return {folded(name): name for name in self.names if alike[folded(name)] == 1}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    header: tuple[str, ...]
    cells: list[str]
    """One for each heading, and any more that the row has."""
    json: dict[str, Any] | None = None
    """In JSON Lines, the line's object, whose values have types."""

    @property
    def repeats_header(self) -> bool:
        return [*filter(None, self.cells)] == [*filter(None, self.header)]


class Table:
    """A file's rows, which can be gone through again and again. They are on disk, not in memory."""

    def __init__(self, text: IO[str], max_rows: int, max_row: int, problems: Problems) -> None:
        self._text, self._max_rows, self._max_row, self.problems = text, max_rows, max_row, problems

    def __iter__(self) -> Iterator[Row]:
        raise NotImplementedError

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        return iter(partial(self._text.readline, self._max_row + 1), "")

    def _check_size(self, line: int, characters: int = 0, columns: int = 0) -> None:
        if characters > self._max_row:
            raise UnusableFile(f"line {line}: the row is larger than {self._max_row >> 20} MiB")
        if columns > MAX_COLUMNS:
            raise UnusableFile(f"line {line}: the row has more than {MAX_COLUMNS:,} columns")

    def _limited(self, rows: Iterable[T]) -> Iterator[T]:
        for count, row in enumerate(rows, 1):
            if count > self._max_rows:
                raise UnusableFile(f"it has more than {self._max_rows:,} rows; split it")
            yield row


class JsonLines(Table):
    def __iter__(self) -> Iterator[Row]:
        filled = ((line, text) for line, text in enumerate(self._lines(), 1) if text.strip())
        for line, text in self._limited(filled):
            self._check_size(line, characters=len(text))
            try:
                given = values.parse_object("each line", text)
            except InvalidEffect as error:
                self.problems.add(f"line {line}: {error}")
                continue
            self._check_size(line, columns=len(given))
            cells = ["" if value is None else str(value).strip() for value in given.values()]
            yield Row(line, tuple(given), cells, given)


class Csv(Table):
    """Its delimiter and its header are those that give a row naming the most columns."""

    def __init__(
        self, text: IO[str], max_rows: int, max_row: int, problems: Problems, columns: Columns
    ) -> None:
        super().__init__(text, max_rows, max_row, problems)
        self._columns = columns
        declared = re.match(r'"?sep=(.)"?[,;\t ]*\n', next(self._lines(), ""), re.IGNORECASE)
        self._declares_delimiter = declared is not None
        self.delimiter, header_at = self._find_header(declared[1] if declared else ",;\t|")
        *titles, (self.header_line, header) = islice(self._records(self.delimiter), header_at + 1)
        self.header = tuple(header)
        self.titles = [self._row(line, cells) for line, cells in titles]
        """The rows above the header."""

    def __iter__(self) -> Iterator[Row]:
        body = islice(self._records(self.delimiter), len(self.titles) + 1, None)
        return (self._row(line, cells) for line, cells in self._limited(body))

    def position(self, name: str, *, required: bool = True) -> int | None:
        """Where a column is. One that is there twice is refused."""
        found = [at for at, it in enumerate(self.header) if self._columns.named_by(it) == name]
        if len(found) > 1 or (required and not found):
            raise UnusableFile(
                f"line {self.header_line}: the header must name {self._columns.description}, "
                f"once each; it has {', '.join(map(quoted, self.header[:30]))}"
            )
        return found[0] if found else None

    def _row(self, line: int, cells: list[str]) -> Row:
        return Row(line, self.header, cells + [""] * (len(self.header) - len(cells)))

    def _find_header(self, delimiters: str) -> tuple[str, int]:
        most, best = 0, None
        for delimiter in delimiters:
            with suppress(UnusableFile):  # Quotes look misplaced under the wrong delimiter.
                for at, (_, cells) in enumerate(islice(self._records(delimiter), HEADER_WITHIN)):
                    named = len(set(map(self._columns.named_by, cells)) - {None})
                    if named > most:
                        most, best = named, (delimiter, at)
        if best:
            return best
        if next(self._records(delimiters[0]), None) is None:
            raise UnusableFile("it is empty")
        raise UnusableFile(
            f"no header names {self._columns.description}, "
            "separated by commas, semicolons, tabs or |"
        )

    def _records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, each with the line on which it starts."""
        lines: Iterable[str] = self._lines()
        if self._declares_delimiter:
            lines = chain(["\n"], islice(lines, 1, None))
        line, size = 1, 0

        def measured(text: str) -> str:
            nonlocal size
            self._check_size(line, characters=(size := size + len(text)))
            return text

        # Strict, or an unclosed quote would swallow the rows after it.
        reader = csv.reader(
            map(measured, lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        try:
            for record in reader:
                self._check_size(line, columns=len(record))
                if any(record) and any(cells := [cell.strip() for cell in record]):
                    yield line, cells
                line, size = reader.line_num + 1, 0
        except csv.Error as error:
            problem = f"line {line}: is not valid CSV ({error}); check its quotes"
            raise UnusableFile(problem) from None


@contextmanager
def open_table(
    path: Path,
    columns: Columns,
    *,
    encoding: str | None,
    max_rows: int = values.MAX_BATCH,
    max_row: int = MAX_ROW,
    json_lines: bool = True,
    may_be_empty: bool = False,
    refusal: str = "nothing was done",
) -> Iterator[Table]:
    """Leaving the block raises `UnusableFile` if any problem was added to the table's.

    An empty `encoding` is UTF-8, or what a byte-order mark says. So is `None`, but it passes over
    what it can't decode, so only the ASCII in the file can be relied on.
    """
    problems = Problems()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogatepass") as text:
        try:
            start = _decode(path, text, encoding, MAX_BYTES * max(max_rows // 100_000, 1))
            is_json = start == "{" or named_as_json_lines(path) or (may_be_empty and not start)
            table = (
                JsonLines(text, max_rows, max_row, problems)
                if json_lines and is_json
                else Csv(text, max_rows, max_row, problems, columns)
            )
        except UnusableFile as error:
            problems.add_fatal(str(error))
            problems.raise_if_any(f"{path}: {refusal}")
        try:
            yield table
        except UnusableFile as error:
            problems.add_fatal(str(error))
    problems.raise_if_any(f"{path}: {refusal}")


def _decode(path: Path, copy: IO[str], encoding: str | None, max_size: int) -> str:
    """Copy a file as text. Returns its first character that is not blank."""
    cure = 'save it as "CSV UTF-8"'
    if encoding is not None:
        cure += ", or name its encoding, such as --encoding cp1252"
    size, line, blank, start = 0, 1, 0, ""
    with path.open("rb") as file:
        if file.peek(4).startswith(_WORKBOOKS):
            raise UnusableFile('it is a workbook or an archive; save it as "CSV UTF-8"')
        errors = "replace" if encoding is None else None
        encoding = encoding or json.detect_encoding(file.peek(4))
        try:
            decoded = io.TextIOWrapper(file, encoding, errors)
            while part := decoded.readline(1 << 20):
                if "\x00" in part:
                    raise UnusableFile(f"it holds NUL characters; {cure}")
                if (size := size + len(part)) > max_size:
                    raise UnusableFile(f"it is larger than {max_size >> 20} MiB; split it")
                if (blank := blank + bool(_BLANK.fullmatch(part))) > MAX_BLANK_LINES:
                    raise UnusableFile(f"it has more than {MAX_BLANK_LINES:,} blank lines")
                if line == 1:
                    part = part.removeprefix("\ufeff")
                copy.write(part)
                line += part.endswith("\n")
                start = start or part.strip()[:1]
        except LookupError:
            raise UnusableFile(f"--encoding: {quoted(encoding)} is not a text encoding") from None
        except UnicodeError as error:
            line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
            name = encoding.upper().removesuffix("-SIG")
            raise UnusableFile(f"line {line}: is not {name}; {cure}") from None
    return start
