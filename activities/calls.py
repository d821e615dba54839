"""Calling a destination, whose code may raise, hang or return anything."""

import asyncio
import logging
import traceback
from contextvars import copy_context
from typing import assert_never

from msgspec.structs import replace

from onceward.core.model import answers
from onceward.core.model.answers import Ambiguous, Answer, Indeterminate, Match, ProbeResult
from onceward.core.model.declaration import status_word
from onceward.core.rules import rule
from onceward.core.values import MAX_NAME, brief, capped_result, dig
from onceward.destinations.base import CURRENT, Destination, Outbound
from onceward.destinations.secrets import Made, Secrets
from onceward.destinations.watch import hooks
from onceward.destinations.watch.rules import WATCH, HiddenRetry, Watch

log = logging.getLogger("onceward.engine")

MAX_MATCHES = 100
LONGEST_RETRY_AFTER = 86400
_VARIABLES = Secrets()


@rule("nothing is sent past its deadline")
async def send(destination: Destination, outbound: Outbound, watch: Watch | None) -> Answer:
    """Call this in a task of its own, whose context it changes."""
    if outbound.remaining <= 0:
        return answers.NotSent("the claim expired before the send began")
    CURRENT.set(lambda: outbound)
    WATCH.set(watch)
    try:
        answer = _storable(destination, await destination.send(outbound))
    except asyncio.CancelledError:
        answer = Ambiguous("no answer before the send deadline")
    except (Exception, HiddenRetry, BaseExceptionGroup) as error:
        advice = watch.advice(error) if watch else ""
        answer = Ambiguous(_raised("send", outbound, error) + advice)
    return watch.judge(answer) if watch else answer


def new_watch(destination: Destination, outbound: Outbound) -> Watch | None:
    if not (destination.watched and destination.declaration.watch):
        return None
    hooks.install()
    return Watch(destination.declaration, outbound)


@rule("only a complete scan shows absence")
async def probe(destination: Destination, outbounds: list[Outbound]) -> ProbeResult:
    """Look for each reference. Presence counts even if another reference could not be checked."""
    matches: list[Match] = []
    doubt: Indeterminate | None = None
    for outbound in outbounds:
        match await _probe(destination, outbound):
            case answers.Present(matches=[_, *_] as found, complete=complete) if all(
                isinstance(each, Match) for each in found
            ):
                kept = [storable(destination, it, outbound.reference) for it in found[:MAX_MATCHES]]
                complete = _merge(matches, kept) and complete and len(found) <= MAX_MATCHES
                if not complete:
                    doubt = Indeterminate("the scan was not complete")
            case answers.Absent():
                pass
            case Indeterminate(reason=reason, answered=answered):
                doubt = Indeterminate(storable_reason(reason), answered is True)
            case _:
                doubt = Indeterminate("the probe returned no usable result")
    return (
        answers.Present(tuple(matches), complete=not doubt)
        if matches
        else doubt or answers.Absent()
    )


def _merge(matches: list[Match], more: list[Match]) -> bool:
    """A probe that goes by facts finds one object under every reference, so it belongs to none.

    False if that had to be judged without ids.
    """
    sure, earlier = True, list(range(len(matches)))
    for match in more:
        same = (
            at
            for at in earlier
            if (matches[at].id or matches[at].result) == (match.id or match.result)
        )
        if (at := next(same, None)) is None:
            matches.append(match)
        else:
            earlier.remove(at)
            matches[at], sure = replace(match, reference=None), sure and bool(match.id)
    return sure


def storable(destination: Destination, made: Made, reference: str | None) -> Match:
    if destination.watched:  # The user's own code, which hides nothing by itself.
        made = _VARIABLES.scrub_object(made, destination.declaration.progress)
    id_ = None if made.id is None else brief(str(made.id), MAX_NAME)
    flaw = made.flaw if isinstance(made, Match) else None
    status = _status(destination, made)
    return Match(id_, capped_result(made.result), reference, status, flaw, made.bare)


def _status(destination: Destination, made: answers.Ok | Match) -> str | None:
    """Read before the result is cut to size."""
    if not (progress := destination.declaration.progress):
        return None
    path = (isinstance(made, Match) and progress.probe_field) or progress.field
    found = dig(made.result, path) if made.status is None else made.status
    return None if found is None else status_word(found)


async def _probe(destination: Destination, outbound: Outbound) -> ProbeResult:
    # In a task, so that a probe that ignores its cancellation can't hold the caller.
    context = copy_context()
    context.run(CURRENT.set, lambda: outbound)
    probing = asyncio.create_task(destination.probe(outbound), context=context)
    try:
        await asyncio.wait([probing], timeout=outbound.remaining)
    finally:
        finished = not probing.cancel()
    if not finished or probing.cancelled():
        return Indeterminate("the probe ran out of time")
    if error := probing.exception():
        return Indeterminate(_raised("probe", outbound, error))
    return probing.result()


def _raised(call: str, outbound: Outbound, error: BaseException) -> str:
    reason = f"the {call} raised {type(error).__name__}"
    log.warning("%s, for effect %s%s", reason, outbound.effect_id[:12], frames(error))
    return reason


def frames(error: BaseException) -> str:
    """Only where it was raised. A message, or a line of source, can hold a credential."""
    places = traceback.walk_tb(error.__traceback__)
    return "".join(
        f'\n  File "{it.f_code.co_filename}", line {at}, in {it.f_code.co_name}'
        for it, at in places
    )


def storable_reason(given: object) -> str:
    return brief(_VARIABLES.scrub(str(given), 2 * MAX_NAME))


def _storable(destination: Destination, answer: Answer) -> Answer:
    match answer:
        case answers.Ok():
            made = storable(destination, answer, None)
            return answers.Ok(made.id, made.result, made.status, made.bare)
        case answers.NotSent():
            delay = answer.retry_after
            stated = min(delay, LONGEST_RETRY_AFTER) if delay and delay > 0 else None
            return answers.NotSent(storable_reason(answer.reason), stated)
        case answers.Rejected() | Ambiguous():
            return replace(
                answer, reason=storable_reason(answer.reason), stored=answer.stored is True
            )
        case answers.Exists():
            return answers.Exists(storable_reason(answer.reason))
        case _:
            assert_never(answer)
