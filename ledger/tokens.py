"""Named tokens. Only a hash of each is kept."""

import math
import secrets

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection
from sqlmodel import insert, select, update

from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Signature
from onceward.core.model.principals import Principal, maker_of
from onceward.core.values import digest
from onceward.ledger import rows
from onceward.ledger.database import Database
from onceward.ledger.tables import TokenRow, load

_DECODER = msgspec.json.Decoder(Principal)


def create(database: Database, principal: Principal, life: float | None) -> tuple[str, Principal]:
    secret = f"owt_{secrets.token_urlsafe(32)}"
    with database.writing([f"token:{principal.name}"]) as (connection, now):
        if _find(connection, TokenRow.name == principal.name):
            # Not even a revoked one's: timelines would no longer say who did what.
            raise ActionRefused(
                f"A token has been named {principal.name} before. Choose another name."
            )
        principal = replace(principal, made_at=now, expires_at=life and now + life)
        row = insert(TokenRow).values(
            name=principal.name, digest=digest(secret), body=_text(principal)
        )
        connection.execute(row)
    return secret, principal


def revoke(database: Database, name: str, by: Signature) -> Principal:
    with database.writing([f"token:{name}"]) as (connection, _):
        if (principal := _find(connection, TokenRow.name == name)) is None:
            raise ActionRefused(f"No token is named {name}.")
        principal = replace(principal, revoked=principal.revoked or by)
        connection.execute(update(TokenRow).filter_by(name=name).values(body=_text(principal)))
    return principal


def listed(connection: Connection) -> list[Principal]:
    return [_principal(each) for each in load(connection, select(TokenRow).order_by(TokenRow.name))]


def holding(connection: Connection, database: Database, secret: str) -> Principal | None:
    return _valid(connection, database, _find(connection, TokenRow.digest == digest(secret)))


def named(connection: Connection, database: Database, name: str) -> Principal | None:
    return _valid(connection, database, _find(connection, TokenRow.name == name))


def _valid(
    connection: Connection, database: Database, principal: Principal | None
) -> Principal | None:
    """One that another token made ends with its maker."""
    if (
        not principal
        or principal.revoked
        or database.now(connection) >= (principal.expires_at or math.inf)
    ):
        return None
    maker = maker_of(principal.name or "")
    return principal if maker == principal.name or named(connection, database, maker) else None


def _find(connection: Connection, condition: ColumnElement[bool] | bool) -> Principal | None:
    found = load(connection, select(TokenRow).where(condition))
    return _principal(found[0]) if found else None


def _principal(row: TokenRow) -> Principal:
    return rows.decode(_DECODER, row.body)


def _text(principal: Principal) -> str:
    return msgspec.json.encode(principal).decode()
