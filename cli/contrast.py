"""`onceward contrast`."""

import dataclasses
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from onceward.cli.common import Json, err, plain, print_json, run
from onceward.core.errors import ConfigError

app = typer.Typer()

E = TypeVar("E", bound=StrEnum)
Names = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME,...", help="Only these. All of them by default."),
]
SEEDS = 5


@app.command()
def contrast(
    quick: Annotated[bool, typer.Option("--quick", help="One seed, in about 2 minutes.")] = False,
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
    """Put Onceward and six other designs through the same faults."""
    from onceward.cli.contrast_table import print_table
    from onceward.contrast.experiment import runner
    from onceward.contrast.experiment.arms import Arm
    from onceward.contrast.experiment.faults import Fault
    from onceward.contrast.experiment.report import html_report
    from onceward.contrast.experiment.results import cells_of
    from onceward.contrast.reference import Profile
    from onceward.contrast.stage import staged

    plan = runner.Plan(
        _chosen("--arms", Arm, arms),
        _chosen("--faults", Fault, faults),
        _chosen("--tiers", Profile, tiers),
        range(1, 1 + (seeds or (1 if quick else SEEDS))),
        trials,
    )
    if report:
        report.touch()  # A bad path should fail now, not after ten minutes.
    began = time.monotonic()

    def progress(fault: Fault, done: int) -> None:
        err.print(f"{done:5}/{plan.size} trials  {time.monotonic() - began:4.0f} s  {fault}")

    async def experiment(folder: Path) -> runner.Findings:
        async with staged(folder) as stage:
            return await runner.run(stage, plan, progress)

    err.print(f"Starting Temporal and the workers for {plan.size} trials.")
    with tempfile.TemporaryDirectory(prefix="onceward-contrast-") as folder:
        findings = run(experiment(Path(folder)))
    cells, problems = cells_of(findings.trials), findings.problems()
    if json:
        print_json({"cells": [dataclasses.asdict(cell) for cell in cells]})
    else:
        print_table(cells)
    if report:
        report.write_text(html_report(findings.trials), encoding="utf-8")
        err.print(plain(f"The report is in {report}"), soft_wrap=True)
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
