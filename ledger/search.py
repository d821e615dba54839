"""Finding effects. Every query here follows an index, so its cost does not grow with age."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select, union

from onceward.core.record import Record
from onceward.core.states import Attention, State
from onceward.ledger import codec, tables
from onceward.ledger.history import id_prefix

_effect = tables.effects.c


@dataclass(frozen=True)
class Filter:
    text: str | None = None
    """A business id, a destination's id, a reference, or an effect id or its first 8 digits."""
    state: State | None = None
    effect_type: str | None = None
    scope: str | None = None
    destination: str | None = None
    attention: Attention | None = None
    needs_person: bool = False


@dataclass(frozen=True)
class Page:
    records: list[Record]
    cursor: int | None
    """Pass this as `after` for the next page. None on the last."""


def find(
    connection: Connection,
    wanted: Filter,
    *,
    after: int | None = None,
    limit: int = 50,
    oldest_first: bool = False,
) -> Page:
    query = select(_effect.number, _effect.record).where(*conditions(wanted))
    if after is not None:
        query = query.where(_effect.number > after if oldest_first else _effect.number < after)
    order = _effect.number.asc() if oldest_first else _effect.number.desc()
    rows = connection.execute(query.order_by(order).limit(limit + 1)).all()
    records = [codec.decode_record(row.record) for row in rows[:limit]]
    return Page(records, rows[limit - 1].number if len(rows) > limit else None)


def records(connection: Connection, effect_ids: Sequence[str]) -> list[Record]:
    stored = connection.scalars(select(_effect.record).where(_effect.effect_id.in_(effect_ids)))
    return [codec.decode_record(text) for text in stored]


def versions(connection: Connection, effect_ids: Sequence[str]) -> dict[str, int]:
    query = select(_effect.effect_id, _effect.version).where(_effect.effect_id.in_(effect_ids))
    return {row.effect_id: row.version for row in connection.execute(query)}


def count(connection: Connection, wanted: Filter) -> int:
    query = select(func.count()).select_from(tables.effects).where(*conditions(wanted))
    return connection.execute(query).scalar_one()


def conditions(wanted: Filter) -> list[ColumnElement[bool]]:
    equal: list[tuple[ColumnElement[Any], str | None]] = [
        (_effect.state, wanted.state),
        (_effect.effect_type, wanted.effect_type),
        (_effect.scope, wanted.scope),
        (_effect.destination, wanted.destination),
    ]
    # The planner can't know that nearly every effect is committed, of one type and in one scope.
    # So the narrowest filter leads, and a concatenation keeps the others off their indexes.
    found, led = [], bool(_typed(wanted.text or "") or wanted.needs_person or wanted.attention)
    for column, value in equal:
        if value:
            broad = value == State.SETTLED_COMMITTED and any(other for _, other in equal[1:])
            found.append((column + "" if led or broad else column) == _typed(value))
            led = led or not broad
    if wanted.needs_person or wanted.attention:
        # Listed, where "is not null" would let the planner walk the whole table in order.
        kinds = [wanted.attention] if wanted.attention else list(Attention)
        found.append(_effect.attention.in_([kind.value for kind in kinds]))
    if text := _typed(wanted.text or ""):
        numbers = [select(tables.keys.c.effect).where(tables.keys.c.value == text)]
        if prefix := id_prefix(text):
            span = _effect.effect_id.between(prefix.ljust(64, "0"), prefix.ljust(64, "f"))
            numbers.append(select(_effect.number).where(span).correlate(None))
        found.append(_effect.number.in_(union(*numbers)))
    return found


def _typed(text: str) -> str:
    """Spelt as identities are. What the database can't hold is replaced, and matches nothing."""
    storable = str(text).encode(errors="replace").decode().replace("\x00", "\ufffd")
    return unicodedata.normalize("NFC", storable).strip()
