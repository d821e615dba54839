"""Reading effects' evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, select
from sqlmodel import col

from onceward.core.errors import UnknownEffect
from onceward.core.model import quotes
from onceward.core.model.events import Entry
from onceward.core.model.fold import fold
from onceward.core.model.principals import ANYONE, Principal
from onceward.core.model.record import Record
from onceward.ledger import rows, search, tombstones
from onceward.ledger.codec import is_encoded
from onceward.ledger.tables import EffectRow, PayloadRow


@dataclass(frozen=True)
class History:
    record: Record
    entries: list[Entry]
    payloads: dict[str, str]
    """Fields and results, by digest. Empty once erased."""
    encoded: dict[str, str] = field(default_factory=dict)
    """Those that only a codec can read, as they are stored."""

    def decoded(self, texts: Mapping[str, str]) -> "History":
        """From the text of each body. Events get back the words that they cite."""
        payloads = self.payloads | {
            digest: texts[body] for digest, body in self.encoded.items() if body in texts
        }
        entries = [
            rows.entry(
                it.version,
                it.at,
                it.state,
                quotes.expanded_json(rows.encode(it.event), payloads.get),
            )
            for it in self.entries
        ]
        return History(fold(self.record.effect_id, entries), entries, payloads)


def histories(connection: Connection, ids: Mapping[int, str]) -> dict[str, History]:
    """By effect id, from row numbers and ids."""
    entries = rows.entries(connection, ids)
    payloads: dict[int, dict[str, str]] = {number: {} for number in ids}
    encoded: dict[int, dict[str, str]] = {number: {} for number in ids}
    for row in connection.execute(select(PayloadRow).where(col(PayloadRow.effect).in_(ids))):
        (encoded if is_encoded(row.body) else payloads)[row.effect][row.digest] = row.body
    # Folded afresh, so that the record and the events agree even while others write.
    return {
        ids[number]: History(fold(ids[number], each), each, payloads[number], encoded[number])
        for number, each in entries.items()
    }


def history(connection: Connection, effect_id: str) -> History | None:
    number = connection.scalar(
        select(col(EffectRow.number)).where(col(EffectRow.effect_id) == effect_id)
    )
    if number is not None:
        found = histories(connection, {number: effect_id})[effect_id]
        if found.entries:  # Or else it has been pruned meanwhile.
            return found
    row = tombstones.of(connection, [effect_id]).get(effect_id)
    return _of_tombstone(row) if row else None


def _of_tombstone(row: Sequence[Any]) -> History:
    record, entry = tombstones.read(row)
    return History(record, [entry], {})


def page(
    connection: Connection, wanted: search.Filter, after: int, limit: int
) -> tuple[list[History], int | None]:
    """The oldest matches past a cursor, and the next page's cursor, which is None on the last."""
    found = search.matching(connection, wanted, after, limit, oldest_first=True)
    whole = histories(
        connection, {row.number: row.effect_id for row in found if not tombstones.is_tombstone(row)}
    )

    def read(row: Sequence[Any]) -> History:
        if tombstones.is_tombstone(row):
            return _of_tombstone(row)
        effect_id = row[1]
        if whole[effect_id].entries:
            return whole[effect_id]
        return _of_tombstone(tombstones.of(connection, [effect_id])[effect_id])  # Pruned meanwhile.

    return [read(row) for row in found], found[-1].number if len(found) == limit else None


def drifted(connection: Connection, limit: int | None) -> tuple[int, list[str]]:
    """How many of the newest effects were checked, and those whose row differs from their fold."""
    checked, wrong = 0, []
    query = select(*rows.RECORD_COLUMNS, col(EffectRow.state))
    query = page = query.order_by(col(EffectRow.number).desc()).limit(500)
    while (limit is None or checked < limit) and (found := connection.execute(page).all()):
        cached = rows.records(connection, (row[:4] for row in found))
        entries = rows.entries(connection, [row.number for row in found])
        # An effect that moved on between the two reads is compared as it stood at the first.
        versions = search.versions(connection, [row.effect_id for row in found])
        for row in found:
            record, events = cached.get(row.effect_id), entries[row.number]
            if row.effect_id in versions:
                checked += 1
                behind = events and events[-1].version > versions.get(row.effect_id, 0)
                folded = fold(row.effect_id, [it for it in events if it.version <= row.version])
                if (
                    behind
                    or folded != record
                    or (folded.version, folded.state) != (row.version, row.state)
                ):
                    wrong.append(row.effect_id)
        page = query.where(col(EffectRow.number) < found[-1].number)
    return checked, wrong


def resolve(connection: Connection, text: str, within: Principal = ANYONE) -> History:
    """The one effect that an id, the start of an id, or a reference names."""
    prefix = search.id_prefix(text)
    query = select(col(EffectRow.effect_id)).where(search.starting(prefix or ""))
    limits = search.Filter(within=within)
    found = (
        [*connection.scalars(query.where(*search.conditions(limits)).limit(2))] if prefix else []
    )
    if prefix and not (found and len(prefix) >= 32):
        query = select(*tombstones.COLUMNS).where(
            tombstones.starting(prefix), *search.tombstone_conditions(limits)
        )
        pruned = map(tombstones.record, connection.execute(query.limit(9)))
        found = [*{*found, *(it.effect_id for it in pruned if it.effect_id.startswith(prefix))}]
    if not found and (stamp := text.strip().lower()):
        matches = search.find(connection, search.Filter(stamp, within=within), limit=2).records
        found = [record.effect_id for record in matches if stamp in record.stamps.values()]
    named = history(connection, found[0]) if len(found) == 1 else None
    if named is None:
        problem = "several effects have an id that starts with" if found else "no effect has the id"
        raise UnknownEffect(f"{problem} {text[:80]!r}")
    return named
