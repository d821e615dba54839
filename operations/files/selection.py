"""A file that names effects, each at the version that a person looked at."""

import re
from collections.abc import Iterable
from pathlib import Path

from onceward.core.errors import ConfigError
from onceward.core.model.record import Record
from onceward.operations import views
from onceward.operations.export import Format, rendered
from onceward.operations.files import reader
from onceward.operations.files.reader import Columns, Csv, quoted

_READ = Columns(("effect_id", "version"), "the columns effect_id and version")
_MAX_ROW = 4 * reader.MAX_ROW  # A row of an export holds all of an effect's events.
_SAVED = ("effect_id", "version", "type", "scope", "identity", "destination", "reference", "state")


def save(path: Path, records: Iterable[Record]) -> None:
    format = Format.JSONL if reader.named_as_json_lines(path) else Format.CSV
    try:
        # Never over another: the rows that a person deleted from it would come back.
        with path.open("x", encoding="utf-8", newline="") as file:
            file.write(rendered(map(views.summary, records), format, _SAVED, heading=True))
    except FileExistsError:
        raise ConfigError(f"--save: {path} exists already; name a new file") from None


def read(path: Path) -> dict[str, int]:
    """The version of each effect in an export or a saved dry run. Other columns are not read."""
    versions: dict[str, int] = {}
    with reader.open_table(
        path, _READ, encoding=None, max_row=_MAX_ROW, may_be_empty=True
    ) as table:
        if isinstance(table, Csv):
            for name in _READ.names:
                table.position(name)
        for row in table:
            cells = dict(zip(map(_READ.named_by, row.header), row.cells, strict=False))
            effect_id, version = cells.get("effect_id", ""), cells.get("version", "")
            if not re.fullmatch(r"[0-9a-f]{64}", effect_id):
                problem = f"{quoted(effect_id)} is not a whole effect_id"
            elif not re.fullmatch(r"[0-9]{1,15}", version):
                problem = f"{quoted(version)} is not a version"
            elif versions.setdefault(effect_id, int(version)) != int(version):
                problem = "an earlier line has another version of this effect"
            else:
                continue
            table.problems.add(f"line {row.line}: {problem}")
    return versions
