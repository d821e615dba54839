"""What the reconciler has to visit, and when its jobs last ran."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, select, update

from onceward.core.record import Record
from onceward.ledger import codec, tables
from onceward.ledger.database import Database

_effect = tables.effects.c

RECONCILER = "reconciler"


# The concatenation keeps the planner off the index on type, which may match every row.
_OURS = (_effect.effect_type + "").in_(bindparam("types", expanding=True))
_DUE = (
    select(_effect.record)
    .where(_effect.check_at <= bindparam("now"), _OURS)
    .order_by(_effect.check_at)
    .limit(bindparam("limit"))
)
_POSTPONE = (
    update(tables.effects)
    .where(_effect.effect_id == bindparam("id"), _effect.version == bindparam("seen"))
    .values(check_at=bindparam("at"))
)


def due(connection: Connection, types: Collection[str], now: float, limit: int) -> list[Record]:
    stored = connection.scalars(_DUE, {"types": types, "now": now, "limit": limit})
    return [codec.decode_record(text) for text in stored]


def postpone(database: Database, visits: Sequence[tuple[Record, float | None]]) -> None:
    """Set each next visit so many seconds ahead, unless the effect has changed since."""
    with database.writing(record.effect_id for record, _ in visits) as (connection, now):
        for record, delay in visits:
            at = None if delay is None else now + delay
            connection.execute(
                _POSTPONE, {"id": record.effect_id, "seen": record.version, "at": at}
            )


def mark(database: Database, name: str) -> None:
    with database.writing() as (connection, now):
        suffix = "ON CONFLICT (name) DO UPDATE SET at = excluded.at"
        database.insert(connection, tables.marks, [{"name": name, "at": now}], suffix)


def marks(connection: Connection) -> dict[str, float]:
    return {row.name: row.at for row in connection.execute(select(tables.marks))}
