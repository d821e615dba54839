"""A file inside the limit on size, with one cell or row that takes all of it."""

import pytest

from onceward.operations.files import selection, statement
from onceward.operations.files.effects import EffectRows, ReadOptions
from onceward.operations.files.reader import UnusableFile
from tests.destinations.scripted import Order
from tests.support.capped import capped, needs_caps

pytestmark = needs_caps
HEADER = "order_id,amount,effect_id,version\n"
IGNORED = ("effect_id", "version")


def submit(path):
    return EffectRows(path, Order, "acme", ReadOptions(ignored=IGNORED))


def adopt(path):
    return EffectRows(path, Order, "acme", ReadOptions(ignored=IGNORED, happened=True))


def settle(path):
    return statement.read(path, "", "order_id", None)


def refused(read, path, why):
    with pytest.raises(UnusableFile, match=why):
        read(path)


@pytest.mark.parametrize(
    ("read", "start", "unit", "times", "end", "why"),
    [
        (submit, HEADER + "A,", "1", 60_000_000, "\n", "line 2: the row is larger than 4 MiB"),
        (submit, HEADER + "A,1", ",", 60_000_000, "\n", "line 2: the row is larger than 4 MiB"),
        (settle, "", ",", 60_000_000, "\n", "line 1: the row is larger than 4 MiB"),
        (adopt, HEADER + "A,1,", '"\n"' + "," * 10**6, 60, "\n", "line 2: the row is larger"),
        (submit, HEADER + "A,1", ",", 1_000_000, "\n", "more than 16,384 columns"),
        (submit, HEADER, "A," + "1" * 3_000_000 + "\n", 10, "", "is not a plain number"),
        (submit, '{"note": [', "0.1,", 15_000_000, "0]}\n", "line 1: the row is larger"),
        (submit, HEADER, "\n", 60_000_000, "A,1\n", "more than 1,048,576 blank lines"),
        (selection.read, HEADER + "A", ",", 60_000_000, "\n", "the row is larger than 16 MiB"),
    ],
    ids=["cell", "commas", "header", "lines", "columns", "number", "json", "blank", "selection"],
)
def test_it_is_refused_quickly(tmp_path, read, start, unit, times, end, why):
    (path := tmp_path / "huge.txt").write_text(start + unit * times + end)
    capped(refused, read, path, why, seconds=4)
    path.unlink()


def test_the_widest_and_longest_rows_are_read(tmp_path):
    wide = "A,1,,".ljust(2**14 + 1, ",")
    (path := tmp_path / "wide.csv").write_text(f"{HEADER}{wide}\nB,1,{'x' * 4_000_000},\n")
    assert submit(path).count == 2
