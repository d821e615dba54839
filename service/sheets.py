"""Reading a CSV or JSON Lines file as effects: all of its rows, or none."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from onceward.core import values
from onceward.core.effects import Effect, Intent, intent_of, type_of
from onceward.core.errors import InvalidEffect, OncewardError
from onceward.core.identity import clean_name
from onceward.service import sheet_cells as cells
from onceward.service.sheet_cells import Mark, shown

T = TypeVar("T")

MAX_BYTES = 64 * 1024 * 1024
MAX_PROBLEMS = 50
HEADER_WITHIN = 30


class UnusableFile(OncewardError):
    """A file has problems, so none of its rows was submitted."""


@dataclass(frozen=True)
class Row:
    line: int
    intent: Intent


def read(
    path: Path,
    model: type[Effect],
    scope: str,
    *,
    encoding: str = "utf-8-sig",
    mark: Mark | None = None,
    ignored: Collection[str] = (),
) -> list[Row]:
    reader = _Reader(model, clean_name("scope", scope), mark, ignored)
    try:
        text = _text(path, encoding)
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{"):
            reader.read_json_lines(text)
        else:
            reader.read_csv(text)
    except UnusableFile as error:
        reader.problems.append(str(error))
    if problems := reader.problems or ([] if reader.rows else ["it has no rows"]):
        if len(problems) > MAX_PROBLEMS:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS:,} more"]
        raise UnusableFile("\n  ".join([f"{path}: nothing was submitted", *problems]))
    return list(reader.rows.values())


def _text(path: Path, encoding: str) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UnusableFile(f"it is larger than {MAX_BYTES >> 20} MiB; split it")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UnusableFile('it is a workbook or an archive; save it as "CSV UTF-8"')
    cure = 'save it as "CSV UTF-8", or name its encoding, such as --encoding cp1252 or utf-16'
    try:
        text = data.decode(encoding)
    except LookupError:
        raise UnusableFile(f"--encoding: {shown(encoding)} is not a text encoding") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        name = encoding.upper().removesuffix("-SIG")
        raise UnusableFile(f"line {line}: is not {name}; {cure}") from None
    if "\x00" in text:
        raise UnusableFile(f"it holds NUL characters; {cure}")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _kind(annotation: object) -> object:
    """The type under `Annotated` and `| None`."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _kind(get_args(annotation)[0])
    if origin in (Union, UnionType):
        parts = [part for part in get_args(annotation) if part is not NoneType]
        return _kind(parts[0]) if len(parts) == 1 else str
    return origin or annotation


def _capped(rows: Iterable[T]) -> list[T]:
    found = list(islice(rows, values.MAX_BATCH + 1))
    if len(found) > values.MAX_BATCH:
        raise UnusableFile(f"it has more than {values.MAX_BATCH:,} rows; split it")
    return found


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            if any(row := [cell.strip() for cell in record]):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UnusableFile(f"line {line}: is not valid CSV ({error}); check its quotes") from None


