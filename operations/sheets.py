"""Reading a CSV or JSON Lines file as effects: all of its rows, or none."""

import re
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from math import isclose
from pathlib import Path
from typing import Any

import msgspec

from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.core.model.effects import Effect, Intent, intent_of, type_of
from onceward.core.model.identity import clean_name
from onceward.ledger.scratch import Firsts
from onceward.operations import cells, tabular
from onceward.operations.cells import Mark
from onceward.operations.statuses import Status, Statuses
from onceward.operations.tabular import UnusableFile, key, shown

_ID = "destination_id"
_WHOLE = "must be a whole number, with no decimal mark or exponent; in cents, 25.00 is 2500"


@dataclass(frozen=True)
class Row:
    line: int
    intent: Intent
    destination_id: str | None = None
    doubt: str = ""
    """Why it does not show that the effect happened."""

    @property
    def view(self) -> dict[str, Any]:
        subject = self.intent.subject
        named = {"effect_id": subject.effect_id, "type": subject.effect_type}
        return {**named, "scope": subject.scope, "fields": values.loads(self.intent.payload)}


@dataclass(frozen=True)
class Reading:
    """How a file is to be read."""

    encoding: str = ""
    mark: Mark | None = None
    ignored: Collection[str] = ()
    with_ids: bool = False
    """It lists what has happened, so columns may give each object's id and its status."""
    where: Sequence[str] = ()
    most_rows: int = values.MAX_BATCH


class Rows:
    """A file that has been checked whole. Its rows are kept on disk, not in memory."""

    def __init__(
        self,
        path: Path,
        model: type[Effect],
        scope: str,
        how: Reading,
        verb: str,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        reader = _Reader(model, clean_name("scope", scope), how)
        self.count = dropped = 0
        # Checking a row costs more than recording it, so it is not done twice.
        self._checked = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._checked.close)
        with closing(Firsts()) as firsts:
            try:
                text = tabular.Text(path, how.encoding, how.most_rows)
                json_lines = tabular.is_json_lines(path, text.start)
                for row in (reader.read_json_lines if json_lines else reader.read_csv)(text):
                    self.count += 1
                    advance()
                    if row:
                        reader.check_repeat(row, firsts)
                        self._checked.write(msgspec.json.encode(row) + b"\n")
                    dropped += len(reader.problems[tabular.MAX_PROBLEMS :])
                    del reader.problems[tabular.MAX_PROBLEMS :]
                reader.check_sums()
            except UnusableFile as error:
                reader.problems.insert(0 if dropped else len(reader.problems), str(error))
        self._undone = reader.undone
        empty = "it has no rows" + " that --where chooses" * bool(how.where)
        if problems := reader.problems or ([] if self.count else [empty]):
            raise tabular.refusal(f"{path}: nothing was {verb}", problems, dropped)

    def __iter__(self) -> Iterator[Row]:
        self._checked.seek(0)
        for row in map(msgspec.json.Decoder(Row).decode, self._checked):
            doubt = self._undone.get(row.destination_id)
            yield replace(row, doubt=doubt) if doubt and not row.doubt else row


def read(path: Path, model: type[Effect], scope: str, **how: Any) -> list[Row]:
    return list(Rows(path, model, scope, Reading(**how), "submitted"))


def totals(model: type[Effect], rows: list[Row]) -> dict[str, Decimal | int]:
    """The sum of each field that may be money."""
    declared = type_of(model)
    integers = {it for it, kinds in declared.kinds.items() if kinds - {type(None)} == {int}}
    given = [values.loads(row.intent.payload) for row in rows]
    return {
        field: sum(each[field] for each in given if isinstance(each.get(field), Decimal | int))
        for field in sorted({*declared.decimals, *integers.difference(declared.identity)})
    }


@dataclass(frozen=True)
class _Alike:
    """The rows whose ids have one look, as of the latest of them."""

    count: int = 0
    sum: float = 0
    row: tuple[int, str] = (0, "")
    amount: float = 0
    column_sum: float = 0


