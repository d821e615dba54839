"""Submitting a file of effects, and adopting a file of those that have happened."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import (
    DEFAULT_CONFIG,
    ConfigFile,
    Json,
    Where,
    and_more,
    app,
    progress_bar,
    run,
    show,
    spread,
)
from onceward.cli.operator import CodecEndpoint, DryRunOptions, operate
from onceward.core.model.effects import type_of
from onceward.core.protocol.adoption import Adoption
from onceward.operations.files.cells import DecimalMark


@dataclass(frozen=True)
class Source:
    file: Annotated[Path, typer.Argument(help="CSV or JSON Lines, with one effect to a row.")]
    scope: Annotated[str, typer.Option(help="The scope of every effect.")]
    decimal_mark: Annotated[DecimalMark | None, typer.Option(help="How a CSV writes amounts.")] = (
        None
    )
    ignore_column: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Repeatable.")
    ] = None
    encoding: Annotated[str, typer.Option(help="If not UTF-8 or UTF-16, such as cp1252.")] = ""

    @property
    def read_options(self) -> "lazy.effects.ReadOptions":
        return lazy.effects.ReadOptions(self.encoding, self.decimal_mark, self.ignore_column or ())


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
    codec_endpoint: CodecEndpoint = None,
) -> None:
    """Check every row of a file, then perform each once. Safe to run twice."""
    loaded = lazy.config.load(config)
    model, file = loaded.model(effect_type), source.file
    rows = list(lazy.effects.EffectRows(file, model, source.scope, source.read_options))
    lazy.Routes(loaded.routes)[type_of(model).name].account(rows[0].intent.subject.scope)
    if dry_run:
        sums = lazy.effects.sums(model, rows)
        totals = [f"Total of {field}: {total}" for field, total in sums.items()]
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
    options: DryRunOptions,
    effect_type: Annotated[
        str | None,
        typer.Option("--type", help="A declared type, or MODULE:FUNCTION for one with @once."),
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    where: Where = None,
) -> None:
    """Record effects that happened before Onceward. A dry run unless you add --execute."""
    by, adoption = options.signature, lazy.adoption
    model, route = lazy.effect_types.model_of(effect_type, source.scope, config)
    read_options = replace(
        source.read_options, happened=True, where=where or (), max_rows=adoption.MAX_ROWS
    )
    with progress_bar("Checking", None) as advance:
        rows = lazy.effects.EffectRows(source.file, model, source.scope, read_options, advance)
    with progress_bar("Adopting" if by else "Comparing", rows.count) as advance:
        report = operate(
            options.ledger,
            lambda operator: adoption.run(operator.ledger, model, route, rows, by, advance),
        )
    new, known, differs = (report.counts[verdict] for verdict in Adoption)
    differences = [asdict(difference) for difference in report.differences]
    options.report(
        {"adopted": new, "known": known, "differs": differs, "differences": differences},
        *and_more([f"line {it.line}: {it.message}" for it in report.differences[:50]], differs),
        f"{new:,} {'adopted' if by else 'to adopt'}, {known:,} already in the ledger, "
        f"{differs:,} that are left alone.",
    )
    raise typer.Exit(1 if differs else 0)


def _summarise(submission: "lazy.submission.Submission", report: Path, json: bool) -> bool:
    results = submission.results()
    counts = Counter(str(each["outcome"]) for each in results)
    not_done = submission.not_done()
    lines = [f"line {each['line']}: {each['outcome']}: {each['message']}" for each in not_done[:10]]
    tally = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    lines.append(f"{tally}. Each row's outcome is in {report}")
    if counts.keys() & {"pending", "unknown"}:
        lines.append("Unfinished rows go on while a worker runs. Submit the file again to see.")
    show(json, {"counts": dict(counts), "out": str(report), "rows": results}, *lines)
    return not not_done
