"""A driver asks about no effect before the breaker will let it go, which would slow all others."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from onceward.activities.engine import Engine
from onceward.activities.waiting import SHORT_WAIT, Step
from onceward.core.errors import LedgerUnavailable
from onceward.core.model.states import Hold, OutcomeKind
from onceward.core.protocol import breaker, next_actions
from onceward.core.protocol.next_actions import Result
from onceward.core.protocol.transaction import SharedState, Transaction
from onceward.ledger import breakers, search

# So that a driver waits by a retry, and what comes due meanwhile shares a task and two commits.
SHORTEST_HOLD = SHORT_WAIT + 0.1
# Drivers that all woke at once would hold up every other caller, so each adds up to this much.
JITTER = 1.0


async def skip_held(engine: Engine, steps: Mapping[str, Step]) -> dict[str, Step]:
    """The steps that are due, by effect id, and one that stands for all the held effects."""
    due, held = dict(steps), dict[float, Transaction]()
    with suppress(LedgerUnavailable):
        records = await engine.ledger.read(search.records, list(steps))
        shared = SharedState(breakers=await engine.ledger.read(breakers.read))
        now = await engine.ledger.now()
        for record in records:
            tx = Transaction(record, now, shared, {})
            # A type that a deploy has dropped must not hold up the driver's other effects.
            route = engine.routes.get(record.subject.effect_type)
            if record.proof:
                del due[record.effect_id]
            elif route and (not_before := breaker.not_before(tx, route.declaration)):
                held[not_before - now] = tx
                del due[record.effect_id]
    if held:
        first = held[min(held)]
        due[first.record.effect_id] = partial(_waits, first, min(held))
    jitter = JITTER * int(min(steps)[-2:], 16) / 0x100
    return {effect_id: partial(_spaced, step, jitter) for effect_id, step in due.items()}


async def _waits(tx: Transaction, delay: float) -> Result:
    return Result(next_actions.current_outcome(tx, None), delay)


async def _spaced(step: Step, jitter: float) -> Result:
    result = await step()
    unsent = result.outcome.kind is OutcomeKind.PENDING
    if unsent and result.outcome.hold is Hold.BREAKER and result.delay:
        return replace(result, delay=max(result.delay, SHORTEST_HOLD) + jitter)
    return result
