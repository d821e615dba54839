"""Records and events as JSON. A record is a cache, stamped with the format that folded it."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, select
from sqlmodel import col

from onceward.core.errors import NewerRelease
from onceward.core.model.events import Entry, Event
from onceward.core.model.fold import fold
from onceward.core.model.record import Record
from onceward.core.model.states import State
from onceward.core.model.stored import FORMAT
from onceward.ledger.tables import EffectRow, EventRow

T = TypeVar("T")

_ENCODER = msgspec.json.Encoder()
_RECORDS = msgspec.json.Decoder(Record)
_EVENTS: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)

RECORD_COLUMNS = (col(EffectRow.number), col(EffectRow.effect_id), col(EffectRow.record))
EVENT_COLUMNS = (
    col(EventRow.effect),
    col(EventRow.version),
    col(EventRow.at),
    col(EventRow.state),
    col(EventRow.body),
)


def encode(value: Record | Event) -> str:
    return _ENCODER.encode(value).decode()


def decode(decoder: "msgspec.json.Decoder[T]", text: str) -> T:
    """For what is no cache. Reading only the part that we know could permit a second send."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise NewerRelease(f"a newer release has written to the ledger ({error})") from None


def current(text: str) -> Record | None:
    """None unless it is of this very format."""
    with suppress(msgspec.ValidationError):
        if (record := _RECORDS.decode(text)).format == FORMAT:
            return record
    return None


def records(connection: Connection, rows: Iterable[Sequence[Any]]) -> dict[str, Record]:
    """From rows of `RECORD_COLUMNS`, by effect id. One of another format is folded again."""
    found, outdated = {}, {}
    for number, effect_id, text in rows:
        record = current(text)
        found[effect_id] = record or Record.blank(effect_id)
        if record is None:
            outdated[number] = effect_id
    for number, history in entries(connection, outdated).items():
        found[outdated[number]] = fold(outdated[number], history)
    return found


def entries(connection: Connection, numbers: Collection[int]) -> dict[int, list[Entry]]:
    """The history of each effect."""
    found: dict[int, list[Entry]] = {number: [] for number in numbers}
    if numbers:
        query = select(*EVENT_COLUMNS).where(col(EventRow.effect).in_(numbers))
        for row in connection.execute(query.order_by(col(EventRow.effect), col(EventRow.version))):
            found[row.effect].append(entry(row.version, row.at, row.state, row.body))
    return found


def entry(version: int, at: float, state: str | None, body: str) -> Entry:
    return Entry(version, at, State(state) if state else None, decode(_EVENTS, body))
