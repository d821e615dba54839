"""Settling effects in doubt from a provider's statement."""

from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import Where, app, out, plain, show, spread
from onceward.cli.operating import Filters, Rehearsed, operate

SHOWN = 10
_COVERS = "The file covers only effects"


@app.command()
@spread
def settle(
    file: Annotated[Path, typer.Argument(help="The provider's export, as CSV.")],
    destination: Annotated[str, typer.Option(metavar="NAME", help="Whose export it is.")],
    options: Rehearsed,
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
    report = operate(
        options.ledger, lambda operator: lazy.settlement.settle(operator, rows, covered, signature)
    )
    run = {"destination": destination, "executed": options.execute, "unmatched": unmatched}
    show(options.json, run | vars(report), *(f"No row has --where {it}" for it in unmatched))
    if not options.json:
        _print(report, options.execute)
    futile = where and set(where) == set(unmatched)
    raise typer.Exit(1 if report.refused or report.twice or report.differing or futile else 0)


def _print(report: "lazy.settlement.Report", executed: bool) -> None:
    out.print(f"{report.rows:,} rows. {report.agreed:,} effects already agree with them.")
    out.print(f"{'Marked' if executed else 'To mark'} done: {len(report.settled):,}")
    _print_some([] if executed else report.settled)
    for title, items in (
        ("In the file, but not marked done", report.refused),
        ("In the file more than once", report.twice),
        ("In the file, against what the ledger says", report.differing),
        ("In the file, and unknown to the ledger", report.unknown),
        ("In doubt or done, and not in the file", report.missing),
    ):
        if items:
            out.print(f"{title}: {len(items):,}")
            _print_some(items)
    if report.missing:
        out.print("A file never proves absence, so those that it lacks are left as they are.")
    if report.settled and not executed:
        out.print("Nothing was changed. To do it, add --execute --reason TEXT.")


def _print_some(items: "list[lazy.settlement.Item]") -> None:
    for item in items[:SHOWN]:
        parts = (
            item.lines and f"line {', '.join(map(str, item.lines[:SHOWN]))}",
            item.effect_id and item.effect_id[:12],
            ", ".join((item.identity or {}).values()),
            not item.lines and item.state,
            item.reference,
            ", ".join(item.destination_ids[:SHOWN]),
            item.message,
        )
        out.print(plain("  " + "  ".join(str(part) for part in parts if part)), soft_wrap=True)
    if len(items) > SHOWN:
        out.print(f"  and {len(items) - SHOWN:,} more, which --json lists", style="dim")
