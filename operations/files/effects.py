"""A file with one effect to a row. All of its rows are used, or none."""

import re
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.core.model.effects import Effect, Intent, intent_of, type_of
from onceward.core.model.identity import clean_name
from onceward.ledger.scratch import Firsts
from onceward.operations.files import cells, reader, totals
from onceward.operations.files.cells import DecimalMark
from onceward.operations.files.reader import Columns, Csv, Row, Table, folded, quoted
from onceward.operations.files.statuses import Status, StatusColumns

_ID = "destination_id"
_WHOLE = "must be a whole number, with no decimal mark or exponent; in cents, 25.00 is 2500"

_Header = tuple[str, ...]


@dataclass(frozen=True)
class EffectRow:
    line: int
    intent: Intent
    destination_id: str | None = None
    doubt: str = ""
    """Why it does not show that the effect happened."""

    @property
    def view(self) -> dict[str, Any]:
        subject = self.intent.subject
        return {
            "effect_id": subject.effect_id,
            "type": subject.effect_type,
            "scope": subject.scope,
            "fields": values.loads(self.intent.payload),
        }


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = ""
    decimal_mark: DecimalMark | None = None
    ignored: Collection[str] = ()
    happened: bool = False
    """The file lists what has happened, so columns may give each object's id and its status."""
    where: Sequence[str] = ()
    max_rows: int = values.MAX_BATCH


class EffectRows:
    """A file that has been checked whole. Its rows are kept on disk, not in memory."""

    def __init__(
        self,
        path: Path,
        model: type[Effect],
        scope: str,
        options: ReadOptions,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        self.count = 0
        # Checking a row costs more than recording it, so it is not done twice.
        self._checked = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._checked.close)
        parser = _Parser(model, clean_name("scope", scope), options)
        with reader.open_table(
            path,
            parser.columns,
            encoding=options.encoding,
            max_rows=options.max_rows,
            refusal="nothing was adopted" if options.happened else "nothing was submitted",
        ) as table:
            for row in parser.parse(table):
                self._checked.write(msgspec.json.encode(row) + b"\n")
                self.count += 1
                advance()
            if not (self.count or table.problems.count):
                chosen = " that --where chooses" if options.where else ""
                table.problems.add(f"it has no rows{chosen}")
        self._failures = parser.failures

    def __iter__(self) -> Iterator[EffectRow]:
        self._checked.seek(0)
        for row in map(msgspec.json.Decoder(EffectRow).decode, self._checked):
            doubt = self._failures.get(row.destination_id)
            yield replace(row, doubt=doubt) if doubt and not row.doubt else row


def sums(model: type[Effect], rows: list[EffectRow]) -> dict[str, Decimal | int]:
    """The sum of each field that may be money."""
    declared = type_of(model)
    integers = {it for it, kinds in declared.kinds.items() if kinds - {type(None)} == {int}}
    given = [values.loads(row.intent.payload) for row in rows]
    return {
        field: sum(each[field] for each in given if isinstance(each.get(field), Decimal | int))
        for field in sorted({*declared.decimals, *integers.difference(declared.identity)})
    }


