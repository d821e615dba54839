"""`onceward demo`."""

import asyncio
import dataclasses
import shlex
import tempfile
from contextlib import ExitStack
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.padding import Padding
from rich.table import Table

from onceward.cli.common import Json, err, out, plain, print_json, run
from onceward.core.errors import OncewardError

if TYPE_CHECKING:
    from onceward.contrast.stage import Beat

app = typer.Typer()

PATIENCE = 150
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
    from onceward.contrast.stage import staged

    script = import_module(
        "onceward.contrast." + ("seat" if story is Story.SEAT else f"stories.{story}")
    )

    async def play(folder: Path) -> tuple[list["Beat"], dict[str, Any]]:
        async with staged(folder, (lambda _: None) if json else _show) as stage:
            try:
                return stage.beats, await asyncio.wait_for(script.run(stage), PATIENCE)
            except TimeoutError:
                raise OncewardError("the demo stalled after the last step shown") from None

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onceward-demo-")))
        beats, summary = run(play(folder))
        kept = _keep(folder) if keep else None
    if json:
        print_json({"events": [dataclasses.asdict(beat) for beat in beats], "summary": summary})
    else:
        (_show_ends if story is Story.SEAT else _show_rows)(summary)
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


def _keep(folder: Path) -> str:
    """Put the ledger where commands look, unless one is there. Returns what must precede them."""
    from onceward.service.settings import Settings, variable

    home, prefix = Settings.from_environment().home, ""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (home / "ledger.db").exists() or variable("ONCEWARD_LEDGER"):
        home = Path(tempfile.mkdtemp(prefix="demo-", dir=home))
        prefix = f"ONCEWARD_LEDGER={shlex.quote(f'sqlite:///{home}/ledger.db')} "
    for file in folder.glob("ledger.db*"):
        (home / file.name).write_bytes(file.read_bytes())
    return prefix


def _show(beat: "Beat") -> None:
    if beat.number == 1:
        out.print(f"\n{_ARMS.get(beat.arm, beat.arm)}", style="bold")
    out.print(plain(f"{beat.number:3}  {beat.title}") + plain(f"  ({beat.source})", "dim"))
    out.print(Padding(plain(beat.evidence, "cyan"), (0, 0, 0, 5), expand=False))


def _show_ends(summary: dict[str, Any]) -> None:
    ours, theirs = summary["onceward"], summary["b5"]
    table = Table("Same faults", "Onceward", "B5")
    counts = (str(arm["destination_effects"]) for arm in (ours, theirs))
    table.add_row("Effects at the destination", *counts, style="bold")
    table.add_row("State in the ledger", ours["state"], "no ledger")
    table.add_row("Finding", ours["classification"], "")
    table.add_row("Reworded retry", "stopped" if ours["duplicate_rejected"] else "NOT STOPPED", "")
    out.print()
    out.print(table)


def _show_rows(summary: dict[str, Any]) -> None:
    if "journal" in summary:
        out.print("\nOne run's journal, as JSON Lines (--json has it whole)", style="bold")
        for line in summary["journal"].splitlines():
            out.print(plain(line, "dim"), no_wrap=True, overflow="ellipsis")
    table = Table(*summary["rows"][0])
    for row in summary["rows"]:
        table.add_row(*map(plain, row.values()))
    out.print()
    out.print(table)
