"""`onceward bench`."""

from typing import Annotated, Any

import typer

from onceward.cli.common import Json, app, err, run, show, table


@app.command()
def bench(
    quick: Annotated[
        bool, typer.Option("--quick", help="Smaller, and about five minutes.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(help="A ratio's or a cost's key. Repeatable.")
    ] = None,
    json: Json = False,
) -> None:
    """Measure effects a second against unprotected baselines, and what safety costs."""
    from onceward.contrast.bench import suite

    report = run(suite.run(quick, only or [], err.print))
    rows = []
    for key, comparison in report["comparisons"].items():
        rows.append(_row(key, comparison))
        rows += [_row(name, other) for name, other in comparison.get("beside", {}).items()]
    ratios = table(("key", "ours, a second", "baseline, a second", "ratio", "target"), rows)
    costs = [f"{name}: {figure}" for name, figure in report["costs"].items()]
    show(json, report, *([ratios] if rows else []), *costs)


def _row(name: str, comparison: dict[str, Any]) -> list[object]:
    spreads = [comparison[side] for side in ("ours", "baseline", "ratio")]
    figures = [f"{each['median']} ({each['least']} to {each['most']})" for each in spreads]
    return [name, *figures, comparison.get("target")]
