"""The state of the whole ledger, at a cost that stays small however old it is."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, or_, select
from sqlmodel import col

from onceward.core.model.events import Entry
from onceward.core.model.states import IN_DOUBT, Attention, State
from onceward.ledger import rows, search
from onceward.ledger.search import Filter
from onceward.ledger.tables import EffectRow, EventRow, TombstoneRow

_ERRORS = ("ambiguous", "rejected", "not_sent", "INDETERMINATE")
# Errors are looked for among this many of the newest effects in each state.
_RECENT = 50


@dataclass(frozen=True)
class Trouble:
    effect_id: str
    entry: Entry


@dataclass(frozen=True)
class Overview:
    states: dict[State, int]
    attention: dict[Attention, int]
    oldest_doubt: float | None
    troubles: dict[str, list[Trouble]]
    """The latest failed sends and probes, by destination."""


def attention(connection: Connection) -> dict[Attention, int]:
    needed = select(col(EffectRow.attention), func.count()).where(
        col(EffectRow.attention).is_not(None)
    )
    counts = dict(connection.execute(needed.group_by(col(EffectRow.attention))).all())
    return {why: counts[why] for why in Attention if why in counts}


def overview(connection: Connection) -> Overview:
    first = (search.find(connection, Filter(state=s), limit=1, oldest_first=True) for s in IN_DOUBT)
    since = min((record.created_at for page in first for record in page.records), default=None)
    return Overview(_states(connection), attention(connection), since, _troubles(connection))


def _states(connection: Connection) -> dict[State, int]:
    def count(state: State) -> int:
        return search.count(connection, Filter(state=state))

    if connection.dialect.name != "sqlite":
        return {state: count(state) for state in State}
    # SQLite numbers its rows without gaps, so the largest group need not be counted.
    highest = (select(func.max(table.number)) for table in (EffectRow, TombstoneRow))
    total = max(connection.scalar(each) or 0 for each in highest)
    stateless = connection.scalar(select(func.count()).where(col(EffectRow.state).is_(None))) or 0
    others = {state: count(state) for state in State if state is not State.SETTLED_COMMITTED}
    committed = max(total - stateless - sum(others.values()), 0)
    return {
        state: committed if state is State.SETTLED_COMMITTED else others[state] for state in State
    }


def _troubles(connection: Connection) -> dict[str, list[Trouble]]:
    newest = select(col(EffectRow.number), col(EffectRow.effect_id), col(EffectRow.destination))
    newest = newest.order_by(col(EffectRow.number).desc()).limit(_RECENT)
    recent = {
        row.number: row
        for state in State
        for row in connection.execute(newest.where(col(EffectRow.state) == state.value))
    }
    failed = or_(
        *(col(EventRow.body).contains(f'"type":"{kind}"', autoescape=True) for kind in _ERRORS)
    )
    query = select(*rows.EVENT_COLUMNS).where(col(EventRow.effect).in_(recent), failed)
    found: dict[str, list[Trouble]] = {}
    for number, version, at, state, body in connection.execute(
        query.order_by(col(EventRow.at).desc()).limit(500)
    ):
        listed = found.setdefault(recent[number].destination, [])
        if len(listed) < 3:
            listed.append(Trouble(recent[number].effect_id, rows.entry(version, at, state, body)))
    return found
