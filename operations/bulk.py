"""One decision applied to many effects: a dry run first, then a drain at a limited rate."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onceward.core.errors import ActionRefused, InvalidEffect, UnknownEffect
from onceward.core.model.callers import Signature
from onceward.core.model.record import Record
from onceward.core.protocol.actions import Detail, Result, Verb, legal
from onceward.ledger import search
from onceward.operations.operator import SHOWN, Operator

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
    changed: int = 0
    """Left alone, having changed since the version that a person looked at."""
    unlisted: int = 0
    """Matches left alone, being none of those that the person looked at."""
    fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What an approval would approve, by effect id. A dry run must show all of it."""
    detached: bool = False
    gone: list[Record] = field(default_factory=list)
    """Left alone, since their workflows have gone on without them."""


@dataclass(frozen=True)
class Progress:
    total: int
    done: int = 0
    refused: int = 0
    """Changed since the plan, or too late to cancel."""
    need_results: int = 0
    """Marked done, with their workflows still waiting for a result."""


async def plan(
    operator: Operator,
    wanted: search.Filter,
    verb: Verb,
    only: Mapping[str, int] | None = None,
    detached: bool = False,
) -> Plan:
    """What a drain would do. This changes nothing. `only` holds it to these ids and versions."""
    planned = await _choose(operator, replace(wanted, within=operator.holder), verb, only)
    if verb.sends and not detached:
        gone = {it.effect_id: it for it in planned.records if await operator.gone_on(it)}
        kept = [it for it in planned.records if it.effect_id not in gone]
        planned = replace(planned, records=kept, gone=[*gone.values()])
    planned = replace(planned, detached=detached)
    if verb is not Verb.APPROVE:
        return planned
    return replace(planned, fields=await operator.ledger.read(search.fields, planned.records))


async def why_gone(operator: Operator, plan: Plan) -> list[str]:
    """A line for each of the first few that were left alone."""
    return [
        f"{it.effect_id[:12]} {', '.join(it.subject.identity.values())}, of the workflow "
        f"{it.workflow}. {await operator.other_effects(it)}"
        for it in plan.gone[:SHOWN]
    ]


async def _choose(
    operator: Operator, wanted: search.Filter, verb: Verb, only: Mapping[str, int] | None
) -> Plan:
    if verb not in VERBS:
        raise InvalidEffect("verb", f"must be one of {', '.join(VERBS)}")

    def possible(record: Record) -> bool:
        return verb in legal(record) and (verb is not Verb.PROBE or operator.can_probe(record))

    if only is None:
        # Counted only as far as the limit, so that a filter matching millions is refused at once.
        matched = await operator.ledger.read(search.count, wanted, MAX_MATCHED + 1)
        if matched > MAX_MATCHED:
            raise ActionRefused(f"More than {MAX_MATCHED:,} effects match. Narrow the filter.")
        page = await operator.ledger.read(search.find, wanted, limit=MAX_MATCHED, oldest_first=True)
        return Plan(verb, matched, list(filter(possible, page.records)))
    listed = await operator.ledger.read(search.records, list(only))
    listed = [record for record in listed if operator.holder.reaches(record.subject)]
    if absent := only.keys() - {record.effect_id for record in listed}:
        raise UnknownEffect(
            f"{len(absent):,} of the effects named, such as {min(absent)[:12]}, are not in this "
            "ledger. Nothing was done."
        )
    current = {it.effect_id: it for it in listed if it.unchanged_since(only[it.effect_id])}
    ids = await operator.ledger.read(search.among, wanted, only.keys())
    matched = await operator.ledger.read(search.count, wanted)
    records = [current[each] for each in ids if each in current and possible(current[each])]
    return Plan(verb, matched, records, len(only) - len(current), max(matched - len(ids), 0))


async def drain(
    operator: Operator, plan: Plan, by: Signature, rate: float
) -> AsyncGenerator[Progress, None]:
    """Act on the plan, at most `rate` times a second. Yields at the start and after each one."""
    if not 0 < rate < math.inf:
        raise InvalidEffect("rate", "must be a number above zero")
    clock = asyncio.get_running_loop().time
    total, detail = len(plan.records), Detail(detached=plan.detached)
    refused = need_results = 0
    changed: list[Record] = []
    next_at = woken_at = clock()
    yield Progress(total)
    try:
        for tried, record in enumerate(plan.records, 1):
            if changed and (len(changed) >= WAKE_BATCH or next_at >= woken_at + WAKE_EVERY):
                await operator.notify(changed)
                changed, woken_at = [], clock()
            await asyncio.sleep(next_at - clock())
            next_at = clock() + 1 / rate  # From now, so that a stall is not made up by a burst.
            await operator.require_live()
            try:
                acted = await operator.apply(plan.verb, record, by, record.version, detail)
            except ActionRefused:
                refused += 1
            else:
                changed.append(acted.record)
                refused += acted.result is Result.TOO_LATE
                need_results += acted.result is Result.NEEDS_RESULT
            yield Progress(total, tried - refused, refused, need_results)
    finally:
        if changed:  # Also when it is stopped half way: what was recorded must take effect.
            await operator.notify(changed)
