"""How an activity waits as long as the next step says: briefly in place, or else by a retry."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from onceward.core.errors import LedgerUnavailable
from onceward.core.model.outcome import Outcome, summary, unreachable
from onceward.core.model.states import Hold
from onceward.core.protocol.moves import Told
from onceward.ledger import Ledger, agenda

# Temporal's timers are good to about a second, so shorter waits are slept through, for a while.
SHORT_WAIT = 1.0
LINGER = 5.0
# A waiting workflow is woken by a signal. This poll is for when that signal was lost.
LONGEST_WAIT = 300.0
HEARTBEAT_EVERY = 0.5

Turn = tuple[str, Callable[[], Awaitable[Told]]]
"""An effect's id, and the call that takes it as far as it can go now."""


async def see_through(
    ledger: Ledger, turns: Sequence[Turn], until: float | None = None, until_parked: bool = False
) -> list[Outcome]:
    """Every effect's outcome, or a request to be retried when the next one can move."""
    info, loop = activity.info(), asyncio.get_running_loop()
    patience = float("inf") if until is None else until - info.started_time.timestamp()
    give_up_at = loop.time() + patience

    def ended(told: Told) -> bool:
        return (
            (told.outcome.kind.final and not told.following)
            or told.last
            or (until_parked and told.outcome.hold in (Hold.PARKED, Hold.BLIND))
        )

    async def linger(effect_id: str, turn: Callable[[], Awaitable[Told]]) -> Told:
        stop_at = None
        while True:
            try:
                told = await turn()
            except LedgerUnavailable as error:
                activity.logger.warning(str(error))
                return Told(unreachable(effect_id, error), min(info.attempt, 10))
            if ended(told) or told.delay is None or told.delay > SHORT_WAIT:
                return told
            stop_at = stop_at or min(loop.time() + LINGER, give_up_at)
            if loop.time() + told.delay > stop_at or activity.is_worker_shutdown():
                return told
            await asyncio.sleep(told.delay)

    async with heartbeating():
        answers = await together([linger(*turn) for turn in turns])
        waiting = [index for index, told in enumerate(answers) if not ended(told)]
        patient = waiting and loop.time() < give_up_at
        unsettled = [turns[index][0] for index in waiting if not answers[index].following]
        if patient and unsettled and await enlist(ledger, unsettled):
            # Whatever changed before this workflow was enlisted sent it no signal.
            again = await together([linger(*turns[index]) for index in waiting])
            for index, told in zip(waiting, again, strict=True):
                answers[index] = told
    left = give_up_at - loop.time()
    open_ = [told for told in answers if not ended(told)]
    if not open_ or left <= 0:
        return [told.outcome for told in answers]
    first = open_[0].outcome
    raise ApplicationError(
        f"{len(open_)} of {len(answers)} waiting. {summary(first)}",
        first.effect_id,
        first.message,
        type="EffectWaiting",
        next_retry_delay=retry_delay(open_, left),
        category=ApplicationErrorCategory.BENIGN,
    )


def retry_delay(waiting: Sequence[Told], at_most: float) -> timedelta:
    poll = min(LONGEST_WAIT, 5.0 * activity.info().attempt)
    delay = min(at_most, poll, *(told.delay or poll for told in waiting))
    return timedelta(seconds=max(delay, 0.01))


async def enlist(ledger: Ledger, effect_ids: list[str]) -> bool:
    """Have this activity's workflow woken when they change. True unless it was enlisted before."""
    with suppress(LedgerUnavailable):
        if workflow_id := activity.info().workflow_id:
            return await ledger.run(agenda.enlist, effect_ids, workflow_id, True)
    return False


async def together(work: list[Awaitable[Told]]) -> list[Told]:
    if len(work) == 1:
        return [await work[0]]
    # Collecting exceptions makes a cancelled gather wait for every send in flight.
    answers = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        answers.append(result)
    return answers


@asynccontextmanager
async def heartbeating() -> AsyncIterator[None]:
    """Let Temporal notice a dead worker in seconds. A quick activity sends no heartbeat."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat()
        timer = loop.call_later(HEARTBEAT_EVERY, beat)

    timer = loop.call_later(HEARTBEAT_EVERY, beat)
    try:
        yield
    finally:
        timer.cancel()
