"""Counting the effects that are already in the period of a budget which the ledger did not keep.

It goes a page at a time beside live traffic. Workers share one cursor, so any can finish it.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection, select, tuple_
from sqlmodel import col

from onceward.core import values
from onceward.core.model.effects import EffectType
from onceward.core.model.record import AttemptStatus, Record
from onceward.ledger import definitions, keys, rows, salts, spending, tombstones
from onceward.ledger.codec import Codec, Memo, Needed, is_encoded
from onceward.ledger.database import Database
from onceward.ledger.definitions import Cursor, Definition
from onceward.ledger.spending import Spend, Spending
from onceward.ledger.tables import EffectRow, KeyRow, PayloadRow, SpendRow, TombstoneRow

log = logging.getLogger("onceward.ledger")

PAGE = 200


class _Sent(NamedTuple):
    """One reference of an effect."""

    record: Record
    reference: str
    at: float
    counts: bool
    payload: str | None


def register(database: Database, types: Iterable[EffectType], codec: Codec, memo: Memo) -> None:
    """Returns when each of these types' budgets holds all that was spent in its period."""
    for declared in types:
        ours = definitions.of(declared)
        if not _declare(database, declared.name, ours):
            continue
        # A claim counts itself in the new budgets, unless its transaction is already under way.
        with database.engine.connect() as connection:
            earlier = database.writers(connection)
            while earlier := earlier & database.writers(connection):
                time.sleep(0.01)
        for each in ours:
            while _step(database, declared.name, each, codec, memo):
                memo.decoded.clear()
                time.sleep(0.005)  # SQLite has no queue for its lock, so others need a gap.


def _declare(database: Database, effect_type: str, ours: list[Definition]) -> bool:
    """True if any has effects left to count."""
    with database.writing([definitions.PREFIX + effect_type]) as (connection, _):
        before = definitions.read(connection, effect_type)
        others, kept = {it.name: it for it in before}, []
        for each in ours:
            if (known := others.pop(each.name, None)) is None:
                log.info("%s: counting earlier effects in %s", effect_type, each.budget)
            kept.append(replace(each, cursor=known.cursor) if known else each)
        kept += [it for it in others.values() if it.cursor]  # Another worker waits for these.
        if kept != [*before]:
            definitions.store(connection, database, effect_type, kept)
    return any(it.cursor for it in kept)


def _step(database: Database, effect_type: str, ours: Definition, codec: Codec, memo: Memo) -> bool:
    """Count one page. False if none was left."""

    def cursor_in(kept: Iterable[Definition]) -> Cursor | None:
        return next((it.cursor for it in kept if it.name == ours.name), None)

    with database.engine.connect() as connection:
        if (cursor := cursor_in(definitions.read(connection, effect_type))) is None:
            return False
        page, following = _page(
            connection, effect_type, database.now(connection) - ours.per, cursor
        )
        ids = connection.scalars(
            select(col(EffectRow.effect_id)).where(col(EffectRow.number).in_(page))
        ).all()
    with database.writing([definitions.PREFIX + effect_type, *ids]) as (connection, now):
        if cursor_in(kept := definitions.read(connection, effect_type)) == cursor:
            sent = [it for it in _sent(connection, effect_type, page) if it.at + ours.per > now]
            salt = salts.known(codec, effect_type, salts.read(connection, effect_type))
            if sent and salt is None:
                raise Needed(salt_of=effect_type)
            _count(database, connection, now, ours, _decoded(sent, memo), salt or "")
            moved = [replace(it, cursor=following) if it.name == ours.name else it for it in kept]
            definitions.store(connection, database, effect_type, moved)
    return True


def _page(
    connection: Connection, effect_type: str, start: float, cursor: Cursor
) -> tuple[dict[int, float], Cursor | None]:
    """The numbers of effects that may have been claimed since `start`, each with a time.

    First come recent effects, then recent tombstones, then older ones that were claimed late.
    """
    if cursor.source < 2:
        table = EffectRow if cursor.source == 0 else TombstoneRow
        query = select(col(table.number), col(table.created_at)).where(
            col(table.number) < cursor.number
        )
        if table is EffectRow:
            query = query.where(col(table.effect_type) == effect_type)
        listed = connection.execute(query.order_by(col(table.number).desc()).limit(PAGE)).all()
        # Numbers are only nearly in order of age, so it takes a whole page to end the search.
        page = {number: at for number, at in listed if at > start - keys.LATE}
        if page and len(listed) == PAGE:
            return page, Cursor(cursor.source, listed[-1].number)
        return page, Cursor(cursor.source + 1)
    after = (cursor.key, cursor.number) if cursor.key else (keys.claimed(max(start, 0)), 0)
    late = select(col(KeyRow.value), col(KeyRow.effect)).where(
        tuple_(col(KeyRow.value), col(KeyRow.effect)) > after,
        col(KeyRow.value) <= keys.claimed(10**12 - 1),
    )
    found = connection.execute(
        late.order_by(col(KeyRow.value), col(KeyRow.effect)).limit(PAGE)
    ).all()
    times = ((number, value.removeprefix(keys.CLAIMED)) for value, number in found)
    following = Cursor(2, found[-1].effect, found[-1].value) if len(found) == PAGE else None
    return {number: float(at) for number, at in times if at.isdecimal()}, following


