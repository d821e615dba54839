"""Watermarks, by which a ledger notices that it has lost commits.

Each process has one: the time of its latest commit that held a claim or a cancel. Nobody else
moves it, and its owner looks before it does, so a ledger that lost it can't grow it back.
Beside those stand the few facts that a probe after a restore needs, and the ledger may have lost.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from onceward.core.model import events
from onceward.core.model.controls import Control, ControlKind
from onceward.core.model.record import Record
from onceward.core.rules import rule

Watermarks: TypeAlias = Mapping[str, float]
PREFIX, USED = "mark ", "used "
FLOOR = f"{PREFIX}floor"
"""The ledger once had every watermark up to this one, and has deleted them."""
KEPT, STORED = 4, 30
"""How many watermarks a copy keeps, and how many the ledger does."""
# A restored ledger may have forgotten reopenings, so probes try this many later references.
FORGOTTEN_REOPENINGS = 2
MOVED_BY = frozenset([events.Claimed, events.Cancelled, events.Withdrawn])


@rule("a ledger that lacks a watermark declares a restore")
def lost(known: Watermarks, held: Watermarks, in_force: Iterable[Control]) -> float | None:
    """The time of the newest watermark that is missing, unless a restore was declared since."""
    missing = (
        at for name, at in known.items() if name.startswith(PREFIX) and _held(held, name) < at
    )
    newest = max(missing, default=0)
    declared = max((each.at for each in in_force if each.kind is ControlKind.RESTORE), default=0)
    return newest if newest > declared else None


@rule("a watermark that was deleted is not lost")
def _held(held: Watermarks, name: str) -> float:
    return max(held.get(name, 0), held.get(FLOOR, 0))


def oldest(held: Watermarks) -> dict[str, float]:
    """Those that the ledger may delete."""
    names = sorted(held.keys() - {FLOOR}, key=lambda name: (held[name], name))
    return {name: held[name] for name in names[:-STORED]}


def merged(*copies: Watermarks) -> dict[str, float]:
    """The newest few. None goes back, so a restored ledger can't talk a copy out of what it saw."""
    names = {name for copy in copies for name in copy}
    latest = {name: max(copy.get(name, 0) for copy in copies) for name in sorted(names)}
    by_age = sorted((name for name in latest if name.startswith(PREFIX)), key=latest.__getitem__)
    return {name: at for name, at in latest.items() if name not in by_age[:-KEPT]}


def used(record: Record) -> list[str]:
    """What a claim adds."""
    often = [f"{USED}reopening {record.reopenings}"] * (record.reopenings > FORGOTTEN_REOPENINGS)
    return [_route(record) + record.destination, *often]


@rule("a forgotten send may have gone to another destination")
def rerouted(known: Collection[str], record: Record) -> bool:
    route = _route(record)
    return any(name.startswith(route) and name != route + record.destination for name in known)


def most_reopenings(known: Collection[str]) -> int:
    start = f"{USED}reopening "
    return max((int(it.removeprefix(start)) for it in known if it.startswith(start)), default=0)


def _route(record: Record) -> str:
    return f"{USED}route {record.subject.effect_type}\n"
