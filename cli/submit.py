"""Submitting a file of effects."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward.cli import lazy
from onceward.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    Where,
    app,
    progress_bar,
    run,
    show,
    spread,
)
from onceward.cli.operating import Rehearsed, operate
from onceward.core.model.effects import type_of
from onceward.core.protocol.adoption import Adoption
from onceward.operations.cells import Mark


@dataclass(frozen=True)
class Source:
    file: Annotated[Path, typer.Argument(help="CSV or JSON Lines, with one effect to a row.")]
    scope: Annotated[str, typer.Option(help="The scope of every effect.")]
    decimal_mark: Annotated[Mark | None, typer.Option(help="How a CSV writes amounts.")] = None
    ignore_column: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Repeatable.")
    ] = None
    encoding: Annotated[str, typer.Option(help="If not UTF-8 or UTF-16, such as cp1252.")] = ""

    @property
    def how(self) -> dict[str, Any]:
        return {
            "encoding": self.encoding,
            "mark": self.decimal_mark,
            "ignored": self.ignore_column or (),
        }


@app.command()
@spread
def submit(
    source: Source,
    effect_type: Annotated[
        str | None, typer.Option("--type", help="The effect type, if several are declared.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    report: Annotated[
        Path | None, typer.Option("--out", help="For the outcomes, in place of FILE.outcomes.csv.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and send nothing.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for a row's outcome.")] = 120,
    unseen: Annotated[
        bool, typer.Option("--unseen", help="Send to a new scope rows that a similar one has.")
    ] = False,
    json: Json = False,
) -> None:
    """Check every row of a file, then perform each once. Safe to run twice."""
    loaded, sheets = lazy.config.load(config), lazy.sheets
    model, file = loaded.model(effect_type), source.file
    rows = sheets.read(file, model, source.scope, **source.how)
    lazy.Routes(loaded.routes)[type_of(model).name].account(rows[0].intent.subject.scope)
    if dry_run:
        totals = [f"Total of {field}: {sum_}" for field, sum_ in sheets.totals(model, rows).items()]
        valid = f"Valid rows: {len(rows):,}. Nothing was sent."
        return show(json, {"effects": [row.view for row in rows]}, valid, *totals)
    report = report or file.with_name(f"{file.name}.outcomes.csv")
    lazy.submission.check_report(report, file)
    submission = lazy.submission.Submission(rows)

    async def send() -> None:
        logging.basicConfig(level=logging.WARNING, format="%(message)s")
        node = lazy.node.Node(loaded, lazy.Settings.from_environment(config=config))
        async with node.running():
            if not unseen:
                await lazy.submission.check_scope(node.ledger, rows)
            with progress_bar("Submitting", len(rows)) as advance:
                await submission.run(node.intake, wait, advance)

    try:
        run(send())
    finally:
        try:
            submission.write(report)
        finally:
            done = _summarise(submission, report, json)
    raise typer.Exit(0 if done else 1)


@app.command()
@spread
def adopt(
    source: Source,
    run_: Rehearsed,
    effect_type: Annotated[
        str | None,
        typer.Option("--type", help="A declared type, or MODULE:FUNCTION for one with @once."),
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    where: Where = None,
) -> None:
    """Record effects that happened before Onceward. A dry run unless you add --execute."""
    by, adoption = run_.signature, lazy.adoption
    model, destination = lazy.effect_types.model_of(effect_type, source.scope, config)
    how = lazy.sheets.Reading(
        **source.how, with_ids=True, where=where or (), most_rows=adoption.MOST_ROWS
    )
    with progress_bar("Checking", None) as advance:
        rows = lazy.sheets.Rows(source.file, model, source.scope, how, "adopted", advance)
    with progress_bar("Adopting" if by else "Comparing", rows.count) as advance:
        report = operate(
            run_.ledger, lambda it: adoption.run(it.ledger, model, destination, rows, by, advance)
        )
    new, known, differs = (report.counts[each] for each in Adoption)
    lines = [f"line {it['line']}: {it['message']}" for it in report.differences[:50]]
    lines += [f"and {differs - 50:,} more"] if differs > 50 else []
    done = f"{new:,} {'adopted' if by else 'to adopt'}"
    lines.append(f"{done}, {known:,} already in the ledger, {differs:,} that are left alone.")
    lines += [] if by else ["Nothing was changed. To do it, add --execute --reason TEXT."]
    counts = {"executed": bool(by), "adopted": new, "known": known, "differs": differs}
    show(run_.json, counts | {"differences": report.differences}, *lines)
    raise typer.Exit(1 if differs else 0)


def _summarise(submission: "lazy.submission.Submission", report: Path, json: bool) -> bool:
    results = submission.results()
    counts = Counter(str(each["outcome"]) for each in results)
    undone = submission.undone()
    lines = [f"line {each['line']}: {each['outcome']}: {each['message']}" for each in undone[:10]]
    tally = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    lines.append(f"{tally}. Each row's outcome is in {report}")
    if counts.keys() & {"pending", "unknown"}:
        lines.append("Unfinished rows go on while a worker runs. Submit the file again to see.")
    show(json, {"counts": dict(counts), "out": str(report), "rows": results}, *lines)
    return not undone
