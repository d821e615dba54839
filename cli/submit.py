"""Submitting a file of effects."""

import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onceward.cli.common import DEFAULT_CONFIG, ConfigFile, Json, err, out, plain, print_json, run
from onceward.core import values
from onceward.core.errors import ConfigError
from onceward.service.sheet_cells import Mark

if TYPE_CHECKING:
    from onceward.service.config import Config
    from onceward.service.sheets import Row
    from onceward.service.submission import Submission

app = typer.Typer()

DONE = ("committed", "duplicate")


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="CSV or JSON Lines, with one effect to a row.")],
    scope: Annotated[str, typer.Option(help="The scope of every effect.")],
    effect_type: Annotated[
        str | None, typer.Option("--type", help="The effect type, if several are declared.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    report: Annotated[
        Path | None, typer.Option("--out", help="For the outcomes, in place of FILE.outcomes.csv.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and send nothing.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for a row's outcome.")] = 120,
    decimal_mark: Annotated[Mark | None, typer.Option(help="How a CSV writes amounts.")] = None,
    ignore_column: Annotated[
        list[str] | None, typer.Option(help="A column to leave out. Repeatable.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="The file's encoding.")] = "utf-8-sig",
    json: Json = False,
) -> None:
    """Check every row of a file, then perform each once. Safe to run twice."""
    from onceward.core.effects import type_of
    from onceward.service import sheets
    from onceward.service.config import load

    loaded = load(config)
    models = {type_of(model).name: model for model in loaded.routes}
    if effect_type is None and len(models) == 1:
        (effect_type,) = models
    if effect_type is None or effect_type not in models:
        raise ConfigError(f"--type: name one of {', '.join(models)}")
    model, ignored = models[effect_type], ignore_column or ()
    rows = sheets.read(file, model, scope, encoding=encoding, mark=decimal_mark, ignored=ignored)
    if dry_run:
        _preview(rows, type_of(model).decimals, json)
        return

    from onceward.service.submission import Submission, check_report

    report = report or file.with_name(f"{file.name}.outcomes.csv")
    check_report(report, file)
    submission = Submission(rows)
    try:
        run(_send(submission, loaded, wait))
    finally:
        try:
            submission.write(report)
        finally:
            done = _summarise(submission, report, json)
    raise typer.Exit(0 if done else 1)


def _preview(rows: list["Row"], decimals: frozenset[str], json: bool) -> None:
    effects: list[dict[str, Any]] = [
        {
            "effect_id": row.intent.subject.effect_id,
            "type": row.intent.subject.effect_type,
            "scope": row.intent.subject.scope,
            "fields": values.loads(row.intent.payload),
        }
        for row in rows
    ]
    if json:
        print_json({"effects": effects})
        return
    out.print(plain(f"Valid rows: {len(rows):,}. Nothing was sent."))
    for field in sorted(decimals):
        amounts = (each["fields"].get(field) for each in effects)
        total = sum(each for each in amounts if each and not isinstance(each, list | dict | str))
        out.print(plain(f"Total of {field}: {total}"))


async def _send(submission: "Submission", config: "Config", wait: float) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    from onceward.service.node import Node
    from onceward.service.settings import Settings

    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    node = Node(config, Settings.from_environment())
    async with node.running():
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=err) as bar:
            task = bar.add_task("Submitting", total=len(submission.rows))
            await submission.run(node.intake, wait, lambda: bar.advance(task))


def _summarise(submission: "Submission", report: Path, json: bool) -> bool:
    results = submission.results()
    counts = Counter(str(each["outcome"]) for each in results)
    undone = [each for each in results if each["outcome"] not in DONE]
    if json:
        print_json({"counts": dict(counts), "out": str(report), "rows": results})
        return not undone
    lines = [f"line {each['line']}: {each['outcome']}: {each['message']}" for each in undone[:10]]
    tally = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    lines.append(f"{tally}. Each row's outcome is in {report}")
    if counts.keys() & {"pending", "unknown"}:
        lines.append("Unfinished rows go on while a worker runs. Submit the file again to see.")
    for line in lines:
        out.print(plain(line), soft_wrap=True)
    return not undone
