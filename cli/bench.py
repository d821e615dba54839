"""The benchmarks."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from onceward.cli.common import Json, err, out, print_json, run

app = typer.Typer()


@app.command()
def bench_console(
    effects: Annotated[int, typer.Option(min=1000)] = 1_000_000, json: Json = False
) -> None:
    """Time the console's pages on a large SQLite ledger. A million effects take about 4 GB."""
    from onceward.contrast.bench.console import measure

    with tempfile.TemporaryDirectory() as folder, err.status(f"Filling a ledger of {effects:,}"):
        pages = run(measure(Path(folder), effects))
    if json:
        print_json({"effects": effects, "milliseconds": pages})
        return
    table = Table("page", "median ms", "slowest ms")
    for page, times in pages.items():
        table.add_row(page, *map(str, times.values()))
    out.print(table)
