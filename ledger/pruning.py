"""Replacing settled effects with their stubs, a few in each transaction."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, delete, select

from onceward.core.model.record import Record
from onceward.core.protocol import pruning, sight
from onceward.ledger import rows, stubs, tables, witnesses
from onceward.ledger.database import Database

_effect = tables.effects.c


@dataclass(frozen=True)
class Found:
    ready: dict[int, Record]
    """By row number."""
    kept: int
    """Old enough, and still needed."""
    after: int | None


def find(connection: Connection, before: float, now: float, after: int, limit: int) -> Found:
    query = select(*rows.RECORD_COLUMNS, _effect.created_at, _effect.visit_at)
    page = connection.execute(
        query.where(_effect.number > after).order_by(_effect.number).limit(limit)
    ).all()
    old = [row for row in page if row.created_at <= before]
    idle = [row[:3] for row in old if row.visit_at is None]
    records = rows.records(connection, idle)
    ready = {
        number: record
        for number, effect_id, _ in idle
        if (record := records[effect_id])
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
    spend = tables.spends.c
    budgeted = {it.reference: number for number, it in ready.items()}
    query = select(spend.reference).where(spend.reference.in_(budgeted), spend.until > now)
    return {budgeted[each] for each in connection.scalars(query)} if budgeted else set()


def _witnessing(connection: Connection, ready: Mapping[int, Record]) -> set[int]:
    places = {
        (witnesses.place(it.destination, sends.account), it.subject.effect_type)
        for it in ready.values()
        if (sends := it.witness)
    }
    newest = (
        select(_effect.number)
        .order_by(_effect.witness_at.desc(), _effect.number.desc())
        .limit(sight.WITNESSES)
    )
    return {
        number
        for where, effect_type in places
        for number in connection.scalars(
            newest.where(_effect.witness == where, _effect.effect_type + "" == effect_type)
        )
    }


def prune(database: Database, ready: Mapping[int, Record]) -> int:
    """Any that has changed since it was found is left whole."""
    with database.writing(it.effect_id for it in ready.values()) as (connection, _):
        query = select(_effect.number, _effect.version).where(_effect.number.in_(ready))
        same = [
            number
            for number, version in connection.execute(query)
            if ready[number].version == version
        ]
        made = [stubs.row_of(it, ready[it], pruning.stub_of(ready[it])) for it in same]
        # The stub must give the id back, or a repeat would look new.
        whole = stubs.named(
            ([row[it.name] for it in stubs.COLUMNS] for row in made),
            {it.effect_id for it in ready.values()},
        )
        numbers = {row[0] for row in whole.values()}
        if numbers:
            database.insert(
                connection, tables.stubs, [row for row in made if row["number"] in numbers]
            )
        for table, column in (
            (tables.events, "effect"),
            (tables.payloads, "effect"),
            (tables.effects, "number"),
        ):
            connection.execute(delete(table).where(table.c[column].in_(numbers)))
        connection.execute(delete(tables.waiters).where(tables.waiters.c.effect_id.in_(whole)))
    return len(numbers)
