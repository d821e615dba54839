"""Pruned effects as rows. Each reads as a history of one event."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, select
from sqlmodel import col

from onceward.core.model import events
from onceward.core.model.events import Entry
from onceward.core.model.fold import apply
from onceward.core.model.identity import subject_of
from onceward.core.model.record import Record
from onceward.core.model.states import State
from onceward.core.model.tombstones import Tombstone
from onceward.ledger import rows
from onceward.ledger.tables import TombstoneRow

COLUMN_NAMES = ("number", "effect_type", "scope", "destination", "created_at", "body")
COLUMNS = tuple(col(getattr(TombstoneRow, name)) for name in COLUMN_NAMES)
_DIGITS = 15
_DECODER = msgspec.json.Decoder(Tombstone)


def is_tombstone(row: Sequence[Any]) -> bool:
    """Among rows of these columns and of a whole record's."""
    return len(row) == len(COLUMNS)


def short(effect_id: str, filler: str = "0") -> int:
    return int(effect_id[:_DIGITS].ljust(_DIGITS, filler), 16)


def starting(prefix: str) -> ColumnElement[bool]:
    """Past 15 digits, it is for the caller to compare the rest."""
    return col(TombstoneRow.short).between(short(prefix), short(prefix, "f"))


def row_of(number: int, record: Record, tombstone: Tombstone) -> dict[str, Any]:
    subject, state = record.subject, record.state
    return {
        "number": number,
        "short": short(record.effect_id),
        "effect_type": subject.effect_type,
        "scope": subject.scope,
        "destination": record.destination,
        "created_at": record.created_at,
        "state": None if state is State.SETTLED_COMMITTED else str(state),
        "body": msgspec.json.encode(tombstone).decode(),
    }


def read(row: Sequence[Any]) -> tuple[Record, Entry]:
    """From a row of `COLUMNS`."""
    _, effect_type, scope, destination, created_at, body = row
    tombstone = rows.decode(_DECODER, body)
    event = events.Pruned(
        subject_of(effect_type, scope, tombstone.identity), destination, tombstone
    )
    record = Record.blank(event.subject.effect_id)
    state = apply(record, event, created_at)
    return record, Entry(record.version, created_at, state, event)


def record(row: Sequence[Any]) -> Record:
    return read(row)[0]


def named(listed: Iterable[Sequence[Any]], effect_ids: Collection[str]) -> dict[str, Sequence[Any]]:
    """Those rows that are of these effects, by id. This needs only their first field."""
    found = {}
    for row in listed:
        identity = msgspec.json.decode(row[5])[0]
        if (effect_id := subject_of(row[1], row[2], identity).effect_id) in effect_ids:
            found[effect_id] = row
    return found


def of(connection: Connection, effect_ids: Collection[str]) -> dict[str, Sequence[Any]]:
    shorts = [short(each) for each in effect_ids if is_id(each)]
    return named(
        connection.execute(select(*COLUMNS).where(col(TombstoneRow.short).in_(shorts))), effect_ids
    )


def is_id(text: str) -> bool:
    return len(text) == 64 and not text.strip("0123456789abcdef")
