"""The types, scopes and destinations that the ledger has heard of."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select
from sqlalchemy.orm import Mapped
from sqlmodel import col

from onceward.core.model.controls import Target
from onceward.ledger import facts, schema
from onceward.ledger.database import Database
from onceward.ledger.tables import EffectRow, FactRow, TombstoneRow

_DECLARED = "declared destination "
# There may be a scope for each customer.
_MOST = 5000


def declare(database: Database, destinations: Collection[str]) -> None:
    with database.engine.connect() as connection:
        new = sorted({*destinations} - _declared(connection, Target.DESTINATION))
    if new:
        with database.writing() as (connection, _):
            rows = [{"name": _DECLARED + name, "value": ""} for name in new]
            database.insert(connection, FactRow, rows, "ON CONFLICT DO NOTHING")


def known(connection: Connection, target: Target, name: str) -> bool:
    if name in _declared(connection, target):
        return True
    # Tombstones come last, having no index on these.
    columns = () if target is Target.TYPE else _columns(target)
    return any(connection.scalar(select(it).where(it == name).limit(1)) for it in columns)


def some(connection: Connection, target: Target) -> set[str]:
    """All of them, unless there are thousands."""
    found = _declared(connection, target)
    if target is Target.TYPE:
        return found
    # One step in the index for each name, where DISTINCT would read every effect.
    column, pruned = _columns(target)
    steps = select(func.min(column).label("name")).cte(recursive=True)
    following = select(func.min(column)).where(column > steps.c.name).scalar_subquery()
    steps = steps.union_all(select(following).where(steps.c.name.is_not(None)))
    for query in (select(steps), select(pruned).distinct()):
        found.update(filter(None, connection.scalars(query.limit(_MOST))))
    return found


def _columns(target: Target) -> tuple[Mapped[str], Mapped[str]]:
    if target is Target.SCOPE:
        return col(EffectRow.scope), col(TombstoneRow.scope)
    return col(EffectRow.destination), col(TombstoneRow.destination)


def _declared(connection: Connection, target: Target) -> set[str]:
    if target is Target.TYPE:
        return set(schema.identities(connection))
    rows = facts.starting(connection, _DECLARED) if target is Target.DESTINATION else {}
    return {name.removeprefix(_DECLARED) for name in rows}
