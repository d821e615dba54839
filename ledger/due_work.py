"""The effects that the reconciler has to visit."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, select
from sqlmodel import col

from onceward.core.model.record import Record
from onceward.ledger import rows, waiters
from onceward.ledger.tables import EffectRow

# Built once, since building a query costs more than running one of these.
_DUE = (
    select(*rows.RECORD_COLUMNS)
    # The concatenation keeps the planner off the index on type, which may match every row.
    .where(
        (col(EffectRow.effect_type) + "").in_(bindparam("types")),
        col(EffectRow.visit_at) <= bindparam("now"),
    )
    .order_by(col(EffectRow.visit_at))
    .limit(bindparam("most"))
)


def due(connection: Connection, types: Collection[str], now: float, limit: int) -> list[Record]:
    found = connection.execute(_DUE, {"types": [*types], "now": now, "most": limit})
    return list(rows.records(connection, found.all()).values())


def anything_due(connection: Connection, types: Collection[str], now: float) -> bool:
    return bool(due(connection, types, now, 1)) or waiters.any_to_wake(connection)
