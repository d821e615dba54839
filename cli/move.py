"""Moving the ledger to another database."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import Json, app, err, show
from onceward.cli.operator import LedgerUrl
from onceward.core.errors import ActionRefused, ConfigError

if TYPE_CHECKING:
    from onceward.ledger.database import Database


@app.command()
def move(
    to: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="ONCEWARD_MOVE_TO", help="The new database's address."),
    ] = None,
    to_schema: Annotated[
        str, typer.Option(metavar="NAME", help="Its PostgreSQL schema, if not `onceward`.")
    ] = "",
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Give up an unfinished move, and keep the old ledger.")
    ] = False,
    target_lost: Annotated[
        bool,
        typer.Option("--target-lost", help="With --cancel: the new database is gone for good."),
    ] = False,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """Copy the ledger to another database, check the copy, and retire the old one."""
    if target_lost and not cancel:
        raise ConfigError("--target-lost goes with --cancel")
    with lazy.move.connected(lazy.Settings.from_environment(ledger).ledger) as source:
        if cancel:
            _cancel(source, target_lost, json)
        elif to and to.strip():
            with lazy.move.connected(to, to_schema) as target:
                _move(source, target, json)
        else:
            raise ConfigError("give the new database's address in --to or ONCEWARD_MOVE_TO")


def _move(source: "Database", target: "Database", json: bool) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=err, disable=not err.is_terminal) as bar:

        def begin(label: str, total: int) -> Callable[[int], None]:
            return partial(bar.advance, bar.add_task(label, total=total))

        try:
            copied = lazy.move.move(source, target, begin)
        except KeyboardInterrupt:
            raise ActionRefused(
                "interrupted, and the ledger may send nothing until you run `onceward move` again "
                "or `onceward move --cancel`"
            ) from None
    where = lazy.move.address(target)
    done = f"The ledger has already been moved to {where}."
    if copied is not None:
        done = f"Moved the ledger to {where}: {copied:,} rows, copied and compared."
    given = "that address and schema" if target.schema else "that address"
    then = f"Give every process {given}, and start them. The old ledger can only be read."
    show(json, {"to": where, "rows": copied}, done, then)


def _cancel(source: "Database", target_lost: bool, json: bool) -> None:
    cancelled = lazy.move.cancel(source, target_lost)
    match cancelled:
        case lazy.move.Cancelled.NOTHING:
            said = "No move is under way."
        case lazy.move.Cancelled.UNFINISHED:
            said = "The move is cancelled, and this ledger can be used again."
        case lazy.move.Cancelled.LOST:
            said = (
                "This ledger knows nothing of what was sent since the move, so it has a new id and "
                "a restore is declared. Run `onceward switch-ledger` for each task queue."
            )
    show(json, {"cancelled": cancelled}, said)
