"""Replacing settled effects with their tombstones, a few in each transaction."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, delete, select
from sqlmodel import col

from onceward.core.model.record import Record
from onceward.core.protocol import pruning, sight_checks
from onceward.ledger import rows, tombstones, witnesses
from onceward.ledger.database import Database
from onceward.ledger.tables import (
    EffectRow,
    EventRow,
    PayloadRow,
    SpendRow,
    TombstoneRow,
    WaiterRow,
)


@dataclass(frozen=True)
class Found:
    ready: dict[int, Record]
    """By row number."""
    kept: int
    """Old enough, and still needed."""
    after: int | None


def find(connection: Connection, before: float, now: float, after: int, limit: int) -> Found:
    query = select(*rows.RECORD_COLUMNS, col(EffectRow.created_at), col(EffectRow.visit_at))
    page = connection.execute(
        query.where(col(EffectRow.number) > after).order_by(col(EffectRow.number)).limit(limit)
    ).all()
    old = [row for row in page if row.created_at <= before]
    idle = [row[:4] for row in old if row.visit_at is None]
    records = rows.records(connection, idle)
    ready = {
        number: record
        for number, effect_id, *_ in idle
        if (record := records.get(effect_id))
        and record.updated_at <= before
        and pruning.prunable(record)
    }
    needed = _counting(connection, ready, now) | _witnessing(connection, ready)
    ready = {number: record for number, record in ready.items() if number not in needed}
    # Rows are numbered in order of age, but for those that were pruned before and have come back.
    return Found(
        ready, len(old) - len(ready), page[-1].number if old and len(page) == limit else None
    )


def _counting(connection: Connection, ready: Mapping[int, Record], now: float) -> set[int]:
    budgeted = {it.reference: number for number, it in ready.items()}
    query = select(col(SpendRow.reference)).where(
        col(SpendRow.reference).in_(budgeted), col(SpendRow.until) > now
    )
    return {budgeted[each] for each in connection.scalars(query)} if budgeted else set()


def _witnessing(connection: Connection, ready: Mapping[int, Record]) -> set[int]:
    places = {
        (witnesses.place(it.destination, sends.account), it.subject.effect_type)
        for it in ready.values()
        if (sends := it.witness)
    }
    newest = (
        select(col(EffectRow.number))
        .order_by(col(EffectRow.witness_at).desc(), col(EffectRow.number).desc())
        .limit(sight_checks.WITNESSES)
    )
    return {
        number
        for where, effect_type in places
        for number in connection.scalars(
            newest.where(
                col(EffectRow.witness) == where, col(EffectRow.effect_type) + "" == effect_type
            )
        )
    }


def prune(database: Database, ready: Mapping[int, Record]) -> int:
    """Any that has changed since it was found is left whole."""
    with database.writing(it.effect_id for it in ready.values()) as (connection, _):
        query = select(col(EffectRow.number), col(EffectRow.version)).where(
            col(EffectRow.number).in_(ready)
        )
        same = [
            number
            for number, version in connection.execute(query)
            if ready[number].version == version
        ]
        made = [tombstones.row_of(it, ready[it], pruning.tombstone_of(ready[it])) for it in same]
        # The tombstone must give the id back, or a repeat would look new.
        whole = tombstones.named(
            ([row[name] for name in tombstones.COLUMN_NAMES] for row in made),
            {it.effect_id for it in ready.values()},
        )
        numbers = {row[0] for row in whole.values()}
        if numbers:
            database.insert(
                connection, TombstoneRow, [row for row in made if row["number"] in numbers]
            )
        connection.execute(delete(EventRow).where(col(EventRow.effect).in_(numbers)))
        connection.execute(delete(PayloadRow).where(col(PayloadRow.effect).in_(numbers)))
        connection.execute(delete(EffectRow).where(col(EffectRow.number).in_(numbers)))
        connection.execute(delete(WaiterRow).where(col(WaiterRow.effect_id).in_(whole)))
    return len(numbers)
