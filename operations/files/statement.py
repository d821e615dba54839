"""A provider's own list of what it holds, as a spreadsheet saved it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from onceward.core.errors import InvalidEffect
from onceward.core.model.identity import clean_name
from onceward.operations.files import cells, reader
from onceward.operations.files.reader import Columns, Csv, folded, quoted
from onceward.operations.files.statuses import StatusColumns

MAX_ROWS = 1_000_000

_FIGURE = re.compile(r"(?<![\w.,:])[\w.,:]*[1-9][\w.,:]*")


@dataclass(frozen=True, slots=True)
class StatementRow:
    line: int
    reference: str | None
    """Text that may hold a reference."""
    destination_id: str | None
    chosen: bool = True
    """By `--where`."""
    doubt: str = ""
    """Why it does not show that its object exists."""
    fingerprint: int = 0
    """Equal for rows that say the same."""
    problem: str = ""
    """Why it can't be read, which matters only if it is ours."""
    undoes: bool = False
    """It is the failure of another row's object, under an id of its own perhaps."""


def read(
    path: Path,
    encoding: str,
    reference_column: str,
    id_column: str | None,
    where: Sequence[str] = (),
) -> tuple[list[StatementRow], list[str]]:
    """The rows, and those of `where` that no row has."""
    id_heading = id_column or "destination_id"
    if folded(reference_column) == folded(id_heading):
        raise InvalidEffect("id-column", "must not be the column of references")
    description = f"{quoted(reference_column)} (--reference-column)"
    if id_column:
        description += f" and {quoted(id_column)} (--id-column)"
    columns = Columns((reference_column, id_heading), description)
    with reader.open_table(
        path, columns, encoding=encoding, max_rows=MAX_ROWS, json_lines=False
    ) as opened:
        table = cast(Csv, opened)
        reference_at = table.position(reference_column)
        id_at = table.position(id_heading, required=bool(id_column))
        parser = _Parser(table.header, reference_at, id_at, where)
        # Exports that were pasted together repeat the header.
        rows = [parser.parse(row) for row in table if not row.repeats_header]
    return [row for row in rows if row.reference or row.destination_id], parser.statuses.unmatched


class _Parser:
    def __init__(
        self,
        header: tuple[str, ...],
        reference_at: int | None,
        id_at: int | None,
        where: Sequence[str],
    ) -> None:
        self._positions = (reference_at, id_at)
        self.statuses = StatusColumns(header, self._positions, where)
        known = {*self._positions, *self.statuses.positions}
        self._others = [at for at in range(len(header)) if at not in known]

    def parse(self, row: reader.Row) -> StatementRow:
        if any(row.cells[len(row.header) :]):  # Any of its cells may be the reference.
            problem = "it has more cells than the header; check its quotes"
            return StatementRow(row.line, ",".join(row.cells).lower(), None, problem=problem)
        reference, destination_id = ("" if at is None else row.cells[at] for at in self._positions)
        problem = ""
        try:
            reference, destination_id = cells.text(reference), cells.text(destination_id)
            if reference and destination_id:  # Only then can it be recorded.
                destination_id = clean_name("id", cells.identity(destination_id))
        except (ValueError, InvalidEffect) as error:
            problem = str(error)
        # Dates and balances change as an object goes its way. Signs and words do not.
        words = _FIGURE.sub("1", "\t".join(row.cells[at] for at in self._others))
        status = self.statuses.read(row.cells)
        return StatementRow(
            row.line,
            reference.lower() or None,  # Every form is sent in lower case, and banks use capitals.
            destination_id or None,
            chosen=status.chosen,
            doubt=status.doubt,
            fingerprint=hash(words.casefold()),
            problem=problem,
            undoes=status.undoes,
        )
