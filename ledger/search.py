"""Finding effects. Queries follow an index, but for near ids and a filter on time alone."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    exists,
    false,
    func,
    or_,
    select,
    union,
)
from sqlalchemy.orm import Mapped
from sqlmodel import col

from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.core.model.identity import REFERENCE
from onceward.core.model.origins import Origin, needs_entries, origin_of
from onceward.core.model.principals import ANYONE, Principal
from onceward.core.model.record import Record
from onceward.core.model.states import OPEN, Attention, State
from onceward.ledger import keys, rows, tombstones
from onceward.ledger.database import AT_ONCE
from onceward.ledger.tables import EffectRow, KeyRow, PayloadRow, TombstoneRow

NEAR = 10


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
    since: float | None = None
    """First seen at this time or later."""
    until: float | None = None
    """First seen before this time."""
    within: Principal = ANYONE
    workflow_id: str | None = None
    or_workflow: bool = False
    """`text` may be a workflow's id too, as when a person searches."""


def instant(name: str, text: str | None) -> float | None:
    """A filter's time, from ISO 8601. With no offset it is UTC, as every time shown is."""
    if not (text := (text or "").strip()):
        return None
    try:
        at = datetime.fromisoformat(text.removesuffix(" UTC"))
        return at.replace(tzinfo=at.tzinfo or UTC).timestamp()
    except ValueError:
        raise InvalidEffect(name, "must be a time such as 2026-03-01 or 2026-03-01T14:30") from None


