"""A driver asks about no effect before the breaker will let it go, which would slow all others."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from onceward.activities.engine import Engine
from onceward.activities.waiting import SHORT_WAIT, Step
from onceward.core.errors import LedgerUnavailable
from onceward.core.model.states import Hold, OutcomeKind
from onceward.core.protocol import breaker, moves
from onceward.core.protocol.draft import Draft, Standing
from onceward.core.protocol.moves import Told
from onceward.ledger import breakers, search

# So that a driver waits by a retry, and what comes due meanwhile shares a task and two commits.
SHORTEST_HOLD = SHORT_WAIT + 0.1
# Drivers that all woke at once would hold up every other caller, so each adds up to this much.
JITTER = 1.0


async def skip_held(engine: Engine, steps: Mapping[str, Step]) -> dict[str, Step]:
    """The steps that are due, by effect id, and one that stands for all the held effects."""
    due, held = dict(steps), dict[float, Draft]()
    with suppress(LedgerUnavailable):
        records = await engine.ledger.read(search.records, list(steps))
        shared = Standing(breakers=await engine.ledger.read(breakers.read))
        now = await engine.ledger.now()
        for record in records:
            draft, route = Draft(record, now, shared, {}), engine.routes[record.subject.effect_type]
            if not_before := breaker.not_before(draft, route.declaration):
                held[not_before - now] = draft
            if not_before or record.proof:
                del due[record.effect_id]
    if held:
        first = held[min(held)]
        due[first.record.effect_id] = partial(_waits, first, min(held))
    jitter = JITTER * int(min(steps)[-2:], 16) / 0x100
    return {effect_id: partial(_spaced, step, jitter) for effect_id, step in due.items()}


async def _waits(draft: Draft, delay: float) -> Told:
    return Told(moves.current_outcome(draft, None), delay)


async def _spaced(step: Step, jitter: float) -> Told:
    told = await step()
    unsent = told.outcome.kind is OutcomeKind.PENDING
    if unsent and told.outcome.hold is Hold.BREAKER and told.delay:
        return replace(told, delay=max(told.delay, SHORTEST_HOLD) + jitter)
    return told
