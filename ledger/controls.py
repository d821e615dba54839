"""Storing operators' standing orders."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, select, update

from onceward.core.callers import Signature
from onceward.core.controls import Control, Order, Target
from onceward.ledger import tables
from onceward.ledger.database import Database

CONTROL_COLUMNS = "kind, target, name, placed_by, placed_reason, placed_at, lifted_at"


def control_from(row: Sequence[Any]) -> Control:
    order, target, name, by, reason, at, lifted_at = row
    return Control(Order(order), Target(target), name, Signature(by, reason), at, lifted_at)


def place(database: Database, order: Order, target: Target, name: str, by: Signature) -> Control:
    with database.writing() as (connection, now):
        connection.execute(
            tables.controls.insert().values(
                kind=order.value,
                target=target.value,
                name=name,
                placed_at=now,
                placed_by=by.by,
                placed_reason=by.reason,
            )
        )
    return Control(order, target, name, by, now)


def lift(database: Database, order: Order, target: Target, name: str, by: Signature) -> bool:
    """False if no such order was in force."""
    row = tables.controls.c
    with database.writing() as (connection, now):
        lifted = connection.execute(
            update(tables.controls)
            .where(row.kind == order.value, row.target == target.value, row.name == name)
            .where(row.lifted_at.is_(None))
            .values(lifted_at=now, lifted_by=by.by, lifted_reason=by.reason)
        )
        return lifted.rowcount > 0


def in_force(connection: Connection, limit: int = 1000) -> list[Control]:
    """The broad orders first, then the newest of those on single effects, grants and branches."""
    row = tables.controls.c
    narrow = row.target.in_([Target.EFFECT.value, Target.GRANT.value, Target.BRANCH.value])
    query = select(*row[*CONTROL_COLUMNS.split(", ")]).where(row.lifted_at.is_(None))
    found = connection.execute(query.order_by(narrow, row.number.desc()).limit(limit))
    return [control_from(each) for each in found]
