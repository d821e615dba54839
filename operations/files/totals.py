"""Finding a row of totals in any language: it adds up other rows, and its id is unlike theirs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import isclose

Label = tuple[int, str]
"""A row's line and its id."""


def shape_of(ids: Iterable[str]) -> str:
    """Equal for ids that look alike: addresses, numbers, codes, or words of one kind."""
    return " ".join(map(_shape, ids))


def _shape(id_: str) -> str:
    if "@" in id_:
        return "@"
    if id_.isdigit():
        return "0"
    if re.fullmatch(r"(?=.*\d)[\w#./+=-]+", id_, re.ASCII):
        return "#"
    return "".join(sorted(set(map(unicodedata.category, id_))))


def _has_words(shape: str) -> bool:
    return "L" in shape  # Unicode's categories of letters.


@dataclass(frozen=True)
class _Group:
    """The rows so far whose ids have one shape."""

    count: int = 0
    sum: float = 0
    last_row: Label = (0, "")
    last_amount: float = 0
    column_sum: float = 0
    """Of every row, up to the group's last."""


class TotalsFinder:
    """Reads one column of amounts, in the same memory however long it is."""

    def __init__(self) -> None:
        self._column_sum = self._previous_amount = 0.0
        self._groups: dict[str, _Group] = defaultdict(_Group)
        self._suspects: dict[str, set[Label]] = defaultdict(set)

    def add(self, row: Label, shape: str, amount: float) -> None:
        group = self._groups[shape]
        since_last = self._column_sum - group.column_sum
        of_other_shapes = self._column_sum - group.sum
        # The group's last row may total those below it, and this row those above it.
        self._check(shape, group.last_row, group.last_amount, [since_last])
        of_all = self._column_sum if since_last else 0
        self._check(shape, row, amount, [since_last, of_other_shapes, of_all])
        self._column_sum += amount
        self._previous_amount = amount
        self._groups[shape] = _Group(
            group.count + 1, group.sum + amount, row, amount, self._column_sum
        )

    def found(self) -> set[Label]:
        for shape, group in self._groups.items():
            below = self._column_sum - group.column_sum
            self._check(shape, group.last_row, group.last_amount, [below])
        # A footer has a few rows. Among many of one shape, a rare sum is one by chance.
        shapes = [
            shape
            for shape, rows in self._suspects.items()
            if 5 * len(rows) >= self._groups[shape].count
        ]
        # A lone row and its total are each other's sum, and the one in words is the total.
        shapes = [shape for shape in shapes if _has_words(shape)] or shapes
        return {row for shape in shapes for row in self._suspects[shape]}

    def _check(self, shape: str, row: Label, amount: float, sums: list[float]) -> None:
        if not _has_words(shape) and amount == self._previous_amount:
            return  # A code that only equals its neighbour.
        # A spreadsheet adds up before it rounds.
        if amount and any(isclose(abs(amount), abs(each), rel_tol=1e-3) for each in sums):
            self._suspects[shape].add(row)
