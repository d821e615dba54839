"""Storing operators' controls."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection
from sqlmodel import col, insert, select, update

from onceward.core.model.callers import Signature
from onceward.core.model.controls import Control, ControlKind, Target
from onceward.ledger import tables
from onceward.ledger.database import Database
from onceward.ledger.tables import ControlRow

_COLUMNS = ("kind", "target", "name", "placed_by", "placed_reason", "placed_at", "lifted_at")
_LIVE = f"""
    SELECT {", ".join(_COLUMNS)} FROM onceward_controls
    WHERE (lifted_at IS NULL OR kind = 'restore')
"""
BEARING = f"""
    {_LIVE} AND target IN ('all', 'type', 'scope', 'destination') UNION ALL
    {_LIVE} AND target IN ('effect', 'grant', 'branch') AND name {{wanted}}
"""


def _control(row: Sequence[Any]) -> Control:
    kind, target, name, by, reason, at, lifted_at = row
    return Control(ControlKind(kind), Target(target), name, Signature(by, reason), at, lifted_at)


def bearing(
    connection: Connection, database: Database, names: Sequence[str] = ()
) -> dict[tuple[Target, str], list[Control]]:
    """The broad controls, which are few, and those on the named effects, grants and branches."""
    found: dict[tuple[Target, str], list[Control]] = {}
    for control in map(_control, database.select(connection, BEARING, names)):
        found.setdefault((control.target, control.name), []).append(control)
    return found


def place(
    database: Database, kind: ControlKind, target: Target, name: str, by: Signature
) -> Control:
    with database.writing() as (connection, now):
        return record(connection, Control(kind, target, name, by, now))


def record(connection: Connection, control: Control, lifted: Signature | None = None) -> Control:
    row = ControlRow(
        kind=control.kind.value,
        target=control.target.value,
        name=control.name,
        placed_by=control.signature.by,
        placed_reason=control.signature.reason,
        placed_at=control.at,
        lifted_at=control.lifted_at,
        lifted_by=lifted.by if lifted else None,
        lifted_reason=lifted.reason if lifted else None,
    )
    connection.execute(insert(ControlRow).values(row.model_dump(exclude_none=True)))
    return control


def lift(database: Database, kind: ControlKind, target: Target, name: str, by: Signature) -> bool:
    """False if no such control was in force."""
    with database.writing() as (connection, now):
        lifted = connection.execute(
            update(ControlRow)
            .filter_by(kind=kind.value, target=target.value, name=name, lifted_at=None)
            .values(lifted_at=now, lifted_by=by.by, lifted_reason=by.reason)
        )
        return lifted.rowcount > 0


def in_force(connection: Connection, limit: int = 1000) -> list[Control]:
    """The broad controls first, then the newest of those on single effects, grants and branches."""
    narrow = col(ControlRow.target).in_(
        [Target.EFFECT.value, Target.GRANT.value, Target.BRANCH.value]
    )
    query = (
        select(ControlRow).filter_by(lifted_at=None).order_by(narrow, col(ControlRow.number).desc())
    )
    found = tables.load(connection, query.limit(limit))
    return [_control(attrgetter(*_COLUMNS)(row)) for row in found]