def _sent(connection: Connection, effect_type: str, page: Mapping[int, float]) -> Iterator[_Sent]:
    query = select(*rows.RECORD_COLUMNS).where(col(EffectRow.number).in_(page))
    whole = connection.execute(query.where(col(EffectRow.effect_type) + "" == effect_type)).all()
    read = rows.records(connection, whole)
    records = {row.number: read[row.effect_id] for row in whole if row.effect_id in read}
    pruned = select(*tombstones.COLUMNS).where(
        col(TombstoneRow.number).in_(page), col(TombstoneRow.effect_type) == effect_type
    )
    records |= {row.number: tombstones.record(row) for row in connection.execute(pruned)}
    stored = select(col(PayloadRow.effect), col(PayloadRow.digest), col(PayloadRow.body))
    # A result can be of any size, so only fields are read.
    digests = {it for record in records.values() for it in _digests(record).values()}
    payloads = {
        (number, digest): body
        for number, digest, body in connection.execute(
            stored.where(
                col(PayloadRow.effect).in_(records), (col(PayloadRow.digest) + "").in_(digests)
            )
        )
    }
    for number, record in records.items():
        for reference, at, counts in _claims(record, page[number]):
            payload = payloads.get((number, _digests(record).get(reference, "")))
            yield _Sent(record, reference, at, counts, payload)


def _decoded(sent: list[_Sent], memo: Memo) -> list[_Sent]:
    encoded = {it.payload for it in sent if it.payload and is_encoded(it.payload)}
    if lacking := encoded - memo.decoded.keys():
        raise Needed(decode=[*lacking])
    return [it._replace(payload=memo.decoded.get(it.payload or "", it.payload)) for it in sent]


def _digests(record: Record) -> dict[str, str]:
    return record.earlier | ({record.reference: record.binding.digest} if record.binding else {})


def _claims(record: Record, pruned_at: float) -> Iterator[tuple[str, float, bool]]:
    """Each reference, when it began to count, and whether it still does."""
    for reference in {*record.seen, *(it.reference for it in record.attempts)}:
        made = [it for it in record.attempts if it.reference == reference]
        if standing := [it for it in made if it.status is not AttemptStatus.LOST]:
            yield reference, standing[0].claimed_at, True
        elif made:
            yield reference, made[-1].claimed_at, reference in record.seen
        elif record.pruned or reference != record.reference:  # A tombstone keeps no claim.
            yield reference, pruned_at, True


def _count(
    database: Database,
    connection: Connection,
    now: float,
    kept: Definition,
    sent: list[_Sent],
    salt: str,
) -> None:
    budget, references = kept.budget, {it.reference for it in sent}
    amounts = defaultdict[str, list[Decimal]](list)
    erased = [it.reference for it in sent if it.payload is None]
    query = select(col(SpendRow.reference), col(SpendRow.amount)).where(
        col(SpendRow.reference).in_(erased)
    )
    for reference, amount in connection.execute(query):
        amounts[reference].append(Decimal(amount))
    spends = {}
    for record, reference, at, counts, payload in sent:
        subject, fields = record.subject, kept.fields(payload or "{}")
        if payload:
            key = budget.key(subject, fields, salt)
        else:
            material = record.binding.material if record.binding else {}
            key = budget.erased_key(subject, fields, material)
            fields |= subject.identity
            if budget.sum and budget.sum in material:  # Another budget may still hold it.
                known = {values.fingerprint(it): it for it in amounts[reference]}
                known |= {values.salted(hashed, salt): it for hashed, it in known.items()}
                fields[budget.sum] = known.get(material[budget.sum])
        spends[key, reference] = Spend(budget.takes(fields), at + kept.per, counts)
    budget_keys = {key for key, _ in spends}
    database.lock_more(connection, [spending.PREFIX + key for key in budget_keys])
    spent = Spending(database, connection, now, budget_keys, references)
    for (key, reference), spend in spends.items():
        spent.add(key, reference, spend)
    spent.store()