class _Parser:
    problems: reader.Problems

    def __init__(self, model: type[Effect], scope: str, options: ReadOptions) -> None:
        self.model, self.scope, self.options = model, scope, options
        self.declared = type_of(model)
        self.ignored = set(map(folded, options.ignored))
        self.kinds = {
            field: next(iter(kinds)) if len(kinds) == 1 else str
            for field, kinds in self.declared.kinds.items()
        }
        self.numeric = {it for it, kind in self.kinds.items() if kind in (Decimal, int, float)}
        self.required = [field for field in self.kinds if field in self.declared.required]
        self.has_ids = options.happened and _ID not in self.kinds
        if self.has_ids:
            self.kinds[_ID] = str
        self.columns = Columns(
            self.kinds, f"the fields of {self.declared.name} ({', '.join(self.kinds)})"
        )
        self.failures: dict[str | None, str] = {}
        """By the object's id. To leave out the row of its failure does not undo that."""
        amounts = sorted(self.numeric - {*self.declared.identity})
        self.totals = {field: totals.TotalsFinder() for field in amounts}
        # In JSON Lines each row has a header of its own.
        self._status_columns = lru_cache(64)(self._find_status_columns)

    def parse(self, table: Table) -> Iterator[EffectRow]:
        """The rows that are sound. What is wrong with the others goes to the table's problems."""
        self.problems = table.problems
        rows = self._from_csv(table) if isinstance(table, Csv) else self._from_json_lines(table)
        with closing(Firsts()) as firsts:
            for row in filter(None, rows):
                self._check_repeat(row, firsts)
                yield row
        self._check_totals()

    def _from_json_lines(self, table: Table) -> Iterator[EffectRow | None]:
        for row in table:
            if (status := self._status(row)).chosen:
                skipped = self._skipped(row.header)
                fields = {name: it for name, it in (row.json or {}).items() if name not in skipped}
                yield self._effect(row.line, fields, status.doubt)

    def _from_csv(self, table: Csv) -> Iterator[EffectRow | None]:
        positions = self._positions(table)
        if self.problems.count:
            return

        def by_field(row: Row) -> dict[str, str]:
            return {field: row.cells[at] for field, at in positions.items()}

        for title in table.titles:
            if self._could_be_data(by_field(title)):
                self.problems.add(
                    f"line {title.line}: may be a row, above the header; move or cut it"
                )
        marks = {
            field: self._decimal_marks(table, at)
            for field, at in positions.items()
            if field in self.numeric
        }
        for row in table:
            if self._fits_header(row, table.delimiter) and (status := self._status(row)).chosen:
                yield self._from_cells(row.line, by_field(row), marks, status.doubt)

    def _positions(self, table: Csv) -> dict[str, int]:
        positions: dict[str, int] = {}
        skipped = self._skipped(table.header)
        for at, heading in enumerate(table.header):
            if not heading or heading in skipped:
                continue
            where = f"line {table.header_line}, column {at + 1}: {quoted(heading)}"
            if (field := self.columns.named_by(heading)) is None:
                self.problems.add(
                    f"{where} is not a field of {self.declared.name} ({', '.join(self.kinds)}); "
                    f"rename it, or pass --ignore-column {quoted(heading)}"
                )
            elif positions.setdefault(field, at) != at:
                self.problems.add(f"{where} repeats column {positions[field] + 1}")
        for field in self.required:
            if field not in positions:
                self.problems.add(f"line {table.header_line}: there is no column for {field}")
        return positions

    def _decimal_marks(self, table: Csv, at: int) -> set[DecimalMark]:
        if self.options.decimal_mark:
            return {self.options.decimal_mark}
        return cells.marks_shown(row.cells[at] for row in table)

    def _could_be_data(self, row: dict[str, str]) -> bool:
        return all(
            re.match(r"\W*\d", row[field]) if field in self.numeric else row[field]
            for field in self.required
        )

    def _fits_header(self, row: Row, delimiter: str) -> bool:
        for at, cell in enumerate(row.cells):
            if cell and not (at < len(row.header) and row.header[at]):
                self.problems.add(
                    f"line {row.line}, column {at + 1}: {quoted(cell)} has no heading; "
                    f"name the column, or quote the value that holds a {delimiter!r}"
                )
                return False
        if row.repeats_header:
            self.problems.add(f"line {row.line}: repeats the header; remove it")
            return False
        return True

    def _find_status_columns(self, header: _Header) -> tuple[StatusColumns, int | None]:
        """And the column of ids. A field is what was asked for, whatever its name."""
        fields = {at: field for at, it in enumerate(header) if (field := self.columns.named_by(it))}
        id_at = next((at for at in fields if fields[at] == _ID and self.has_ids), None)
        return StatusColumns(header, fields, self.options.where), id_at

    def _status(self, row: Row) -> Status:
        if not self.options.happened:
            return Status()
        columns, id_at = self._status_columns(row.header)
        status = columns.read(row.cells)
        if status.doubt and id_at is not None and row.cells[id_at]:
            with suppress(ValueError):
                failed = cells.text(row.cells[id_at])
                self.failures.setdefault(failed, f"line {row.line}: {status.doubt}")
        return status

    def _skipped(self, header: _Header) -> set[str]:
        """The columns that are no field. One that is ignored is still read for a status."""
        statuses = self._status_columns(header)[0].positions if self.options.happened else ()
        skipped = {header[at] for at in statuses if not self.columns.named_by(header[at])}
        return skipped | {heading for heading in header if folded(heading) in self.ignored}

    def _from_cells(
        self, line: int, row: dict[str, str], marks: dict[str, set[DecimalMark]], doubt: str
    ) -> EffectRow | None:
        fields, problems_before = {}, self.problems.count
        for field, cell in row.items():
            with self._reporting(line, field):
                if cell := cells.text(cell):
                    fields[field] = self._value(field, cell, marks)
                elif field in self.required:
                    raise ValueError("is empty")
        return self._effect(line, fields, doubt) if self.problems.count == problems_before else None

    def _value(self, field: str, cell: str, marks: dict[str, set[DecimalMark]]) -> object:
        kind = self.kinds[field]
        if field in self.declared.identity or (field == _ID and self.has_ids):
            return cells.identity(cell)
        if field in self.numeric:
            number = cells.number(cell, marks[field])
            if kind is int:  # With decimals it stays as written, to be refused as in JSON.
                return cell if number.as_tuple().exponent else int(number)
            return number
        if kind is bool:
            return cells.boolean(cell)
        if kind in (dict, list, tuple, set, frozenset) or hasattr(kind, "model_fields"):
            return values.parse_input(field, cell)
        return cell

    def _effect(self, line: int, fields: dict[str, Any], doubt: str) -> EffectRow | None:
        with self._reporting(line):
            given_id = fields.pop(_ID, None) if self.has_ids else None
            for field, value in fields.items():
                if self.kinds.get(field) is int and value is not None and not _is_whole(value):
                    raise InvalidEffect(field, f"{quoted(str(value))} {_WHOLE}")
            intent = intent_of(self.model.from_fields(fields), self.scope)
            self._add_to_totals(line, intent)
            destination_id = None if given_id in (None, "") else clean_name(_ID, given_id)
            return EffectRow(line, intent, destination_id, doubt)
        return None

    def _add_to_totals(self, line: int, intent: Intent) -> None:
        ids = intent.subject.identity.values()
        for field, finder in self.totals.items():
            amount = values.loads(intent.payload).get(field)
            amount = float(Decimal(amount)) if isinstance(amount, Decimal | int) else 0
            finder.add((line, ", ".join(ids)), totals.shape_of(ids), amount)

    def _check_repeat(self, row: EffectRow, firsts: Firsts) -> None:
        ours = row.intent.material
        if earlier := firsts.earlier(row.intent.subject.effect_id, values.dumps([row.line, ours])):
            line, theirs = values.loads(earlier)
            differing = sorted(it for it in ours | theirs if ours.get(it) != theirs.get(it))
            how = f"a different {', '.join(differing)}" if differing else "is the same effect"
            self.problems.add(
                f"line {row.line}: has the {' and '.join(self.declared.identity)} of line "
                f"{line}, and {how}; remove one, or if both are meant, give each its own id"
            )

    def _check_totals(self) -> None:
        found = {row: field for field, finder in self.totals.items() for row in finder.found()}
        for (line, id_), field in sorted(found.items()):
            self.problems.add(
                f"line {line}: {quoted(id_)} looks like a row of totals: its {field} is the sum "
                "of rows whose ids look different; remove it, or if it is real, give it a file "
                "of its own"
            )

    @contextmanager
    def _reporting(self, line: int, field: str = "") -> Iterator[None]:
        try:
            yield
        except InvalidEffect as error:
            self.problems.add(f"line {line}, column {error}")
        except ValueError as error:
            self.problems.add(f"line {line}, column {field}: {error}")


def _is_whole(value: object) -> bool:
    """Even with only zeros after it, a decimal mark says units where cents are meant."""
    return type(value) in (int, str) and bool(re.fullmatch(r"\s*[+-]?\d+\s*", str(value)))