class _Sums:
    """Finds in a column the rows that add up others, above or below, whose ids look different."""

    def __init__(self) -> None:
        self._sum = self._latest = 0.0
        self._alike: dict[str, _Alike] = defaultdict(_Alike)
        self._found: dict[str, set[tuple[int, str]]] = defaultdict(set)

    def add(self, row: tuple[int, str], look: str, amount: float) -> None:
        last = self._alike[look]
        between, unlike = self._sum - last.column_sum, self._sum - last.sum
        self._check(look, last.row, last.amount, between)
        self._check(look, row, amount, between, unlike, self._sum if between else 0)
        self._sum, self._latest = self._sum + amount, amount
        self._alike[look] = _Alike(last.count + 1, last.sum + amount, row, amount, self._sum)

    def _check(self, look: str, row: tuple[int, str], amount: float, *sums: float) -> None:
        if "L" not in look and amount == self._latest:
            return  # A code that only equals its neighbour.
        # A spreadsheet adds up before it rounds.
        if amount and any(isclose(abs(amount), abs(it), rel_tol=1e-3) for it in sums):
            self._found[look].add(row)

    def found(self) -> set[tuple[int, str]]:
        for look, last in self._alike.items():
            self._check(look, last.row, last.amount, self._sum - last.column_sum)
        # A footer has a few rows. Among many of one look, a rare sum is one by chance.
        looks = [it for it, rows in self._found.items() if 5 * len(rows) >= self._alike[it].count]
        # A lone row and its total are each other's sum, and the one in words is the total.
        return {row for it in [it for it in looks if "L" in it] or looks for row in self._found[it]}


