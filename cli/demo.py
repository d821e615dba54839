"""`onceward demo`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.padding import Padding
from rich.table import Table

from onceward.cli.common import Json, app, err, out, plain, print_json, run, table

if TYPE_CHECKING:
    from onceward.contrast.stage import Step

_ARMS = {"onceward": "Onceward", "b5": "B5: plain Temporal, a stable operation id, the key sent"}


class Story(StrEnum):
    SEAT = "seat"
    REFUND = "refund"
    KEYS = "keys"
    APPROVAL = "approval"
    UNKNOWN = "unknown"


@app.command()
def demo(
    story: Annotated[Story, typer.Argument()] = Story.SEAT,
    json: Json = False,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the ledger to inspect.")] = False,
) -> None:
    """Lose a reply and kill a worker, with Onceward and without. The others feature an agent."""
    from onceward.contrast.demos import play

    steps: list[Step] = []
    summary, kept = run(play(story, steps.append if json else _show, keep))
    if json:
        print_json({"events": [vars(step) for step in steps], "summary": summary})
    else:
        if story is Story.SEAT:
            _show_ends(summary)
        else:
            _show_rows(summary)
        holds = summary["contrast_holds"]
        verdict = f"The contrast {'holds' if holds else 'FAILED'}."
        out.print(verdict, style="green" if holds else "red")
    if kept is not None:
        seat = summary.get("onceward")
        look = f"{kept}onceward " + (f"inspect {seat['effect_id'][:12]}" if seat else "list")
        (err if json else out).print(
            "\n  ".join(["\nThe ledger is kept. To read it:", look, f"{kept}onceward console"]),
            soft_wrap=True,
        )
    raise typer.Exit(0 if summary["contrast_holds"] else 1)


def _show(step: "Step") -> None:
    if step.number == 1:
        out.print(f"\n{_ARMS.get(step.arm, step.arm)}", style="bold")
    out.print(plain(f"{step.number:3}  {step.title}") + plain(f"  ({step.source})", "dim"))
    out.print(Padding(plain(step.evidence, "cyan"), (0, 0, 0, 5), expand=False))


def _show_ends(summary: dict[str, Any]) -> None:
    ours = summary["onceward"]
    ends = Table("Same faults", "Onceward", "B5")
    counts = (str(summary[arm]["destination_effects"]) for arm in _ARMS)
    ends.add_row("Effects at the destination", *counts, style="bold")
    ends.add_row("State in the ledger", ours["state"], "no ledger")
    ends.add_row("Finding", ours["classification"], "")
    ends.add_row("Reworded retry", "stopped" if ours["duplicate_rejected"] else "NOT STOPPED", "")
    out.print()
    out.print(ends)


def _show_rows(summary: dict[str, Any]) -> None:
    if "journal" in summary:
        out.print("\nOne run's journal, as JSON Lines (--json has it whole)", style="bold")
        for line in summary["journal"].splitlines():
            out.print(plain(line, "dim"), no_wrap=True, overflow="ellipsis")
    out.print()
    out.print(table(summary["rows"][0], (row.values() for row in summary["rows"])))