class _Reader:
    def __init__(
        self, model: type[Effect], scope: str, mark: Mark | None, ignored: Collection[str]
    ) -> None:
        self.model, self.declared, self.scope, self.mark = model, type_of(model), scope, mark
        self.ignored = set(map(_key, ignored))
        fields = {info.alias or name: info for name, info in model.model_fields.items()}
        self.kinds = {name: _kind(info.annotation) for name, info in fields.items()}
        self.numeric = {name for name, kind in self.kinds.items() if kind in (Decimal, int, float)}
        self.required = [name for name, info in fields.items() if info.is_required()]
        self.rows: dict[str, Row] = {}
        self.problems: list[str] = []

    def read_json_lines(self, text: str) -> None:
        lines = (each for each in enumerate(text.split("\n"), 1) if each[1].strip())
        for line, source in _capped(lines):
            try:
                given = values.parse_object("each line", source)
            except InvalidEffect as error:
                self.problems.append(f"line {line}: {error}")
                continue
            self._add(line, {k: v for k, v in given.items() if _key(k) not in self.ignored})

    def read_csv(self, text: str) -> None:
        delimiters = ",;\t|"
        if stated := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
            delimiters, text = stated[1], text[stated.end() :]
        delimiter, titles = self._find_header(text, delimiters)
        records = _records(text, delimiter)
        *above, (header_line, header) = islice(records, titles + 1)
        body = _capped(records)
        columns = self._columns(header_line, header)
        if self.problems:
            return

        def by_field(row: list[str]) -> dict[str, str]:
            return {field: row[at] if at < len(row) else "" for field, at in columns.items()}

        for line, row in above:
            if self._could_be_data(by_field(row)):
                self.problems.append(f"line {line}: may be a row, above the header; move or cut it")
        marks = {
            field: {self.mark}
            if self.mark
            else cells.marks_shown(by_field(row)[field] for _, row in body)
            for field in self.numeric & columns.keys()
        }
        for line, row in body:
            stray = [at for at, cell in enumerate(row) if cell and not any(header[at : at + 1])]
            if stray:
                self.problems.append(
                    f"line {line}, column {stray[0] + 1}: {shown(row[stray[0]])} has no heading; "
                    f"name the column, or quote the value that holds a {delimiter!r}"
                )
            elif list(filter(None, row)) == list(filter(None, header)):
                self.problems.append(f"line {line}: repeats the header; remove it")
            else:
                self._add_cells(line, by_field(row), marks)

    def _named(self, heading: str) -> str | None:
        if heading in self.kinds:
            return heading
        alike = [field for field in self.kinds if _key(field) == _key(heading)]
        return alike[0] if len(alike) == 1 else None

    def _find_header(self, text: str, delimiters: str) -> tuple[str, int]:
        """The delimiter, and the count of rows above, that give a row naming the most fields."""
        most, best = 0, (delimiters[0], 0)
        for delimiter in delimiters:
            with suppress(UnusableFile):  # Quotes look misplaced under the wrong delimiter.
                for at, (_, row) in enumerate(islice(_records(text, delimiter), HEADER_WITHIN)):
                    if (named := len(set(map(self._named, row)) - {None})) > most:
                        most, best = named, (delimiter, at)
        if not most:
            if next(_records(text, delimiters[0]), None) is None:
                raise UnusableFile("it is empty")
            raise UnusableFile(
                f"no header names the fields of {self.declared.name} ({', '.join(self.kinds)}), "
                "separated by commas, semicolons or tabs"
            )
        return best

    def _columns(self, line: int, header: list[str]) -> dict[str, int]:
        columns: dict[str, int] = {}
        for at, heading in enumerate(header):
            if not heading or _key(heading) in self.ignored:
                continue
            where = f"line {line}, column {at + 1}: {shown(heading)}"
            if (field := self._named(heading)) is None:
                self.problems.append(
                    f"{where} is not a field of {self.declared.name} ({', '.join(self.kinds)}); "
                    f"rename it, or pass --ignore-column {shown(heading)}"
                )
            elif columns.setdefault(field, at) != at:
                self.problems.append(f"{where} repeats column {columns[field] + 1}")
        self.problems += [
            f"line {line}: there is no column for {field}"
            for field in self.required
            if field not in columns
        ]
        return columns

    def _could_be_data(self, row: dict[str, str]) -> bool:
        return all(
            re.match(r"\W*\d", row[field]) if field in self.numeric else row[field]
            for field in self.required
        )

    def _add_cells(self, line: int, row: dict[str, str], marks: dict[str, set[Mark]]) -> None:
        fields, before = {}, len(self.problems)
        for field, cell in row.items():
            with self._blamed(line, field):
                if cell := cells.text(cell):
                    fields[field] = self._value(field, cell, marks)
                elif field in self.required:
                    raise ValueError("is empty")
        if len(self.problems) == before:
            self._add(line, fields)

    def _value(self, field: str, cell: str, marks: dict[str, set[Mark]]) -> object:
        kind = self.kinds[field]
        if field in self.declared.identity:
            return cells.identity(cell)
        if field in self.numeric:
            number = cells.number(cell, marks[field])
            if kind is int and number != int(number):
                raise ValueError(f"{shown(cell)} must be a whole number")
            return int(number) if kind is int else number
        if kind is bool:
            return cells.truth(cell)
        if kind in (dict, list, tuple, set, frozenset) or hasattr(kind, "model_fields"):
            return values.parse_input(field, cell)
        return cell

    def _add(self, line: int, fields: dict[str, Any]) -> None:
        with self._blamed(line):
            intent = intent_of(self.model.from_fields(fields), self.scope)
            first = self.rows.setdefault(intent.subject.effect_id, Row(line, intent))
            if first.line == line:
                return
            ours, theirs = intent.material, first.intent.material
            differing = sorted(f for f in ours | theirs if ours.get(f) != theirs.get(f))
            how = f"a different {', '.join(differing)}" if differing else "is the same effect"
            self.problems.append(
                f"line {line}: has the {' and '.join(self.declared.identity)} of line "
                f"{first.line}, and {how}; remove one, or if both are meant, give each its own id"
            )

    @contextmanager
    def _blamed(self, line: int, field: str = "") -> Iterator[None]:
        try:
            yield
        except InvalidEffect as error:
            self.problems.append(f"line {line}, column {error}")
        except ValueError as error:
            self.problems.append(f"line {line}, column {field}: {error}")
