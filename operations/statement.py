"""A provider's own list of what it holds, as a spreadsheet saved it."""

import re
from collections.abc import Sequence
from pathlib import Path

from onceward.core.errors import InvalidEffect
from onceward.core.model.identity import clean_name
from onceward.operations import cells, tabular
from onceward.operations.settlement import Row
from onceward.operations.statuses import Statuses
from onceward.operations.tabular import UnusableFile, key, shown

MAX_ROWS = 1_000_000

_FIGURE = re.compile(r"(?<![\w.,:])[\w.,:]*[1-9][\w.,:]*")


def read(
    path: Path,
    encoding: str,
    reference_column: str,
    id_column: str | None,
    where: Sequence[str] = (),
) -> tuple[list[Row], list[str]]:
    """The rows, and those of `where` that no row has."""
    columns = [key(reference_column), key(id_column or "destination_id")]
    if columns[0] == columns[1]:
        raise InvalidEffect("id-column", "must not be the column of references")
    wanted = f"{shown(reference_column)} (--reference-column)"
    wanted += f" and {shown(id_column)} (--id-column)" if id_column else ""
    try:
        text = tabular.Text(path, encoding, MAX_ROWS)
        sheet = tabular.sheet_of(text, lambda it: key(it) if key(it) in columns else None, wanted)
        line, header = sheet.header
        references, ids = map(list(map(key, header)).count, columns)
        if references != 1 or ids > 1 or (id_column and not ids):
            found = ", ".join(map(shown, header[:30]))
            raise UnusableFile(f"line {line}: the header must name {wanted}, once; it has {found}")
        reader = _Reader(header, columns, where)
        # Exports that were pasted together repeat the header.
        rows = [reader.row(line, row) for line, row in sheet.body() if row != header]
    except UnusableFile as error:
        raise tabular.refusal(f"{path}: nothing was done", [str(error)]) from None
    return [row for row in rows if row.reference or row.destination_id], reader.statuses.unmatched


class _Reader:
    def __init__(self, header: list[str], columns: list[str], where: Sequence[str]) -> None:
        self.header, names = header, list(map(key, header))
        self.own = [names.index(it) if it in names else None for it in columns]
        self.statuses = Statuses(header, self.own, where)
        self.rest = [
            at for at in range(len(header)) if at not in {*self.own, *self.statuses.stating}
        ]

    def row(self, line: int, row: list[str]) -> Row:
        row = row + [""] * (len(self.header) - len(row))
        if any(row[len(self.header) :]):  # Any of its cells may be the reference.
            problem = "it has more cells than the header; check its quotes"
            return Row(line, ",".join(row).lower(), None, problem=problem)
        (reference, id_), problem = ("" if at is None else row[at] for at in self.own), ""
        try:
            reference, id_ = cells.text(reference), cells.text(id_)
            if reference and id_:  # Only then can it be recorded.
                id_ = clean_name("id", cells.identity(id_))
        except (ValueError, InvalidEffect) as error:
            problem = str(error)
        # Dates and balances change as an object goes its way. Signs and words do not.
        gist = hash(_FIGURE.sub("1", "\t".join(row[at] for at in self.rest)).casefold())
        # Every form is sent in lower case, and banks shout.
        named = (line, reference.lower() or None, id_ or None)
        said = self.statuses.read(row)
        return Row(*named, said.chosen, said.doubt, gist, problem, said.undoes)
