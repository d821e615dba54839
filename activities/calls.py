"""Calling a destination, whose code may raise, hang or return anything."""

import asyncio
from typing import assert_never

from onceward.core.answers import (
    Absent,
    Ambiguous,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    Rejected,
    Sighting,
)
from onceward.core.values import MAX_NAME, brief, capped_result
from onceward.destinations.base import Destination, Outbound

MAX_MATCHES = 100
LONGEST_RETRY_AFTER = 7 * 86400


async def send(destination: Destination, outbound: Outbound) -> Answer:
    if outbound.remaining <= 0:
        return NotSent("the claim expired before the send began")
    try:
        return _storable(await destination.send(outbound))
    except asyncio.CancelledError:
        return Ambiguous("no answer before the send deadline")
    except Exception as error:
        # Only the class is kept: the message of a stranger's exception can hold a credential.
        return Ambiguous(f"the send raised {type(error).__name__}")


async def probe(destination: Destination, outbounds: list[Outbound]) -> Sighting:
    """Look for each reference. Presence counts even if another reference could not be checked."""
    matches: list[Match] = []
    doubt: Indeterminate | None = None
    for outbound in outbounds:
        match await _probe(destination, outbound):
            case Present(matches=[_, *_] as found, complete=complete) if all(
                isinstance(each, Match) for each in found
            ):
                # A probe that goes by business facts finds one object under every reference.
                known = {each.id for each in matches} - {None}
                kept = (storable_match(each, outbound.reference) for each in found[:MAX_MATCHES])
                matches += [each for each in kept if each.id not in known]
                if not complete:
                    doubt = Indeterminate("the scan was not complete")
            case Absent():
                pass
            case Indeterminate(reason=reason):
                doubt = Indeterminate(brief(str(reason)))
            case _:
                doubt = Indeterminate("the probe returned no usable sighting")
    return Present(tuple(matches), complete=not doubt) if matches else doubt or Absent()


def storable_match(match: Match, reference: str | None) -> Match:
    return Match(_id(match.id), capped_result(match.result), reference)


async def _probe(destination: Destination, outbound: Outbound) -> Sighting:
    # In a task, so that a probe that ignores its cancellation can't hold the caller.
    probing = asyncio.ensure_future(destination.probe(outbound))
    try:
        await asyncio.wait([probing], timeout=outbound.remaining)
    finally:
        finished = not probing.cancel()
    if not finished or probing.cancelled():
        return Indeterminate("the probe ran out of time")
    if error := probing.exception():
        return Indeterminate(f"the probe raised {type(error).__name__}")
    return probing.result()


def _storable(answer: Answer) -> Answer:
    match answer:
        case Ok():
            return Ok(_id(answer.id), capped_result(answer.result))
        case NotSent():
            delay = answer.retry_after
            stated = min(delay, LONGEST_RETRY_AFTER) if delay and delay > 0 else None
            return NotSent(brief(str(answer.reason)), stated)
        case Rejected() | Ambiguous():
            return type(answer)(brief(str(answer.reason)))
        case _:
            assert_never(answer)


def _id(value: object) -> str | None:
    return None if value is None else brief(str(value), MAX_NAME)
