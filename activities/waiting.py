"""Waiting for an effect. Every caller takes steps in `wait`, and differs only in how it pauses.

An activity pauses in place while the waits are short, and leaves a longer one to Temporal's retry.
"""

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

Step = Callable[[], Awaitable[Told]]
"""Takes one effect as far as it can go now."""
Pause = Callable[[Told], Awaitable[bool]]
"""Returns when the next step is due, or returns False to wait no longer."""


async def wait(step: Step, pause: Pause) -> Told:
    while True:
        told = await step()
        if told.ends_wait or not await pause(told):
            return told


def short_pauses(give_up_at: float) -> Pause:
    """For one effect in an activity. The time is by the event loop's clock."""
    clock = asyncio.get_running_loop().time

    async def pause(told: Told) -> bool:
        nonlocal give_up_at
        if told.delay is None or told.delay > SHORT_WAIT or activity.is_worker_shutdown():
            return False
        give_up_at = min(give_up_at, clock() + LINGER)
        if clock() + told.delay > give_up_at:
            return False
        await asyncio.sleep(told.delay)
        return True

    return pause


def ledger_outage(effect_id: str, error: LedgerUnavailable) -> Told:
    activity.logger.warning(str(error))
    return Told(unreachable(effect_id, error), min(activity.info().attempt, 10))


async def outcomes_or_retry(
    ledger: Ledger,
    steps: Sequence[tuple[str, Step]],
    until: float | None = None,
    until_parked: bool = False,
) -> list[Outcome]:
    """Each effect's outcome. Or else it has the activity retried when the next one can move."""
    info, loop = activity.info(), asyncio.get_running_loop()
    patience = float("inf") if until is None else until - info.started_time.timestamp()
    give_up_at = loop.time() + patience

    def ended(told: Told) -> bool:
        return told.ends_wait or (until_parked and told.outcome.hold in (Hold.PARKED, Hold.BLIND))

    async def wait_briefly(effect_id: str, step: Step) -> Told:
        sleep = short_pauses(give_up_at)

        async def pause(told: Told) -> bool:
            return not ended(told) and await sleep(told)

        try:
            return await wait(step, pause)
        except LedgerUnavailable as error:
            return ledger_outage(effect_id, error)

    async with heartbeating():
        answers = await together([wait_briefly(*each) for each in steps])
        waiting = [index for index, told in enumerate(answers) if not ended(told)]
        patient = waiting and loop.time() < give_up_at
        unsettled = [steps[index][0] for index in waiting if not answers[index].following]
        if patient and unsettled and await enlist(ledger, unsettled):
            # Whatever changed before this workflow was enlisted sent it no signal.
            again = await together([wait_briefly(*steps[index]) for index in waiting])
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
