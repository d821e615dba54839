"""The rows of a CSV or JSON Lines file, in whatever form a spreadsheet saved it."""

import csv
import io
import json
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from onceward.core import values
from onceward.core.errors import OncewardError

T = TypeVar("T")
Record = tuple[int, list[str]]
"""A row that is not blank, with the line on which it starts."""

MAX_BYTES = 64 * 1024 * 1024
MAX_PROBLEMS = 50
HEADER_WITHIN = 30

csv.field_size_limit(MAX_BYTES)  # One cell of an export holds all of an effect's events.


class UnusableFile(OncewardError):
    """A file has problems, so none of its rows was used."""


@dataclass(frozen=True)
class Sheet:
    delimiter: str
    above: list[Record]
    header: Record
    body: Callable[[], Iterator[Record]]


def refusal(heading: str, problems: list[str], dropped: int = 0) -> UnusableFile:
    more = len(problems) + dropped - MAX_PROBLEMS
    lines = [heading, *problems[:MAX_PROBLEMS], *[f"and {more:,} more"] * (more > 0)]
    return UnusableFile("\n  ".join(lines))


def shown(cell: str) -> str:
    return repr(cell[:60])


def key(heading: str) -> str:
    return re.sub(r"[\s_-]+", "", heading).casefold()


class Text:
    """A file's lines, which can be read again and again. They are kept on disk, not in memory."""

    def __init__(self, path: Path, encoding: str | None, most_rows: int = values.MAX_BATCH) -> None:
        """An empty encoding is UTF-8, or what a byte-order mark says. So is `None`, but it passes
        over what it can't decode, so only the ASCII in the file can be relied on."""
        self._most_rows = most_rows
        self._copy = tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogatepass")  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        room, line, start = MAX_BYTES * max(most_rows // 100_000, 1), 1, ""
        too_large = UnusableFile(f"it is larger than {room >> 20} MiB; split it")
        cure = 'save it as "CSV UTF-8"'
        cure += ", or name its encoding, such as --encoding cp1252" * (encoding is not None)
        with path.open("rb") as file:
            if file.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise UnusableFile('it is a workbook or an archive; save it as "CSV UTF-8"')
            errors = "replace" if encoding is None else None
            encoding = encoding or json.detect_encoding(file.peek(4))
            try:
                decoded = io.TextIOWrapper(file, encoding, errors)
                while part := decoded.readline(1 << 20):
                    if "\x00" in part:
                        raise UnusableFile(f"it holds NUL characters; {cure}")
                    if (room := room - len(part)) < 0:
                        raise too_large
                    self._copy.write(part := part.removeprefix("\ufeff") if line == 1 else part)
                    line, start = line + part.endswith("\n"), start or part.strip()[:1]
            except LookupError:
                raise UnusableFile(
                    f"--encoding: {shown(encoding)} is not a text encoding"
                ) from None
            except UnicodeError as error:
                line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
                name = encoding.upper().removesuffix("-SIG")
                raise UnusableFile(f"line {line}: is not {name}; {cure}") from None
        self.start = start
        """Its first character that is not blank."""

    def __iter__(self) -> Iterator[str]:
        self._copy.seek(0)
        return iter(self._copy.readline, "")

    def capped(self, rows: Iterable[T]) -> Iterator[T]:
        for count, row in enumerate(rows, 1):
            if count > self._most_rows:
                raise UnusableFile(f"it has more than {self._most_rows:,} rows; split it")
            yield row


def is_json_lines(path: Path, start: str = "") -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or start == "{"


def lines_of(text: Text) -> Iterator[tuple[int, str]]:
    return text.capped(each for each in enumerate(text, 1) if each[1].strip())


def sheet_of(text: Text, named: Callable[[str], str | None], wanted: str) -> Sheet:
    """Its delimiter and its header are those that give a row naming the most columns."""
    stated = re.match(r'"?sep=(.)"?[,;\t ]*\n', next(iter(text), ""), re.IGNORECASE)
    delimiters = stated[1] if stated else ",;\t|"

    def records(delimiter: str) -> Iterator[Record]:
        return _records(chain(["\n"], islice(text, 1, None)) if stated else text, delimiter)

    most, best, titles = 0, delimiters[0], 0
    for delimiter in delimiters:
        with suppress(UnusableFile):  # Quotes look misplaced under the wrong delimiter.
            for at, (_, row) in enumerate(islice(records(delimiter), HEADER_WITHIN)):
                if (count := len(set(map(named, row)) - {None})) > most:
                    most, best, titles = count, delimiter, at
    if not most:
        if next(records(best), None) is None:
            raise UnusableFile("it is empty")
        raise UnusableFile(f"no header names {wanted}, separated by commas, semicolons, tabs or |")
    *above, header = islice(records(best), titles + 1)
    return Sheet(best, above, header, lambda: text.capped(islice(records(best), titles + 1, None)))


def _records(text: Iterable[str], delimiter: str) -> Iterator[Record]:
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            if any(row := [cell.strip() for cell in record]):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UnusableFile(f"line {line}: is not valid CSV ({error}); check its quotes") from None
