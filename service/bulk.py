"""One decision applied to many effects: a dry run first, then a drain at a limited rate."""

import asyncio
import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from sqlalchemy import Connection, func, select

from onceward.core.actions import Detail, Result, Verb, legal
from onceward.core.callers import Signature
from onceward.core.errors import ActionRefused, InvalidEffect
from onceward.core.record import Record
from onceward.ledger import search, tables
from onceward.service.operator import Operator

# Not compensate, which needs a new effect for each, nor reverse, which attests to one object.
VERBS: tuple[Verb, ...] = (
    Verb.PROBE,
    Verb.APPROVE,
    Verb.MARK_DONE,
    Verb.RESEND,
    Verb.RELEASE,
    Verb.ABANDON,
    Verb.CANCEL,
    Verb.REOPEN,
    Verb.ACCEPT,
    Verb.ERASE,
)
MAX_MATCHED = 10_000
# Waiters are woken together, about this often or once this many actions have gathered.
WAKE_EVERY, WAKE_BATCH = 0.5, 200


@dataclass(frozen=True)
class Plan:
    verb: Verb
    matched: int
    records: list[Record]
    """The matches for which the verb is legal, oldest first, as they stood."""


@dataclass(frozen=True)
class Progress:
    total: int
    done: int = 0
    refused: int = 0
    """Changed since the plan, or too late to cancel."""


async def plan(operator: Operator, wanted: search.Filter, verb: Verb) -> Plan:
    """What a drain would do. This changes nothing."""
    if verb not in VERBS:
        raise InvalidEffect("verb", f"must be one of {', '.join(VERBS)}")
    matches = await operator.ledger.read(_matches, wanted)
    records = [
        record
        for record in matches
        if verb in legal(record) and (verb is not Verb.PROBE or operator.can_probe(record))
    ]
    return Plan(verb, len(matches), records)


def _matches(connection: Connection, wanted: search.Filter) -> list[Record]:
    # Counted only as far as the limit, so that a filter matching millions is refused at once.
    some = select(tables.effects.c.number).where(*search.conditions(wanted)).limit(MAX_MATCHED + 1)
    if connection.execute(select(func.count()).select_from(some.subquery())).scalar_one() > (
        MAX_MATCHED
    ):
        raise ActionRefused(f"More than {MAX_MATCHED:,} effects match. Narrow the filter.")
    return search.find(connection, wanted, limit=MAX_MATCHED, oldest_first=True).records


async def drain(
    operator: Operator, plan: Plan, by: Signature, rate: float
) -> AsyncGenerator[Progress, None]:
    """Act on the plan, at most `rate` times a second. Yields at the start and after each one."""
    if not 0 < rate < math.inf:
        raise InvalidEffect("rate", "must be a number above zero")
    clock = asyncio.get_running_loop().time
    total, done, refused = len(plan.records), 0, 0
    changed: list[Record] = []
    next_at = woken_at = clock()
    yield Progress(total)
    try:
        for record in plan.records:
            if changed and (len(changed) >= WAKE_BATCH or next_at >= woken_at + WAKE_EVERY):
                await operator.notify(changed)
                changed, woken_at = [], clock()
            await asyncio.sleep(next_at - clock())
            next_at = clock() + 1 / rate  # From now, so that a stall is not made up by a burst.
            try:
                acted = await operator.apply(plan.verb, record, by, record.version, Detail())
            except ActionRefused:
                refused += 1
            else:
                changed.append(acted.record)
                if acted.result is Result.TOO_LATE:
                    refused += 1
                else:
                    done += 1
            yield Progress(total, done, refused)
    finally:
        if changed:  # Also when it is stopped half way: what was recorded must take effect.
            await operator.notify(changed)
