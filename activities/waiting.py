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
from onceward.core.model.outcomes import Outcome, summary, unreachable
from onceward.core.model.states import Hold
from onceward.core.protocol.next_actions import Result
from onceward.ledger import Ledger, waiters

# Temporal's timers are good to about a second, so shorter waits are slept through, for a while.
SHORT_WAIT = 1.0
LINGER = 5.0
# A waiting workflow is woken by a signal. This poll is for when that signal was lost.
LONGEST_WAIT = 300.0
HEARTBEAT_EVERY = 0.5

Step = Callable[[], Awaitable[Result]]
"""Takes one effect as far as it can go now."""
Pause = Callable[[Result], Awaitable[bool]]
"""Returns when the next step is due, or returns False to wait no longer."""


async def wait(step: Step, pause: Pause) -> Result:
    while True:
        result = await step()
        if result.ends_wait or not await pause(result):
            return result


def short_pauses(give_up_at: float) -> Pause:
    """For one effect in an activity. The time is by the event loop's clock."""
    clock = asyncio.get_running_loop().time

    async def pause(result: Result) -> bool:
        nonlocal give_up_at
        if result.delay is None or result.delay > SHORT_WAIT or activity.is_worker_shutdown():
            return False
        give_up_at = min(give_up_at, clock() + LINGER)
        if clock() + result.delay > give_up_at:
            return False
        await asyncio.sleep(result.delay)
        return True

    return pause


def ledger_outage(effect_id: str, error: LedgerUnavailable) -> Result:
    activity.logger.warning(str(error))
    return Result(unreachable(effect_id, error), min(activity.info().attempt, 10))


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

    def ended(result: Result) -> bool:
        return result.ends_wait or (
            until_parked and result.outcome.hold in (Hold.PARKED, Hold.BLIND)
        )

    async def wait_briefly(effect_id: str, step: Step) -> Result:
        sleep = short_pauses(give_up_at)

        async def pause(result: Result) -> bool:
            return not ended(result) and await sleep(result)

        try:
            return await wait(step, pause)
        except LedgerUnavailable as error:
            return ledger_outage(effect_id, error)

    async with heartbeating():
        answers = await together([wait_briefly(*each) for each in steps])
        waiting = [index for index, latest in enumerate(answers) if not ended(latest)]
        patient = waiting and loop.time() < give_up_at
        unsettled = [steps[index][0] for index in waiting if not answers[index].following]
        if patient and unsettled and await add_waiter(ledger, unsettled):
            # Whatever changed before this workflow was enlisted sent it no signal.
            again = await together([wait_briefly(*steps[index]) for index in waiting])
            for index, latest in zip(waiting, again, strict=True):
                answers[index] = latest
    left = give_up_at - loop.time()
    open_ = [latest for latest in answers if not ended(latest)]
    if not open_ or left <= 0:
        return [latest.outcome for latest in answers]
    first = open_[0].outcome
    raise ApplicationError(
        f"{len(open_)} of {len(answers)} waiting. {summary(first)}",
        first.effect_id,
        first.message,
        type="EffectWaiting",
        next_retry_delay=retry_delay(open_, left),
        category=ApplicationErrorCategory.BENIGN,
    )


def retry_delay(waiting: Sequence[Result], at_most: float) -> timedelta:
    poll = min(LONGEST_WAIT, 5.0 * activity.info().attempt)
    delay = min(at_most, poll, *(result.delay or poll for result in waiting))
    return timedelta(seconds=max(delay, 0.01))


async def add_waiter(ledger: Ledger, effect_ids: list[str]) -> bool:
    """Have this activity's workflow woken when they change. True unless it was enlisted before."""
    with suppress(LedgerUnavailable):
        if workflow_id := activity.info().workflow_id:
            return await ledger.run(waiters.add_waiter, effect_ids, workflow_id, True)
    return False


async def together(work: list[Awaitable[Result]]) -> list[Result]:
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
