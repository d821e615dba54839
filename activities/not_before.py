"""A driver asks about no effect whose hold can't have ended, which would slow all others."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from onceward.activities.engine import Engine
from onceward.activities.waiting import LONGEST_WAIT, SHORT_WAIT, Step, together
from onceward.core.errors import LedgerUnavailable
from onceward.core.model.outcomes import Outcome
from onceward.core.model.record import Record
from onceward.core.model.states import APPROVABLE, Hold, OutcomeKind
from onceward.core.protocol import breaker, next_actions
from onceward.core.protocol.next_actions import Result
from onceward.core.protocol.transaction import SharedState, Transaction
from onceward.ledger import breakers, controls, search

# So that a driver waits by a retry, and what comes due meanwhile shares a task and two commits.
SHORTEST_HOLD = SHORT_WAIT + 0.1
# Drivers that all woke at once would hold up every other caller, so each adds up to this much.
JITTER = 1.0
# These end by a change to the effect or to the controls, or at a time that the gate has named.
_STEADY = (*APPROVABLE, Hold.PAUSED, Hold.LOOKALIKE)


class _Told(NamedTuple):
    """The gate's last word on an effect, which stands while its version and the controls do."""

    outcome: Outcome
    version: int
    controls: int
    until: float


class _Memory(dict[str, _Told]):
    """By effect id. It is one process's, so a deploy that changes a limit is noticed at once."""

    tidied_at = 0.0

    def tidy(self, now: float) -> None:
        if now >= self.tidied_at + LONGEST_WAIT:
            self.tidied_at = now
            for effect_id in [id_ for id_, told in self.items() if told.until <= now]:
                del self[effect_id]


_MEMORIES = WeakKeyDictionary[Engine, _Memory]()


async def skip_held(engine: Engine, steps: Mapping[str, Step]) -> dict[str, Step]:
    """The steps that are due, by effect id, and those that each stand for many held effects."""
    due = dict(steps)
    with suppress(LedgerUnavailable):
        due = await _due(engine, steps)
    jitter = JITTER * int(min(steps)[-2:], 16) / 0x100
    return {effect_id: partial(_spaced, step, jitter) for effect_id, step in due.items()}


async def _due(engine: Engine, steps: Mapping[str, Step]) -> dict[str, Step]:
    ledger, memory = engine.ledger, _MEMORIES.setdefault(engine, _Memory())
    in_force = hash(repr(await ledger.read(controls.in_force)))
    versions, now = await ledger.read(search.versions, list(steps)), await ledger.now()
    memory.tidy(now)
    due, held = dict(steps), dict[float, Outcome]()
    for effect_id, version in versions.items():
        told = memory.get(effect_id)
        if told and (told.version, told.controls) == (version, in_force) and now < told.until:
            held[told.until] = told.outcome
            del due[effect_id]
    records = await ledger.read(search.records, list(due)) if due else []
    shared = SharedState(breakers=await ledger.read(breakers.read))
    capped = defaultdict[str, dict[str, Step]](dict)
    for record in sorted(records, key=lambda it: it.created_at):  # For those under a rate cap.
        tx, step = Transaction(record, now, shared, {}), due.pop(record.effect_id)
        # A type that a deploy has dropped must not hold up the driver's other effects.
        route = engine.routes.get(record.subject.effect_type)
        if record.proof:
            continue
        if route and (not_before := breaker.not_before(tx, route.declaration)):
            if not_before not in held:
                held[not_before] = next_actions.current_outcome(tx, None)
        elif record.hold is Hold.RATE_CAP and not record.generation.sends:
            capped[record.subject.effect_type][record.effect_id] = step
        else:
            due[record.effect_id] = partial(_remembered, step, memory, record, in_force, now)
    due |= {next(iter(line)): partial(_in_turn, line) for line in capped.values()}
    if held:
        first = held[min(held)]
        due[first.effect_id] = partial(_waits, first, max(min(held) - now, SHORTEST_HOLD))
    return due


async def _remembered(
    step: Step, memory: _Memory, record: Record, in_force: int, now: float
) -> Result:
    result = await step()
    outcome = result.outcome
    if outcome.kind is OutcomeKind.PENDING and outcome.hold in _STEADY:
        # Another effect's failure gives a budget room too, and nothing here would show that.
        trusted = now - record.updated_at if outcome.hold is Hold.BUDGET else math.inf
        until = now + min(result.delay or math.inf, trusted, LONGEST_WAIT)
        memory[record.effect_id] = _Told(outcome, record.version, in_force, until)
    return result


async def _in_turn(line: dict[str, Step]) -> Result:
    """Effects under one rate cap, ever more at a time, until one finds that it is reached."""
    told, waiting = dict[str, Result](), iter(list(line))
    while wave := list(islice(waiting, len(told) + 1)):
        told.update(zip(wave, await together([line[id_]() for id_ in wave]), strict=True))
        if any(it.outcome.hold is Hold.RATE_CAP and not it.ends_wait for it in told.values()):
            break
    for effect_id in [id_ for id_, result in told.items() if result.ends_wait]:
        del line[effect_id]
    return min(told.values(), key=lambda it: (it.ends_wait, it.delay or math.inf))


async def _waits(outcome: Outcome, delay: float) -> Result:
    return Result(outcome, delay)


async def _spaced(step: Step, jitter: float) -> Result:
    result = await step()
    unsent = result.outcome.kind is OutcomeKind.PENDING
    if unsent and result.outcome.hold is Hold.BREAKER and result.delay:
        return replace(result, delay=max(result.delay, SHORTEST_HOLD) + jitter)
    return result
