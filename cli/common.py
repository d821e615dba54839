"""What the commands share. Heavy imports stay inside commands, so that `--help` is quick."""

import asyncio
import gc
import signal
from collections.abc import Coroutine, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onceward.core import values
from onceward.core.printable import printable, printable_json

T = TypeVar("T")

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LedgerUrl = Annotated[
    str | None, typer.Option("--ledger", help="The ledger's address, in place of ONCEWARD_LEDGER.")
]
ConfigFile = Annotated[Path, typer.Option("--config", help="The configuration file.")]
DEFAULT_CONFIG = Path("onceward.toml")
EffectId = Annotated[str, typer.Argument(help="An effect id, its first 8 digits, or a reference.")]


def plain(value: object, style: str = "") -> Text:
    """Anybody's text, with nothing left in it that a terminal would obey."""
    return Text("" if value is None else printable(str(value)), style)


def print_json(value: object) -> None:
    print(printable_json(msgspec.json.format(values.dumps(value), indent=2)))


def print_checks(checks: Iterable[tuple[str, str, str]]) -> None:
    """Each is a grade, a name and a detail."""
    table = Table(box=None, show_header=False, pad_edge=False)
    for grade, name, detail in checks:
        colour = {"ok": "green", "failed": "red"}.get(grade, "yellow")
        table.add_row(plain(grade, colour), plain(name, "bold"), plain(detail))
    table.columns[2].overflow = "fold"
    out.print(table)


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run to the end. Ctrl-C, SIGTERM and a closed terminal all unwind it in order."""

    # What has been imported lives for good, so the collector need not keep walking it.
    gc.freeze()
    gc.set_threshold(10_000)

    async def main() -> T:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return asyncio.run(main())
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise typer.Exit(130) from None
