"""A file that names effects, each at the version that a person looked at."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.model.record import Record
from onceward.operations import tabular, views
from onceward.operations.export import Format, rendered
from onceward.operations.tabular import UnusableFile, shown

_NEEDED = {tabular.key(name): name for name in ("effect_id", "version")}
_SAVED = ("effect_id", "version", "type", "scope", "identity", "destination", "reference", "state")


def save(path: Path, records: Iterable[Record], columns: Sequence[str] = _SAVED) -> None:
    format = Format.JSONL if tabular.is_json_lines(path) else Format.CSV
    try:
        # Never over another: the rows that a person deleted from it would come back.
        with path.open("x", encoding="utf-8", newline="") as file:
            file.write(rendered(map(views.summary, records), format, columns, heading=True))
    except FileExistsError:
        raise ConfigError(f"--save: {path} exists already; name a new file") from None


def read(path: Path) -> dict[str, int]:
    """The version of each effect in an export or a saved dry run. Other columns are not read."""
    versions: dict[str, int] = {}
    problems = []
    try:
        for line, effect_id, version in _rows(tabular.Text(path, encoding=None)):
            if not re.fullmatch(r"[0-9a-f]{64}", effect_id):
                problems.append(f"line {line}: {shown(effect_id)} is not a whole effect_id")
            elif not re.fullmatch(r"[0-9]{1,15}", version):
                problems.append(f"line {line}: {shown(version)} is not a version")
            elif versions.setdefault(effect_id, int(version)) != int(version):
                problems.append(f"line {line}: an earlier line has another version of this effect")
    except (UnusableFile, InvalidEffect) as error:
        problems.append(str(error))
    if problems:
        raise tabular.refusal(f"{path}: nothing was done", problems)
    return versions


def _rows(text: tabular.Text) -> list[tuple[int, str, str]]:
    if text.start in ("{", ""):
        parsed = ((n, values.parse_object(f"line {n}", it)) for n, it in tabular.lines_of(text))
        return [(n, str(it.get("effect_id", "")), str(it.get("version", ""))) for n, it in parsed]
    wanted = "the columns effect_id and version"
    sheet = tabular.sheet_of(text, _named, wanted)
    line, header = sheet.header
    names = list(map(_named, header))
    if any(names.count(name) != 1 for name in _NEEDED.values()):
        raise UnusableFile(f"line {line}: the header must name {wanted}, once each")
    id_at, version_at = map(names.index, _NEEDED.values())
    rows = ((line, row + [""] * len(header)) for line, row in sheet.body())
    return [(line, row[id_at], row[version_at]) for line, row in rows]


def _named(heading: str) -> str | None:
    return _NEEDED.get(tabular.key(heading))
