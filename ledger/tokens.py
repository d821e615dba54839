"""Named tokens. Only a hash of each is kept."""

import math
import secrets

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection
from sqlmodel import insert, select, update

from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Signature
from onceward.core.model.holders import Holder, maker_of
from onceward.core.values import digest
from onceward.ledger import rows
from onceward.ledger.database import Database
from onceward.ledger.tables import TokenRow, load

_DECODER = msgspec.json.Decoder(Holder)


def create(database: Database, holder: Holder, life: float | None) -> tuple[str, Holder]:
    secret = f"owt_{secrets.token_urlsafe(32)}"
    with database.writing([f"token:{holder.name}"]) as (connection, now):
        if _find(connection, TokenRow.name == holder.name):
            # Not even a revoked one's: timelines would no longer say who did what.
            raise ActionRefused(
                f"A token has been named {holder.name} before. Choose another name."
            )
        holder = replace(holder, made_at=now, expires_at=life and now + life)
        row = insert(TokenRow).values(name=holder.name, digest=digest(secret), body=_text(holder))
        connection.execute(row)
    return secret, holder


def revoke(database: Database, name: str, by: Signature) -> Holder:
    with database.writing([f"token:{name}"]) as (connection, _):
        if (holder := _find(connection, TokenRow.name == name)) is None:
            raise ActionRefused(f"No token is named {name}.")
        holder = replace(holder, revoked=holder.revoked or by)
        connection.execute(update(TokenRow).filter_by(name=name).values(body=_text(holder)))
    return holder


def listed(connection: Connection) -> list[Holder]:
    return [_holder(each) for each in load(connection, select(TokenRow).order_by(TokenRow.name))]


def holding(connection: Connection, database: Database, secret: str) -> Holder | None:
    return _valid(connection, database, _find(connection, TokenRow.digest == digest(secret)))


def named(connection: Connection, database: Database, name: str) -> Holder | None:
    return _valid(connection, database, _find(connection, TokenRow.name == name))


def _valid(connection: Connection, database: Database, holder: Holder | None) -> Holder | None:
    """One that another token made ends with its maker."""
    if not holder or holder.revoked or database.now(connection) >= (holder.expires_at or math.inf):
        return None
    maker = maker_of(holder.name or "")
    return holder if maker == holder.name or named(connection, database, maker) else None


def _find(connection: Connection, condition: ColumnElement[bool] | bool) -> Holder | None:
    found = load(connection, select(TokenRow).where(condition))
    return _holder(found[0]) if found else None


def _holder(row: TokenRow) -> Holder:
    return rows.decode(_DECODER, row.body)


def _text(holder: Holder) -> str:
    return msgspec.json.encode(holder).decode()
