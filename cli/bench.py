"""The benchmarks."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from onceward.cli.common import Json, err, out, print_json, run

app = typer.Typer()


@app.command()
def bench(
    quick: Annotated[
        bool, typer.Option("--quick", help="Smaller, and under four minutes.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(help="A ratio's or a cost's key. Repeatable.")
    ] = None,
    json: Json = False,
) -> None:
    """Measure effects a second against unprotected baselines, and what safety costs."""
    from onceward.contrast.bench import suite

    with tempfile.TemporaryDirectory() as folder:
        report = run(suite.run(Path(folder), quick, only or [], lambda line: err.print(line)))
    if json:
        print_json(report)
        return
    table = Table("key", "ours, a second", "baseline, a second", "ratio", "target")
    for key, found in report["comparisons"].items():
        spreads = (
            "{median} ({least} to {most})".format(**found[side])
            for side in ("ours", "baseline", "ratio")
        )
        table.add_row(key, *spreads, str(found["target"]))
    out.print(table)
    for name, value in report["costs"].items():
        out.print(f"{name}: {value}")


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
