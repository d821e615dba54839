"""Records and events as JSON. A record is folded from its events, or read from a snapshot."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, bindparam, select
from sqlmodel import col

from onceward.core.errors import NewerRelease
from onceward.core.model.events import Entry, Event
from onceward.core.model.fold import fold
from onceward.core.model.record import Record
from onceward.core.model.states import State
from onceward.core.model.stored import FORMAT, Frozen
from onceward.ledger.database import AT_ONCE
from onceward.ledger.tables import EffectRow, EventRow

T = TypeVar("T")

SHORT_HISTORY = 8
"""Up to this many events, a snapshot would take more room than they do, and save little time."""


class Outline(Frozen, frozen=True, array_like=True):
    """What an effect's row has in place of a snapshot."""

    material: dict[str, str] | None = None
    """For `accept` to tell a conflict by, since the application's role can't read events."""
    claim: str | None = None
    """The token of the claim that ends its history, whose holder has the record already."""


_ENCODER = msgspec.json.Encoder()
_RECORDS = msgspec.json.Decoder(Record)
_EVENTS: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)
_OUTLINES = msgspec.json.Decoder(Outline)
_ANY_SNAPSHOT, _SNAPSHOT = "{", f'{{"format":{FORMAT},'

RECORD_COLUMNS = (
    col(EffectRow.number),
    col(EffectRow.effect_id),
    col(EffectRow.version),
    col(EffectRow.record),
)
_EFFECT, _VERSION = col(EventRow.effect), col(EventRow.version)
EVENT_COLUMNS = (_EFFECT, _VERSION, col(EventRow.at), col(EventRow.state), col(EventRow.body))
_HISTORIES = (
    select(*EVENT_COLUMNS).where(_EFFECT.in_(bindparam("numbers"))).order_by(_EFFECT, _VERSION)
)


def encode(value: Record | Event) -> str:
    return _ENCODER.encode(value).decode()


def decode(decoder: "msgspec.json.Decoder[T]", text: str) -> T:
    """For what is no cache. Reading only the part that we know could permit a second send."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise NewerRelease(f"a newer release has written to the ledger ({error})") from None


def stored_form(record: Record, claim: str | None) -> str:
    """What the `record` column holds. `claim` is the token of the last event, if that is one."""
    if record.version > SHORT_HISTORY:
        return encode(record)
    material = record.binding.material if record.binding else None
    return _ENCODER.encode(Outline(material, claim)).decode()


def is_outdated(text: str) -> bool:
    return text.startswith(_ANY_SNAPSHOT) and not text.startswith(_SNAPSHOT)


def snapshot(text: str) -> Record | None:
    """None unless it is one, and of this very format."""
    if text.startswith(_SNAPSHOT):
        with suppress(msgspec.ValidationError):
            return _RECORDS.decode(text)
    return None


def outline(text: str) -> Outline:
    if text.startswith(_ANY_SNAPSHOT):
        binding = msgspec.json.decode(text).get("binding")  # The same in every format.
        return Outline(binding and binding["material"])
    return _OUTLINES.decode(text)


def records(connection: Connection, rows: Iterable[Sequence[Any]]) -> dict[str, Record]:
    """From rows of `RECORD_COLUMNS`, by effect id, each at the version of its row.

    One that has been pruned since its row was read is left out.
    """
    listed = [(row, snapshot(row[3])) for row in rows]
    histories = entries(connection, [row[0] for row, record in listed if not record])
    found = {}
    for (number, effect_id, version, _), record in listed:
        if record:
            found[effect_id] = record
        elif history := histories[number]:
            found[effect_id] = fold(
                effect_id, [it for it in history if it.version <= version] or history
            )
    return found


def entries(connection: Connection, numbers: Collection[int]) -> dict[int, list[Entry]]:
    """The history of each effect."""
    found: dict[int, list[Entry]] = {number: [] for number in numbers}
    wanted = [*numbers]
    for start in range(0, len(wanted), AT_ONCE):
        listed = connection.execute(_HISTORIES, {"numbers": wanted[start : start + AT_ONCE]}).all()
        for number, version, at, state, body in listed:
            found[number].append(entry(version, at, state, body))
    return found


def entry(version: int, at: float, state: str | None, body: str) -> Entry:
    return Entry(version, at, State(state) if state else None, decode(_EVENTS, body))
