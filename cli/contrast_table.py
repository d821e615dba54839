"""An experiment's cells in the terminal: a table for each tier."""

from rich import box
from rich.table import Table
from rich.text import Text

from onceward.cli.common import out, plain
from onceward.contrast.experiment.results import HARMS, Cell

_LETTERS = {name: name[0].upper() for name in (*HARMS, "parked")}


def print_table(cells: list[Cell]) -> None:
    arms = list(dict.fromkeys(cell.arm for cell in cells))
    for tier in sorted({cell.tier for cell in cells}):
        found = {(cell.fault, cell.arm): cell for cell in cells if cell.tier == tier}
        table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
        table.add_column(plain(tier), no_wrap=True)
        for arm in arms:
            table.add_column(plain(arm), justify="center", overflow="fold")
        for fault in dict.fromkeys(fault for fault, _ in found):
            table.add_row(plain(fault), *(_summary(found.get((fault, arm))) for arm in arms))
        out.print(table, "")
    if cells:
        sizes = " or ".join(map(str, sorted({cell.trials for cell in cells})))
        out.print(f"Counts are trials, of {sizes} in a cell. Parked means handed to a person.")
        out.print("  ".join(f"{letter} {name}" for name, letter in _LETTERS.items()), style="dim")


def _summary(cell: Cell | None) -> Text:
    if cell is None:
        return Text("-", "dim")
    counts = [
        Text(f"{letter}{count}", "yellow" if name == "parked" else "bold red")
        for name, letter in _LETTERS.items()
        if (count := getattr(cell, name))
    ]
    return Text(" ").join(counts) if counts else Text("ok", "green")
