"""What the commands share. Heavy imports go through `lazy`, or stay inside a command."""

import asyncio
import gc
import inspect
import itertools
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from onceward.core import values

T = TypeVar("T")

app = typer.Typer()
# In a pipe nothing is folded, so that grep finds whole words.
_WIDTH = None if sys.stdout.isatty() or "COLUMNS" in os.environ else 240
out = Console(markup=False, highlight=False, emoji=False, width=_WIDTH)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigFile = Annotated[Path, typer.Option("--config", help="The configuration file.")]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=VALUE", help="Take only such rows, as done. Repeatable."),
]
DEFAULT_CONFIG = Path("onceward.toml")


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Let commands share options: a parameter that is a dataclass stands for its fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(groups[name]).parameters for name in groups}

    @wraps(command)
    def gathered(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in members[name]})
        command(**given)

    flat = [each for name in own for each in members.get(name, {name: own[name]}).values()]
    gathered.__annotations__ = {each.name: each.annotation for each in flat}
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    gathered.__signature__ = signature  # type: ignore[attr-defined]
    return gathered


def plain(value: object, style: str = "") -> Text:
    """Anybody's text, with nothing left in it that a terminal would obey."""
    return Text("" if value is None else values.printable(str(value)), style)


def print_json(value: object) -> None:
    print(values.printable_json(msgspec.json.format(values.dumps(value), indent=2)))


def show(json: bool, document: object, *parts: str | Text | Table) -> None:
    """Print the document if JSON was asked for, and otherwise the parts."""
    if json:
        print_json(document)
    for part in () if json else parts:
        out.print(plain(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def and_more(lines: Sequence[str], total: int) -> list[str]:
    """The first lines of a list, and how many were left out."""
    more = total - len(lines)
    return [*lines, f"  and {more:,} more"] if more > 0 else [*lines]


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    made = Table(*headers)
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return made


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Gives the function that advances it. With no terminal, it prints a line now and then."""
    from rich.progress import MofNCompleteColumn, Progress

    columns, counter = (*Progress.get_default_columns(), MofNCompleteColumn()), itertools.count(1)
    with Progress(*columns, console=err, disable=not err.is_terminal) as bar:
        task = bar.add_task(label, total=total)

        def advance() -> None:
            bar.advance(task)
            if next(counter) % 10_000 == 0 and not err.is_terminal:
                err.print(
                    f"{label}: {bar.tasks[0].completed:,.0f}" + (f" of {total:,}" if total else "")
                )

        yield advance


def _forward_temporals_log() -> None:
    """Its core would write to standard output, ahead of our JSON or amid MCP's messages."""
    from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig

    forwarding = LogForwardingConfig(logging.getLogger("onceward.temporal"))
    telemetry = TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding))
    with suppress(RuntimeError):  # A module that the configuration imports has chosen its own.
        Runtime.set_default(Runtime(telemetry=telemetry))


def run(work: Coroutine[Any, Any, T], *, temporal: bool = True) -> T:
    """Run to the end. Ctrl-C, SIGTERM and a closed terminal all unwind it in order."""
    if temporal:
        _forward_temporals_log()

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
