"""The alerts that are still to be delivered.

Each is written by the commit that makes an effect need a person, in whichever process, so no crash
loses one. It goes when it is delivered, or when the effect needs nobody any more.
"""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from sqlalchemy import Connection, bindparam, select
from sqlmodel import col

from onceward.core.model.alerts import Alert, alert_of
from onceward.core.model.record import Record
from onceward.ledger import facts, search
from onceward.ledger.database import Database
from onceward.ledger.tables import FactRow

LEASE = 60.0
"""An alert that is taken and not delivered is due again after this, times its tries."""
LONGEST_LEASE = 300.0

_NAME, _VALUE = col(FactRow.name), col(FactRow.value)
_DUE = (
    select(_NAME)
    .where(_NAME.between(bindparam("first"), bindparam("last")), bindparam("before") > _VALUE)
    .order_by(_VALUE)
    .limit(bindparam("most"))
)


class Channel(StrEnum):
    """Apart, so that a worker with no callback uses up no call. A stored format."""

    LOG = "to log "
    CALLBACK = "to call "


class _Pending(NamedTuple):
    due_at: int
    tries: int
    version: int
    """The effect's, when it came to need a person."""

    @classmethod
    def read(cls, text: str) -> Self:
        return cls(*map(int, text.split()))

    def __str__(self) -> str:
        return f"{self.due_at:012} {self.tries} {self.version}"  # As text, they sort by time.


class Lease(NamedTuple):
    alert: Alert
    name: str
    value: str


def note(database: Database, connection: Connection, changed: Sequence[Record]) -> None:
    """In the transaction that has changed why, or whether, these need a person."""
    named = [(channel + it.effect_id, it) for it in changed for channel in Channel]
    if over := [name for name, it in named if not it.attention]:
        facts.remove(connection, *over)
    if new := [_row(name, _Pending(0, 0, it.version)) for name, it in named if it.attention]:
        database.insert(connection, FactRow, new, facts.REPLACING)


def take(database: Database, channel: Channel, most: int, but: Collection[str] = ()) -> list[Lease]:
    """Those that are due, but for some effects'. No other process gets them for a while."""
    with database.engine.connect() as connection:
        bounds = {"first": channel + "0" * 64, "last": channel + "f" * 64}
        before = f"{int(database.now(connection)) + 1:012}"
        names = connection.scalars(_DUE, {**bounds, "before": before, "most": most + len(but)})
        ids = [id_ for name in names if (id_ := name.removeprefix(channel)) not in but][:most]
    if not ids:
        return []
    # The effects' own locks, under which `note` writes too.
    with database.writing(ids) as (connection, now):
        query = select(_NAME, _VALUE).where(_NAME.in_([channel + id_ for id_ in ids]))
        records, leases = {it.effect_id: it for it in search.records(connection, ids)}, []
        for name, value in connection.execute(query).all():
            pending, record = _Pending.read(value), records.get(name.removeprefix(channel))
            if not (record and record.attention):
                facts.remove(connection, name)
            elif pending.due_at <= now:
                tries = pending.tries + 1
                until = int(now + min(LEASE * tries, LONGEST_LEASE))
                alert = alert_of(record, record.attention, pending.version)
                leases.append(Lease(alert, name, str(_Pending(until, tries, pending.version))))
        if rows := [_row(it.name, it.value) for it in leases]:
            database.insert(connection, FactRow, rows, facts.REPLACING)
        return leases


def delivered(database: Database, leases: Sequence[Lease]) -> None:
    """A newer alert for the same effect stays."""
    with database.writing(it.alert.effect_id for it in leases) as (connection, _):
        for it in leases:
            stored = facts.get(connection, it.name)
            if stored and _Pending.read(stored).version == _Pending.read(it.value).version:
                facts.remove(connection, it.name)


def _row(name: str, value: object) -> dict[str, str]:
    return {"name": name, "value": str(value)}
