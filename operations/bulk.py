"""One decision about many effects: a plan, kept in the ledger, and a run that applies it."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from onceward.core.errors import (
    ActionRefused,
    InvalidEffect,
    LedgerUnavailable,
    OncewardError,
    UnknownEffect,
)
from onceward.core.model.callers import Signature
from onceward.core.model.record import Record
from onceward.core.protocol.operator_actions import ActionResult, Detail, Verb, legal
from onceward.ledger import plans, search
from onceward.ledger.plans import PlanRow, StepRow, StepStatus, StoredPlan
from onceward.operations import runner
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
LEASE = 10.0
"""A run whose next step is this many seconds late shows as stopped."""

_TRIED = (StepStatus.DONE, StepStatus.NEEDS_RESULT, StepStatus.REFUSED)
_STATUS = {
    ActionResult.TOO_LATE: StepStatus.REFUSED,
    ActionResult.NEEDS_RESULT: StepStatus.NEEDS_RESULT,
}


class UnknownPlan(OncewardError):
    """It has expired, or is somebody else's."""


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
    detached: bool = False
    gone: list[Record] = field(default_factory=list)
    """Left alone, since their workflows have gone on without them."""


async def plan(
    operator: Operator,
    wanted: search.Filter,
    verb: Verb,
    only: Mapping[str, int] | None = None,
    detached: bool = False,
) -> Plan:
    """What a run would do. This changes nothing. `only` holds it to these ids and versions."""
    if verb not in VERBS:
        raise InvalidEffect("verb", f"must be one of {', '.join(VERBS)}")
    wanted = replace(wanted, within=operator.principal)
    if only is None:
        found = await _all_matching(operator, wanted, verb)
    else:
        found = await _listed_and_matching(operator, wanted, verb, only)
    records, gone = [], []
    for record in found.records:
        if verb not in legal(record) or (verb is Verb.PROBE and not operator.can_probe(record)):
            continue
        if verb.sends and not detached and await operator.gone_on(record):
            gone.append(record)
        else:
            records.append(record)
    return replace(found, records=records, gone=gone, detached=detached)


async def _all_matching(operator: Operator, wanted: search.Filter, verb: Verb) -> Plan:
    # Counted only as far as the limit, so that a filter matching millions is refused at once.
    matched = await operator.ledger.read(search.count, wanted, MAX_MATCHED + 1)
    if matched > MAX_MATCHED:
        raise ActionRefused(f"More than {MAX_MATCHED:,} effects match. Narrow the filter.")
    page = await operator.ledger.read(search.find, wanted, limit=MAX_MATCHED, oldest_first=True)
    return Plan(verb, matched, page.records)


async def _listed_and_matching(
    operator: Operator, wanted: search.Filter, verb: Verb, only: Mapping[str, int]
) -> Plan:
    listed = await _records(operator, list(only))
    if absent := only.keys() - listed.keys():
        raise UnknownEffect(
            f"{len(absent):,} of the effects named, such as {min(absent)[:12]}, are not in this "
            "ledger. Nothing was done."
        )
    unchanged = {id_ for id_, record in listed.items() if record.unchanged_since(only[id_])}
    matching = await operator.ledger.read(search.among, wanted, only.keys())
    matched = await operator.ledger.read(search.count, wanted)
    return Plan(
        verb,
        matched,
        [listed[effect_id] for effect_id in matching if effect_id in unchanged],
        changed=len(only) - len(unchanged),
        unlisted=max(matched - len(matching), 0),
    )


async def _records(operator: Operator, effect_ids: Sequence[str]) -> dict[str, Record]:
    found = await operator.ledger.read(search.records, effect_ids)
    return {it.effect_id: it for it in found if operator.principal.reaches(it.subject)}


async def why_gone(operator: Operator, plan: Plan) -> list[str]:
    """A line for each of the first few that were left alone."""
    return [
        f"{it.effect_id[:12]} {', '.join(it.subject.identity.values())}, of the workflow "
        f"{it.workflow}. {await operator.other_effects(it)}"
        for it in plan.gone[:SHOWN]
    ]


async def save(operator: Operator, plan: Plan, ticked: int = 0) -> StoredPlan:
    """`ticked` is how many rows of a page the plan was held to."""
    row = PlanRow(
        id=secrets.token_hex(16),
        owner=operator.principal.name,
        verb=plan.verb.value,
        detached=plan.detached,
        matched=plan.matched,
        ticked=ticked,
        changed=plan.changed,
        unlisted=plan.unlisted,
    )
    steps = [(it.effect_id, it.version, StepStatus.PENDING) for it in plan.records]
    steps += [(it.effect_id, it.version, StepStatus.GONE) for it in plan.gone]
    await operator.ledger.run(plans.save, row, steps)
    return StoredPlan(row, plans.PlanState.DRY_RUN, plans.Progress(len(plan.records)))


