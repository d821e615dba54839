"""`onceward contrast`."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from onceward.cli.common import Json, app, err, out, plain, print_json, run
from onceward.contrast.experiment.results import HARMS, Group, Trial, cells_of, grouped
from onceward.core.errors import ConfigError, needs_extra

E = TypeVar("E", bound=StrEnum)
Names = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME,...", help="Only these. All of them by default."),
]
SEEDS = 5
# R for its refund, since "C1" would read as a tier.
_LETTERS = {name: name[0].upper() for name in (*HARMS, "parked")} | {"compensated": "R"}


@app.command()
def contrast(
    quick: Annotated[bool, typer.Option("--quick", help="One seed, in about 3 minutes.")] = False,
    arms: Names = None,
    faults: Names = None,
    tiers: Names = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help=f"Run seeds 1 to this. {SEEDS} by default.")
    ] = None,
    trials: Annotated[int, typer.Option(min=1, help="Trials of each cell for each seed.")] = 1,
    json: Json = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write an HTML report.")
    ] = None,
) -> None:
    """Put `perform`, `once` and seven other designs through the same faults."""
    from onceward.contrast.experiment import runner
    from onceward.contrast.experiment.arms import Arm
    from onceward.contrast.experiment.faults import Fault
    from onceward.contrast.reference import Profile

    plan = runner.Plan(
        _chosen("--arms", Arm, arms),
        _chosen("--faults", Fault, faults),
        _chosen("--tiers", Profile, tiers),
        range(1, 1 + (seeds or (1 if quick else SEEDS))),
        trials,
    )
    if report:  # A bad path or a missing extra should fail now, not after ten minutes.
        with needs_extra("service"):
            from onceward.contrast.experiment.report import html_report
        report.touch()
    began = time.monotonic()

    def progress(fault: Fault, done: int) -> None:
        err.print(f"{done:5}/{plan.size} trials  {time.monotonic() - began:4.0f} s  {fault}")

    err.print(f"Starting Temporal and the workers for {plan.size} trials.")
    findings = run(runner.run(plan, progress))
    if json:
        print_json({"cells": cells_of(findings.trials)})
    else:
        _print_tables(findings.trials)
    if report:
        report.write_text(html_report(findings.trials), encoding="utf-8")
        err.print(plain(f"The report is in {report}"), soft_wrap=True)
    problems = findings.problems()
    for problem in problems:
        err.print(plain(f"FAILED: {problem}", "red"), soft_wrap=True)
    raise typer.Exit(1 if problems else 0)


def _chosen(option: str, kind: type[E], given: list[str] | None) -> list[E]:
    if not given:
        return list(kind)
    known = {each.lower(): each for each in kind}
    names = [name.strip() for each in given for name in each.split(",")]
    for name in names:
        if name.lower() not in known:
            raise ConfigError(f"{option}: {name!r} is not one of {', '.join(kind)}")
    return [each for name, each in known.items() if name in map(str.lower, names)]


def _print_tables(trials: list[Trial]) -> None:
    cells = grouped(trials, "tier", "fault", "arm")
    arms = dict.fromkeys(arm for _, _, arm in cells)
    for tier in sorted({tier for tier, _, _ in cells}):
        table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False)
        table.add_column(plain(tier), no_wrap=True)
        for arm in arms:
            table.add_column(plain(arm), justify="center", overflow="fold")
        for fault in dict.fromkeys(fault for own, fault, _ in cells if own == tier):
            table.add_row(plain(fault), *(_summary(cells.get((tier, fault, arm))) for arm in arms))
        out.print(table, "")
    if cells:
        sizes = " or ".join(map(str, sorted({len(cell.trials) for cell in cells.values()})))
        out.print(f"Counts are trials, of {sizes} in a cell. Parked means handed to a person.")
        out.print("  ".join(f"{letter} {name}" for name, letter in _LETTERS.items()), style="dim")


def _summary(cell: Group | None) -> Text:
    if cell is None:
        return Text("-", "dim")
    counts = [
        Text(f"{letter}{count}", "yellow" if name == "parked" else "bold red")
        for name, letter in _LETTERS.items()
        if (count := cell.count(name))
    ]
    return Text(" ").join(counts) if counts else Text("ok", "green")
