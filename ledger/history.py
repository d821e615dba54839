"""Reading one effect's evidence."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select

from onceward.core.errors import UnknownEffect
from onceward.core.events import Entry
from onceward.core.fold import fold
from onceward.core.identity import REFERENCE
from onceward.core.record import Record
from onceward.core.states import State
from onceward.ledger import codec, tables

_effect, _event, _payload = tables.effects.c, tables.events.c, tables.payloads.c


@dataclass(frozen=True)
class History:
    record: Record
    entries: list[Entry]
    payloads: dict[str, str]
    """Fields and results, by digest. Empty once erased."""


def history(connection: Connection, effect_id: str) -> History | None:
    number = connection.scalar(select(_effect.number).where(_effect.effect_id == effect_id))
    if number is None:
        return None
    rows = connection.execute(
        select(tables.events).where(_event.effect == number).order_by(_event.version)
    )
    entries = [entry_from(row) for row in rows]
    payloads = connection.execute(
        select(_payload.digest, _payload.body).where(_payload.effect == number)
    )
    # Folded afresh, so that the record and the events agree even while others write.
    return History(fold(effect_id, entries), entries, {row.digest: row.body for row in payloads})


def entry_from(row: Row[*tuple[Any, ...]]) -> Entry:
    return Entry(row.version, row.at, row.state and State(row.state), codec.decode_event(row.body))


def drifted(connection: Connection, limit: int | None) -> tuple[int, list[str]]:
    """How many of the newest effects were checked, and those whose row differs from their fold."""
    checked, wrong = 0, []
    query = select(tables.effects).order_by(_effect.number.desc())
    page = query.limit(500)
    while (limit is None or checked < limit) and (rows := connection.execute(page).all()):
        entries: dict[int, list[Entry]] = {row.number: [] for row in rows}
        events = select(tables.events).where(_event.effect.in_(entries)).order_by(_event.version)
        for event in connection.execute(events):
            entries[event.effect].append(entry_from(event))
        # An effect that moved on between the two reads is compared as it stood at the first.
        current = select(_effect.number, _effect.version).where(_effect.number.in_(entries))
        versions = {row.number: row.version for row in connection.execute(current)}
        for row in rows:
            folded = fold(row.effect_id, entries[row.number][: row.version])
            behind = len(entries[row.number]) > versions[row.number]
            if behind or folded != codec.decode_record(row.record) or folded.state != row.state:
                wrong.append(row.effect_id)
        checked += len(rows)
        page = query.where(_effect.number < rows[-1].number).limit(500)
    return checked, wrong


def id_prefix(text: str) -> str | None:
    """The start of an effect id, from an id, at least 8 digits of one, or a reference."""
    text = text.strip().lower().rstrip(".…")
    if reference := REFERENCE.fullmatch(text):
        return reference[1]
    return text if 8 <= len(text) <= 64 and not text.strip("0123456789abcdef") else None


def ids_starting(connection: Connection, prefix: str) -> list[str]:
    between = _effect.effect_id.between(prefix.ljust(64, "0"), prefix.ljust(64, "f"))
    return list(connection.scalars(select(_effect.effect_id).where(between).limit(2)))


def resolve(connection: Connection, text: str) -> History:
    """The one effect that an id, the start of an id, or a reference names."""
    prefix = id_prefix(text)
    found = ids_starting(connection, prefix) if prefix else []
    named = history(connection, found[0]) if len(found) == 1 else None
    if named is None:
        problem = "several effects have an id that starts with" if found else "no effect has the id"
        raise UnknownEffect(f"{problem} {text[:80]!r}")
    return named