async def load(operator: Operator, plan_id: str) -> StoredPlan:
    """Only whoever made a plan has it."""
    ledger = operator.ledger
    if found := await ledger.read(plans.get, ledger.database, plan_id, operator.principal.name):
        return found
    raise UnknownPlan("This dry run is no longer kept. Make it again, to see what is left to do.")


async def unfinished(operator: Operator) -> list[StoredPlan]:
    ledger = operator.ledger
    return await ledger.read(plans.unfinished, ledger.database, operator.principal.name)


async def versions(operator: Operator, stored: StoredPlan) -> dict[str, int]:
    """Every effect that a dry run showed, at the version that it showed."""
    steps = await operator.ledger.read(plans.steps, stored.row.id, *StepStatus)
    return {step.effect_id: step.version for step in steps}


async def remainder(operator: Operator, stored: StoredPlan) -> Plan:
    """What is still to do. An effect that has changed is left out, since it will be refused."""
    row = stored.row
    steps = await operator.ledger.read(plans.steps, row.id, StepStatus.PENDING, StepStatus.GONE)
    found = await _records(operator, [step.effect_id for step in steps])
    records, gone = [], []
    for step in steps:
        record = found.get(step.effect_id)
        if record and step.status == StepStatus.GONE:
            gone.append(record)
        elif record and record.unchanged_since(step.version):
            records.append(record)
    return Plan(Verb(row.verb), row.matched, records, row.changed, row.unlisted, row.detached, gone)


async def stop(operator: Operator, stored: StoredPlan, why: str) -> None:
    """Its run, in whichever process, takes no further step."""
    await operator.ledger.run(plans.stop_if_running, stored.row.id, stored.row.run_id, why)


class Run:
    """Applies the steps of a plan that are still pending, at most `rate` a second."""

    def __init__(self, operator: Operator, stored: StoredPlan, by: Signature, rate: float) -> None:
        if not 0 < rate < math.inf:
            raise InvalidEffect("rate", "must be a number above zero")
        self._operator, self._plan, self._by, self._rate = operator, stored.row, by, rate
        self._ledger, self._id = operator.ledger, secrets.token_hex(16)
        self._lease = 1 / rate + LEASE

    async def start(self) -> Self:
        await self._ledger.run(plans.start, self._plan.id, self._id, self._lease)
        return self

    async def finish(self, advance: Callable[[], None] = lambda: None) -> plans.Progress:
        try:
            await self._apply_pending(advance)
        except BaseException as error:
            why = f"Stopped: {error}" if isinstance(error, OncewardError) else "Interrupted."
            with suppress(LedgerUnavailable):  # Its lease runs out instead.
                await self._ledger.run(plans.stop_if_running, self._plan.id, self._id, why)
            raise
        return (await load(self._operator, self._plan.id)).progress

    async def _apply_pending(self, advance: Callable[[], None]) -> None:
        plan_id, read = self._plan.id, self._ledger.read
        pending = await read(plans.steps, plan_id, StepStatus.PENDING)
        if self._plan.run_id:  # An earlier run may have been killed before it told the workflows.
            tried = await read(plans.steps, plan_id, *_TRIED) + pending[:1]
            await self._operator.wake([step.effect_id for step in tried])
        records = await _records(self._operator, [step.effect_id for step in pending])
        await runner.run(
            pending,
            lambda step: self._apply(step, records.get(step.effect_id)),
            wake=self._operator.notify,
            rate=self._rate,
            advance=advance,
        )

    async def _apply(self, step: StepRow, record: Record | None) -> Record | None:
        await self._operator.require_live()
        if not await self._ledger.read(plans.is_running, self._plan.id, self._id):
            raise ActionRefused("This run was stopped, or another has taken its plan over.")
        status, changed = StepStatus.REFUSED, None
        if record:
            verb, detail = Verb(self._plan.verb), Detail(detached=self._plan.detached)
            with suppress(ActionRefused):
                acted = await self._operator.apply(verb, record, self._by, step.version, detail)
                status, changed = _STATUS.get(acted.result, StepStatus.DONE), acted.record
        await self._ledger.run(plans.record, step, status, self._id, self._lease)
        return changed
