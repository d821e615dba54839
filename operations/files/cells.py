"""The text of a spreadsheet's cell as a field's value. Problems are raised as `ValueError`."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from enum import StrEnum

from onceward.operations.files.reader import quoted


class DecimalMark(StrEnum):
    POINT = "."
    COMMA = ","


# No number or label is longer, and looking for one in a long text is slow.
_LONGEST = 1000
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?([0-9]+|[1-9][0-9]{{0,2}}(?P<by>[{other} '\u2019])[0-9]{{3}}((?P=by)[0-9]{{3}})*)"
        rf"([{mark}][0-9]+)?"
    )
    for mark, other in ((DecimalMark.POINT, ","), (DecimalMark.COMMA, "."))
}
_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|##+)")
# 1.23E+11, 9410.0 and 1,234,567.
_REFORMATTED = re.compile(r"\d([.,]\d+)?[Ee]\+\d+|\d[.,]\d+E\d+|\d{3,}[.,]00?|\d{1,3}(,\d{3})+")
# A sum that has gone stale, or stands among names, shows in nothing but its label.
_CURRENCY = r"(?-i:[A-Z]{3})|[$€£¥]|\(.*\)"
_TOTAL = re.compile(
    rf"(({_CURRENCY}) )?((grand |sub-?|sous-)?tota(l[es]?|al)( amount| général)?|sum(m[ae])?|somme"
    r"|(gesamt|zwischen|end)(summe|betrag)|(ins)?gesamt|razem|итого|всего|合計|合计|总计|小計|小计|합계)"
    rf"( (in )?({_CURRENCY}))?( ?:)?",
    re.IGNORECASE,
)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def text(cell: str) -> str:
    if _ERROR.fullmatch(cell):
        raise ValueError(f"{quoted(cell)} is a spreadsheet's error, not a value")
    # How exports keep a spreadsheet from dropping leading zeros.
    return guarded[1] if (guarded := re.fullmatch(r'="([^"]*)"', cell)) else cell


def identity(cell: str) -> str:
    """Another spelling would be another effect, and so a second payment."""
    if _REFORMATTED.fullmatch(cell):
        raise ValueError(
            f"{quoted(cell)} looks like an id that a spreadsheet turned into a number; "
            "format the column as text and fill it again from the source"
        )
    if cell.startswith(("'", "=")) or not cell.isprintable():
        raise ValueError(f"{quoted(cell)} has a leading ' or =, or a hidden character; remove it")
    if len(cell) <= _LONGEST and _TOTAL.fullmatch(cell):
        raise ValueError(f"{quoted(cell)} looks like a row of totals; remove the row")
    return cell


def boolean(cell: str) -> bool:
    if cell.lower() not in _BOOLEANS:
        raise ValueError(f"{quoted(cell)} must be true or false")
    return _BOOLEANS[cell.lower()]


def marks_shown(column: Iterable[str]) -> set[DecimalMark]:
    """The decimal marks of those cells that can be read in only one way."""
    return {mark for found in map(_readings, column) if len(found) == 1 for mark in found}


def number(cell: str, marks: set[DecimalMark]) -> Decimal:
    found = _readings(cell)
    if not found:
        raise ValueError(
            f"{quoted(cell)} is not a plain number such as 1234.50; "
            "leave out currency signs, units, brackets and exponents"
        )
    if len(set(found.values())) == 1 and len(found) == 2:
        return found[DecimalMark.POINT]
    if len(marks) > 1:
        raise ValueError(f"{quoted(cell)} is in a column that mixes decimal points and commas")
    if not marks:
        either = " or ".join(map(str, found.values()))
        raise ValueError(f"{quoted(cell)} could be {either}; say which with --decimal-mark . or ,")
    (mark,) = marks
    if mark not in found:
        raise ValueError(f"{quoted(cell)} does not fit --decimal-mark {mark}")
    return found[mark]


def _readings(cell: str) -> dict[DecimalMark, Decimal]:
    if len(cell) > _LONGEST:
        return {}
    cell = "".join(" " if unicodedata.category(c) == "Zs" else c for c in cell)
    cell = re.sub(r"^([+-]?)(?=[.,][0-9])", r"\g<1>0", cell.replace("\u2212", "-"))
    return {
        mark: Decimal(re.sub(rf"[^0-9{mark}-]", "", cell).replace(mark, "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(cell)
    }
