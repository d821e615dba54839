"""The state of the whole ledger, at a cost that stays small however old it is."""

from dataclasses import dataclass

from sqlalchemy import Connection, func, or_, select

from onceward.core.events import Entry
from onceward.core.states import IN_DOUBT, Attention, State
from onceward.ledger import search, tables
from onceward.ledger.history import entry_from

_effect, _event = tables.effects.c, tables.events.c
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


def overview(connection: Connection) -> Overview:
    needed = select(_effect.attention, func.count()).where(_effect.attention.is_not(None))
    attention = connection.execute(needed.group_by(_effect.attention))
    doubts = [
        record.created_at
        for state in IN_DOUBT
        for record in search.find(
            connection, search.Filter(state=state), limit=1, oldest_first=True
        ).records
    ]
    return Overview(
        _states(connection),
        {Attention(row[0]): row[1] for row in attention},
        min(doubts, default=None),
        _troubles(connection),
    )


def _states(connection: Connection) -> dict[State, int]:
    def count(state: State) -> int:
        return search.count(connection, search.Filter(state=state))

    if connection.dialect.name != "sqlite":
        return {state: count(state) for state in State}
    # SQLite numbers its rows without gaps, so the largest group need not be counted.
    total = connection.scalar(select(func.max(_effect.number))) or 0
    stateless = connection.scalar(select(func.count()).where(_effect.state.is_(None))) or 0
    others = {state: count(state) for state in State if state is not State.SETTLED_COMMITTED}
    committed = max(total - stateless - sum(others.values()), 0)
    return {
        state: committed if state is State.SETTLED_COMMITTED else others[state] for state in State
    }


def _troubles(connection: Connection) -> dict[str, list[Trouble]]:
    newest = select(_effect.number, _effect.effect_id, _effect.destination)
    newest = newest.order_by(_effect.number.desc()).limit(_RECENT)
    recent = {
        row.number: row
        for state in State
        for row in connection.execute(newest.where(_effect.state == state.value))
    }
    failed = or_(*(_event.body.contains(f'"type":"{kind}"', autoescape=True) for kind in _ERRORS))
    query = select(tables.events).where(_event.effect.in_(recent), failed)
    found: dict[str, list[Trouble]] = {}
    for row in connection.execute(query.order_by(_event.at.desc()).limit(500)):
        effect = recent[row.effect]
        if len(listed := found.setdefault(effect.destination, [])) < 3:
            listed.append(Trouble(effect.effect_id, entry_from(row)))
    return found