class _Reader:
    def __init__(self, model: type[Effect], scope: str, how: Reading) -> None:
        self.model, self.declared, self.scope, self.mark = model, type_of(model), scope, how.mark
        self.ignored = set(map(key, how.ignored))
        kinds = self.declared.kinds.items()
        self.kinds = {name: next(iter(each)) if len(each) == 1 else str for name, each in kinds}
        self.numeric = {name for name, kind in self.kinds.items() if kind in (Decimal, int, float)}
        self.required = [name for name in self.kinds if name in self.declared.required]
        self.with_ids = how.with_ids and _ID not in self.kinds
        self.kinds |= {_ID: str} if self.with_ids else {}
        self.how, self.problems = how, list[str]()
        self.undone: dict[str | None, str] = {}
        """By the object's id. To leave out the row of its failure does not undo that."""
        self._statuses = lru_cache(64)(self._statuses_under)
        self.sums = {name: _Sums() for name in sorted(self.numeric - {*self.declared.identity})}

    def read_json_lines(self, text: tabular.Text) -> Iterator[Row | None]:
        for line, source in tabular.lines_of(text):
            try:
                given = values.parse_object("each line", source)
            except InvalidEffect as error:
                self.problems.append(f"line {line}: {error}")
                yield None
                continue
            header, status = tuple(given), Status()
            if self.how.with_ids:
                row = ["" if it is None else str(it).strip() for it in given.values()]
                status = self._status(line, header, row)
            if status.chosen:
                fields = {k: given[k] for at, k in enumerate(header) if not self._skips(header, at)}
                yield self._row(line, fields, status.doubt)

    def read_csv(self, text: tabular.Text) -> Iterator[Row | None]:
        wanted = f"the fields of {self.declared.name} ({', '.join(self.kinds)})"
        sheet = tabular.sheet_of(text, self._named, wanted)
        (header_line, header), body = sheet.header, sheet.body
        headings = tuple(header)
        columns = self._columns(header_line, headings)
        if self.problems:
            return

        def by_field(row: list[str]) -> dict[str, str]:
            return {field: row[at] if at < len(row) else "" for field, at in columns.items()}

        for line, row in sheet.above:
            if self._could_be_data(by_field(row)):
                self.problems.append(f"line {line}: may be a row, above the header; move or cut it")
        marks = {
            field: {self.mark}
            if self.mark
            else cells.marks_shown(by_field(row)[field] for _, row in body())
            for field in self.numeric & columns.keys()
        }
        for line, row in body():
            made = None
            stray = [at for at, cell in enumerate(row) if cell and not any(header[at : at + 1])]
            if stray:
                self.problems.append(
                    f"line {line}, column {stray[0] + 1}: {shown(row[stray[0]])} has no heading; "
                    f"name the column, or quote the value that holds a {sheet.delimiter!r}"
                )
            elif list(filter(None, row)) == list(filter(None, header)):
                self.problems.append(f"line {line}: repeats the header; remove it")
            elif (status := self._status(line, headings, row)).chosen:
                made = self._from_cells(line, by_field(row), marks, status.doubt)
            else:
                continue
            yield made

    def _statuses_under(self, header: tuple[str, ...]) -> tuple[Statuses, int | None]:
        """And the column of ids. A field is what was asked for, whatever its name."""
        fields = {at: field for at, it in enumerate(header) if (field := self._named(it))}
        id_at = next((at for at in fields if fields[at] == _ID and self.with_ids), None)
        return Statuses(list(header), fields, self.how.where), id_at

    def _status(self, line: int, header: tuple[str, ...], row: list[str]) -> Status:
        if not self.how.with_ids:
            return Status()
        statuses, id_at = self._statuses(header)
        status = statuses.read(row)
        if status.doubt and id_at is not None and any(row[id_at : id_at + 1]):
            with suppress(ValueError):
                self.undone.setdefault(cells.text(row[id_at]), f"line {line}: {status.doubt}")
        return status

    def _skips(self, header: tuple[str, ...], at: int) -> bool:
        """Whether a column is no field. One that is ignored is still read for a status."""
        if key(header[at]) in self.ignored:
            return True
        stating = self.how.with_ids and at in self._statuses(header)[0].stating
        return stating and not self._named(header[at])

    def _named(self, heading: str) -> str | None:
        if heading in self.kinds:
            return heading
        alike = [field for field in self.kinds if key(field) == key(heading)]
        return alike[0] if len(alike) == 1 else None

    def _columns(self, line: int, header: tuple[str, ...]) -> dict[str, int]:
        columns: dict[str, int] = {}
        for at, heading in enumerate(header):
            if not heading or self._skips(header, at):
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

    def _from_cells(
        self, line: int, row: dict[str, str], marks: dict[str, set[Mark]], doubt: str
    ) -> Row | None:
        fields, before = {}, len(self.problems)
        for field, cell in row.items():
            with self._blamed(line, field):
                if cell := cells.text(cell):
                    fields[field] = self._value(field, cell, marks)
                elif field in self.required:
                    raise ValueError("is empty")
        return self._row(line, fields, doubt) if len(self.problems) == before else None

    def _value(self, field: str, cell: str, marks: dict[str, set[Mark]]) -> object:
        kind = self.kinds[field]
        if field in self.declared.identity or (field == _ID and self.with_ids):
            return cells.identity(cell)
        if field in self.numeric:
            number = cells.number(cell, marks[field])
            if kind is int:  # With decimals it stays as written, to be refused as in JSON.
                return cell if number.as_tuple().exponent else int(number)
            return number
        if kind is bool:
            return cells.truth(cell)
        if kind in (dict, list, tuple, set, frozenset) or hasattr(kind, "model_fields"):
            return values.parse_input(field, cell)
        return cell

    def _row(self, line: int, fields: dict[str, Any], doubt: str) -> Row | None:
        with self._blamed(line):
            found_as = fields.pop(_ID, None) if self.with_ids else None
            for field, it in fields.items():
                # Even with only zeros after it, a decimal mark says units where cents are meant.
                whole = type(it) in (int, str) and re.fullmatch(r"\s*[+-]?\d+\s*", str(it))
                if self.kinds.get(field) is int and not (whole or it is None):
                    raise InvalidEffect(field, f"{shown(str(it))} {_WHOLE}")
            intent = intent_of(self.model.from_fields(fields), self.scope)
            ids = intent.subject.identity.values()
            for field, sums in self.sums.items():
                amount = values.loads(intent.payload).get(field)
                amount = float(Decimal(amount)) if isinstance(amount, Decimal | int) else 0
                sums.add((line, ", ".join(ids)), " ".join(map(cells.look, ids)), amount)
            found_as = None if found_as in (None, "") else clean_name(_ID, found_as)
            return Row(line, intent, found_as, doubt)
        return None

    def check_repeat(self, row: Row, firsts: Firsts) -> None:
        ours = row.intent.material
        if earlier := firsts.earlier(row.intent.subject.effect_id, values.dumps([row.line, ours])):
            line, theirs = values.loads(earlier)
            differing = sorted(f for f in ours | theirs if ours.get(f) != theirs.get(f))
            how = f"a different {', '.join(differing)}" if differing else "is the same effect"
            self.problems.append(
                f"line {row.line}: has the {' and '.join(self.declared.identity)} of line "
                f"{line}, and {how}; remove one, or if both are meant, give each its own id"
            )

    def check_sums(self) -> None:
        found = {row: field for field, sums in self.sums.items() for row in sums.found()}
        self.problems += [
            f"line {line}: {shown(id_)} looks like a row of totals: its {field} is the sum of "
            "rows whose ids look different; remove it, or if it is real, give it a file of its own"
            for (line, id_), field in sorted(found.items())
        ]

    @contextmanager
    def _blamed(self, line: int, field: str = "") -> Iterator[None]:
        try:
            yield
        except InvalidEffect as error:
            self.problems.append(f"line {line}, column {error}")
        except ValueError as error:
            self.problems.append(f"line {line}, column {field}: {error}")