@dataclass(frozen=True)
class Page:
    records: list[Record]
    cursor: int | None
    """Pass this as `after` for the next page. None on the last."""
    near: list[str] = field(default_factory=list)
    """Ids that resemble one that matched nothing. Only `look` gives them."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """By effect id. Only `look` gives them."""


def find(
    connection: Connection,
    wanted: Filter,
    *,
    after: int | None = None,
    limit: int = 50,
    oldest_first: bool = False,
) -> Page:
    found = matching(connection, wanted, after, limit + 1, oldest_first)
    cursor = found[limit - 1].number if len(found) > limit else None
    return Page(_read(connection, found[:limit]), cursor)


def matching(
    connection: Connection, wanted: Filter, after: int | None, limit: int, oldest_first: bool
) -> list[Row[Any]]:
    """Rows of whole effects and of tombstones, in the one order of their numbers."""
    found: list[Row[Any]] = []
    for columns, tests in (
        (rows.RECORD_COLUMNS, conditions(wanted)),
        (tombstones.COLUMNS, tombstone_conditions(wanted)),
    ):
        number = columns[0]
        query = select(*columns).where(*tests).order_by(number if oldest_first else number.desc())
        if after is not None:
            query = query.where(number > after if oldest_first else number < after)
        if len(found) == limit:  # No tombstone past this page can be on it.
            query = query.where(
                number < found[-1].number if oldest_first else number > found[-1].number
            )
        found += connection.execute(query.limit(limit))
    # One that is pruned between the two reads is in both.
    once = {row.number: row for row in found}
    return [once[number] for number in sorted(once, reverse=not oldest_first)[:limit]]


def _read(connection: Connection, found: Sequence[Sequence[Any]]) -> list[Record]:
    listed = [row for row in found if not tombstones.is_tombstone(row)]
    whole = rows.records(connection, listed)
    if gone := [row[1] for row in listed if row[1] not in whole]:  # Pruned meanwhile.
        whole |= {id_: tombstones.record(it) for id_, it in tombstones.of(connection, gone).items()}
    return [
        tombstones.record(row) if tombstones.is_tombstone(row) else whole[row[1]] for row in found
    ]


def look(
    connection: Connection, wanted: Filter, *, after: int | None = None, limit: int = 50
) -> Page:
    """`find` for a person, who may have typed only part of an id, or in another case."""
    page = find(connection, wanted, after=after, limit=limit)
    if not page.records and after is None:
        return replace(page, near=_near(connection, wanted))
    return replace(page, origins=_origins(connection, page.records))


def _origins(connection: Connection, of: Sequence[Record]) -> dict[str, Origin]:
    query = select(col(EffectRow.effect_id), col(EffectRow.number)).where(
        col(EffectRow.effect_id).in_([it.effect_id for it in of if needs_entries(it)])
    )
    numbers: dict[str, int] = dict(connection.execute(query).all())
    entries = rows.entries(connection, [*numbers.values()])
    told = {effect_id: entries[number] for effect_id, number in numbers.items()}
    return {it.effect_id: origin_of(it, told.get(it.effect_id, ())) for it in of}


def _near(connection: Connection, wanted: Filter) -> list[str]:
    """This scans the keys. The shortest come first, as they have least besides what was typed."""
    words = re.findall(r"\d+|[^\W\d_]+", _typed(wanted.text or "")[: values.MAX_NAME])
    if not words:
        return []
    pattern = f"%{'%'.join(words)}%"
    # SQLite folds only the case of ASCII.
    cases = {pattern} if pattern.isascii() else {pattern.lower(), pattern.upper(), pattern.title()}
    cases.add(pattern)
    alike: list[ColumnElement[bool]] = [col(KeyRow.value).ilike(each) for each in cases]
    if len(words) <= 3:  # "order 1005" for 1005.
        alike.append(col(KeyRow.value).in_([word for word in words if word.isdecimal()]))
    ours = (col(KeyRow.value).startswith(it) for it in keys.INTERNAL)
    flows = [col(KeyRow.value).ilike(keys.WORKFLOW + each) for each in cases if wanted.or_workflow]
    query = select(col(KeyRow.value)).where(or_(*alike), or_(~or_(*ours), *flows))
    if others := conditions(rest := replace(wanted, text=None)):
        whole = exists().where(col(EffectRow.number) == col(KeyRow.effect), *others)
        pruned = exists().where(
            col(TombstoneRow.number) == col(KeyRow.effect), *tombstone_conditions(rest)
        )
        query = query.where(whole | pruned)
    query = query.group_by(col(KeyRow.value)).order_by(
        func.length(col(KeyRow.value)), col(KeyRow.value)
    )
    found = connection.scalars(query.limit(NEAR))
    return list(dict.fromkeys(value.removeprefix(keys.WORKFLOW) for value in found))


def claimants(
    connection: Connection, destination: str, ids: Collection[str]
) -> dict[str, list[Record]]:
    """The effects that have the object with each id, or had it until it was reversed."""
    found: dict[str, list[Record]] = {}
    wanted = list(ids)
    for table, columns in ((EffectRow, rows.RECORD_COLUMNS), (TombstoneRow, tombstones.COLUMNS)):
        query = select(*columns, col(KeyRow.value)).where(col(table.number) == col(KeyRow.effect))
        query = query.where(col(table.destination) + "" == _typed(destination))
        for start in range(0, len(wanted), AT_ONCE):
            listed = connection.execute(
                query.where(col(KeyRow.value).in_(wanted[start : start + AT_ONCE]))
            ).all()
            for row, record in zip(
                listed, _read(connection, [it[:-1] for it in listed]), strict=True
            ):
                # A reversal takes an id that an operator typed out of the record. Its key stays.
                others = (*record.subject.identity.values(), *record.stamps.values())
                if row.value in record.object_ids or row.value not in others:
                    found.setdefault(row.value, []).append(record)
    return found


def fields(connection: Connection, of: Sequence[Record]) -> dict[str, str]:
    """As stored, by effect id. They are read by digest, so they are those of the versions given."""
    bound = {record.effect_id: record.binding.digest for record in of if record.binding}
    query = select(col(EffectRow.effect_id), col(PayloadRow.digest), col(PayloadRow.body))
    query = query.where(
        col(PayloadRow.effect) == col(EffectRow.number), col(EffectRow.effect_id).in_(bound)
    )
    stored = connection.execute(query)
    return {id_: body for id_, digest, body in stored if bound[id_] == digest}


def records(connection: Connection, effect_ids: Sequence[str]) -> list[Record]:
    query = select(*rows.RECORD_COLUMNS).where(col(EffectRow.effect_id).in_(effect_ids))
    found: list[Sequence[Any]] = [*connection.execute(query)]
    if absent := {*effect_ids} - {row[1] for row in found}:
        found += tombstones.of(connection, absent).values()
    return _read(connection, found)


def numbered(connection: Connection, numbers: Collection[int]) -> dict[int, Record]:
    """Whole effects are read twice, since one may be moving between the two tables."""
    found: dict[int, Record] = {}
    for columns in (rows.RECORD_COLUMNS, tombstones.COLUMNS, rows.RECORD_COLUMNS):
        if wanted := [number for number in numbers if number not in found]:
            listed = connection.execute(select(*columns).where(columns[0].in_(wanted))).all()
            for row, record in zip(listed, _read(connection, listed), strict=True):
                found[row.number] = record
    return found


def among(connection: Connection, wanted: Filter, effect_ids: Collection[str]) -> list[str]:
    """Those of the ids that match, oldest first."""
    query = select(col(EffectRow.effect_id), col(EffectRow.number)).where(
        col(EffectRow.effect_id).in_(effect_ids)
    )
    found: dict[str, int] = dict(connection.execute(query.where(*conditions(wanted))).all())
    pruned = {
        row[0]: id_ for id_, row in tombstones.of(connection, {*effect_ids} - {*found}).items()
    }
    if pruned:
        fitting = select(col(TombstoneRow.number)).where(
            col(TombstoneRow.number).in_(pruned), *tombstone_conditions(wanted)
        )
        found |= {pruned[number]: number for number in connection.scalars(fitting)}
    return sorted(found, key=found.__getitem__)


def versions(connection: Connection, effect_ids: Sequence[str]) -> dict[str, int]:
    query = select(col(EffectRow.effect_id), col(EffectRow.version)).where(
        col(EffectRow.effect_id).in_(effect_ids)
    )
    return {row.effect_id: row.version for row in connection.execute(query)}


def count(connection: Connection, wanted: Filter, at_most: int | None = None) -> int:
    both = (
        select(col(EffectRow.number)).where(*conditions(wanted)),
        select(col(TombstoneRow.number)).where(*tombstone_conditions(wanted)),
    )
    counts = (select(func.count()).select_from(each.limit(at_most).subquery()) for each in both)
    total: int = sum(connection.execute(each).scalar_one() for each in counts)
    return min(total, at_most or total)


def id_prefix(text: str) -> str | None:
    """The start of an effect id, from an id, at least 8 digits of one, or a reference."""
    text = text.strip().lower().rstrip(".…")
    if reference := REFERENCE.fullmatch(text):
        return reference[1]
    return text if 8 <= len(text) <= 64 and not text.strip("0123456789abcdef") else None


def starting(prefix: str) -> ColumnElement[bool]:
    return col(EffectRow.effect_id).between(prefix.ljust(64, "0"), prefix.ljust(64, "f"))


def conditions(wanted: Filter) -> list[ColumnElement[bool]]:
    equal: list[tuple[Mapped[Any], str | None]] = [
        (col(EffectRow.state), wanted.state),
        (col(EffectRow.effect_type), wanted.effect_type),
        (col(EffectRow.scope), wanted.scope),
        (col(EffectRow.destination), wanted.destination),
    ]
    # The planner can't know that nearly every effect is committed, of one type and in one scope.
    # So the narrowest filter leads, and a concatenation keeps the others off their indexes.
    keyed = _typed(wanted.text or "") or wanted.workflow_id
    found, led = [], bool(keyed or wanted.needs_person or wanted.attention)
    for column, value in equal:
        if value:
            broad = value == State.SETTLED_COMMITTED and any(other for _, other in equal[1:])
            found.append((column + "" if led or broad else column) == _typed(value))
            led = led or not broad
    if wanted.needs_person or wanted.attention:
        # Listed, where "is not null" would let the planner walk the whole table in order.
        kinds = [wanted.attention] if wanted.attention else list(Attention)
        found.append(col(EffectRow.attention).in_([kind.value for kind in kinds]))
    return found + _common(wanted, EffectRow, starting)


def tombstone_conditions(wanted: Filter) -> list[ColumnElement[bool]]:
    """Tombstones are kept small, so only their ids and their rare states have an index."""
    if wanted.needs_person or wanted.attention or wanted.state in OPEN:
        return [false()]
    equal = [
        (col(TombstoneRow.effect_type), wanted.effect_type),
        (col(TombstoneRow.scope), wanted.scope),
        (col(TombstoneRow.destination), wanted.destination),
    ]
    found = [column == _typed(value) for column, value in equal if value]
    if state := wanted.state:
        found.append(
            col(TombstoneRow.state).is_(None)
            if state == State.SETTLED_COMMITTED
            else col(TombstoneRow.state) == str(state)
        )
    return found + _common(wanted, TombstoneRow, tombstones.starting)


def _common(
    wanted: Filter,
    table: type[EffectRow | TombstoneRow],
    with_prefix: Callable[[str], ColumnElement[bool]],
) -> list[ColumnElement[bool]]:
    found: list[ColumnElement[bool]] = []
    if wanted.within.scopes:
        found.append(col(table.scope).regexp_match(wanted.within.pattern))
    if wanted.within.types:
        found.append((col(table.effect_type) + "").in_(wanted.within.types))
    if wanted.since is not None:
        found.append(col(table.created_at) >= wanted.since)
    if wanted.until is not None:
        found.append(col(table.created_at) < wanted.until)
    if wanted.workflow_id:
        found.append(col(table.number).in_(_asked_by({_storable(wanted.workflow_id)})))
    if text := _typed(wanted.text or ""):
        numbers = [select(col(KeyRow.effect)).where(col(KeyRow.value) == text)]
        if wanted.or_workflow:  # Its id is stored as Temporal has it, and not as identities are.
            spellings = {_storable(wanted.text or ""), text, unicodedata.normalize("NFD", text)}
            numbers.append(_asked_by(spellings))
        if prefix := id_prefix(text):
            numbers.append(select(col(table.number)).where(with_prefix(prefix)).correlate(None))
        found.append(col(table.number).in_(union(*numbers)))
    return found


def _asked_by(workflow_ids: Collection[str]) -> Select[Any]:
    named = [keys.WORKFLOW + each for each in workflow_ids]
    return select(col(KeyRow.effect)).where(col(KeyRow.value).in_(named))


def _typed(text: str) -> str:
    """Spelt as identities are."""
    return unicodedata.normalize("NFC", _storable(text)).strip()


def _storable(text: str) -> str:
    """What the database can't hold is replaced, and matches nothing."""
    return str(text).encode(errors="replace").decode().replace("\x00", "\ufffd")
