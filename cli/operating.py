"""What the operator's commands share."""

import getpass
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from onceward.cli.common import run
from onceward.core.callers import Signature, sign

if TYPE_CHECKING:
    from temporalio.client import Client

    from onceward.service.operator import Operator

T = TypeVar("T")

Reason = Annotated[str, typer.Option(help="Why. It is kept in the ledger.")]
By = Annotated[str | None, typer.Option(help="Your name. By default, your login.")]


def signed(by: str | None, reason: str) -> Signature:
    return sign(getpass.getuser() if by is None else by, reason)


def operate(
    ledger: str | None, action: Callable[["Operator"], Awaitable[T]], config: Path | None = None
) -> T:
    """Act on the ledger directly, so that it works with the service and Temporal down."""
    from onceward.activities.routes import Routes
    from onceward.service import cluster
    from onceward.service.config import load
    from onceward.service.operator import Operator
    from onceward.service.settings import Settings

    settings = Settings.from_environment(ledger)
    routes = Routes(load(config).routes) if config else None
    client: Client | None = None

    async def temporal() -> "Client | None":
        nonlocal client
        client = client or await cluster.connect(cluster.existing(settings.home))
        return client

    async def main() -> T:
        async with settings.existing_ledger() as opened:
            return await action(Operator(opened, temporal, settings.task_queue, routes))

    return run(main())
