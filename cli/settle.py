"""Settling effects in doubt from a provider's statement."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import Where, and_more, app, progress_bar, spread
from onceward.cli.operator import DryRunOptions, Filters, operate

SHOWN = 10
_COVERS = "The file covers only effects"


@app.command()
@spread
def settle(
    file: Annotated[Path, typer.Argument(help="The provider's export, as CSV.")],
    destination: Annotated[str, typer.Option(metavar="NAME", help="Whose export it is.")],
    options: DryRunOptions,
    reference_column: Annotated[
        str, typer.Option(metavar="HEADING", help="The column of Onceward's references.")
    ] = "reference",
    id_column: Annotated[
        str | None,
        typer.Option(metavar="HEADING", help="The provider's ids. By default, destination_id."),
    ] = None,
    where: Where = None,
    encoding: Annotated[str, typer.Option(help="If not UTF-8 or UTF-16, such as cp1252.")] = "",
    scope: Annotated[str | None, typer.Option(help=f"{_COVERS} in this scope.")] = None,
    since: Annotated[str | None, typer.Option(help=f"{_COVERS} first seen from then.")] = None,
    until: Annotated[str | None, typer.Option(help=f"{_COVERS} first seen before then.")] = None,
) -> None:
    """Mark done what a provider's export shows. A dry run unless you add --execute."""
    signature = options.signature
    covered = Filters(scope=scope, destination=destination, since=since, until=until).wanted
    rows, unmatched = lazy.statement.read(file, encoding, reference_column, id_column, where or ())
    with progress_bar("Marking done" if signature else "Comparing", None) as advance:
        report = operate(
            options.ledger,
            lambda operator: lazy.settlement.settle(operator, rows, covered, signature, advance),
        )
    options.report(
        {"destination": destination, "unmatched": unmatched, **vars(report)},
        *(f"No row has --where {condition}" for condition in unmatched),
        *_describe(report, options.execute),
    )
    chose_nothing = where and set(where) == set(unmatched)
    failed = report.refused or report.twice or report.differing or chose_nothing
    raise typer.Exit(1 if failed else 0)


def _describe(report: "lazy.settlement.Report", executed: bool) -> Iterator[str]:
    yield f"{report.rows:,} rows. {report.agreed:,} effects already agree with them."
    yield f"{'Marked' if executed else 'To mark'} done: {len(report.settled):,}"
    if not executed:
        yield from _listed(report.settled)
    for title, items in (
        ("In the file, but not marked done", report.refused),
        ("In the file more than once", report.twice),
        ("In the file, against what the ledger says", report.differing),
        ("In the file, and unknown to the ledger", report.unknown),
        ("In doubt or done, and not in the file", report.missing),
    ):
        if items:
            yield f"{title}: {len(items):,}"
            yield from _listed(items)
    if report.missing:
        yield "A file never proves absence, so those that it lacks are left as they are."


def _listed(items: "list[lazy.settlement.Item]") -> list[str]:
    return and_more([_line(item) for item in items[:SHOWN]], len(items))


def _line(item: "lazy.settlement.Item") -> str:
    parts = (
        item.lines and f"line {', '.join(map(str, item.lines[:SHOWN]))}",
        item.effect_id and item.effect_id[:12],
        ", ".join((item.identity or {}).values()),
        not item.lines and item.state,
        item.reference,
        ", ".join(item.destination_ids[:SHOWN]),
        item.message,
    )
    return "  " + "  ".join(str(part) for part in parts if part)
