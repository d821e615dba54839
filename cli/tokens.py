"""Named tokens."""

import getpass
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import Json, app, show, spread, table
from onceward.cli.operator import Bind, DecisionOptions, LedgerUrl, bound, operate
from onceward.core.model.declaration import seconds
from onceward.core.model.principals import Principal

group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="tokens")


@group.callback()
def _tokens() -> None:
    """Create, list and revoke named tokens."""


@group.command()
def create(
    name: str,
    scope: Annotated[
        list[str] | None, typer.Option(help="Only these scopes; * is any text. Repeatable.")
    ] = None,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="Only these types. Repeatable.")
    ] = None,
    operator: Annotated[bool, typer.Option("--operator", help="It may decide, too.")] = False,
    bind: Bind = None,
    expires_in: Annotated[str | None, typer.Option(help='Such as "1h" or "90d".')] = None,
    ledger: LedgerUrl = None,
    json: Json = False,
) -> None:
    """Make a token, and print it this once. The ledger keeps only its hash."""
    life = None if expires_in is None else seconds("--expires-in", expires_in)
    limits = ((*(scope or ()),), (*(types or ()),), bound(bind))
    wanted = Principal(name, operator, *limits, made_by=getpass.getuser())
    secret, made = operate(ledger, lambda it: lazy.named_tokens.create(it, wanted, life))
    show(json, {"token": secret, **lazy.views.token(made)}, secret)


@group.command("list")
def list_tokens(ledger: LedgerUrl = None, json: Json = False) -> None:
    """List them, without their secrets."""
    found = [*map(lazy.views.token, operate(ledger, lazy.named_tokens.list_all))]
    rows = [
        (
            it["name"],
            "operator" if it["operator"] else "caller",
            *(", ".join(it[limit]) or "all" for limit in ("scopes", "types")),
            "revoked" if it["revoked"] else it["expires_at"],
        )
        for it in found
    ]
    show(json, {"tokens": found}, table(("name", "role", "scopes", "types", "ends"), rows))


@group.command()
@spread
def revoke(name: str, signed: DecisionOptions) -> None:
    """End a token, and those that it made. What it has already asked for goes on."""
    revoked = operate(
        signed.ledger, lambda it: lazy.named_tokens.revoke(it, name, signed.signature)
    )
    show(signed.json, lazy.views.token(revoked), "Revoked.")
