"""An effect's events, told in plain words."""

from enum import StrEnum
from typing import assert_never

from msgspec import Struct

from onceward.core import events
from onceward.core.answers import (
    Absent,
    Ambiguous,
    Answer,
    Indeterminate,
    NotSent,
    Ok,
    Present,
    Rejected,
    Sighting,
)
from onceward.core.callers import Caller
from onceward.core.events import Entry, Event, Verdict


class Lane(StrEnum):
    CALLER = "caller"
    LEDGER = "ledger"
    DESTINATION = "destination"
    OPERATOR = "operator"


class Line(Struct, frozen=True):
    lane: Lane
    title: str
    details: tuple[str, ...] = ()


def describe(entry: Entry) -> Line:
    """The text includes what callers and destinations said, so it must be escaped for display."""
    event: Event = entry.event
    match event:
        case events.Named(subject=subject):
            facts = ", ".join(f"{field} = {value}" for field, value in subject.identity.items())
            return Line(Lane.CALLER, f"Named {subject.effect_type} in {subject.scope}", (facts,))
        case events.Bound():
            return Line(Lane.LEDGER, f"Recorded with payload {event.digest[:12]}")
        case events.Accepted():
            return Line(Lane.CALLER, "Accepted by the service", _caller(event.caller))
        case events.Decided():
            return _decision(event)
        case events.Held():
            return Line(Lane.LEDGER, "Waiting", (event.hold.why,))
        case events.Claimed():
            what = f"Attempt {event.attempt} claimed" + (" to replay the key" * event.replay)
            limit = f"to be sent within {event.deadline - entry.at:.3g} s"
            return Line(Lane.LEDGER, what, (f"by worker {event.token}, {limit}",))
        case events.Answered():
            return _answer(event.attempt, event.answer)
        case events.Expired():
            return Line(Lane.LEDGER, f"Attempt {event.attempt} expired with no answer")
        case events.Probed():
            return _sighting("Probe", event.sighting, event.counts)
        case events.Swept():
            return _sighting("Sweep", event.sighting, counts=False)
        case events.Found():
            return Line(Lane.LEDGER, f"Finding {event.finding}", (event.detail,))
        case events.WatchEnded():
            return Line(Lane.LEDGER, "The watch for a late copy ended")
        case _:
            signature = event.signature
            return Line(Lane.OPERATOR, f"{_action(event)} by {signature.by}", (signature.reason,))


def _caller(caller: Caller) -> tuple[str, ...]:
    facts = {
        "rationale": caller.rationale,
        "tool call": caller.call_id,
        "workflow": caller.workflow_id,
    }
    return tuple(f"{label}: {value}" for label, value in facts.items() if value)


def _decision(event: events.Decided) -> Line:
    stopped = next((check for check in event.checks if check.verdict is not Verdict.ALLOW), None)
    if event.told is None:
        verdict = "allowed"
    elif stopped is None:
        verdict = "nothing sent"
    else:
        verdict = f"{'denied' if stopped.verdict is Verdict.DENY else 'held'} by {stopped.name}"
    checks = [f"{check.name}: {check.verdict} ({check.evidence})" for check in event.checks]
    told = [f"told {event.told}: {event.message}"] if event.told else []
    details = (*_caller(event.caller), *checks, *told)
    return Line(Lane.LEDGER, f"Decision {event.number}: {verdict}", details)


def _answer(attempt: int, answer: Answer) -> Line:
    match answer:
        case Ok():
            word, detail = "succeeded", f"id {answer.id}" if answer.id else "no id given"
        case Rejected():
            word, detail = "was rejected", answer.reason
        case NotSent():
            word, detail = "was not sent", answer.reason
        case Ambiguous():
            word, detail = "is in doubt", answer.reason
        case _:
            assert_never(answer)
    return Line(Lane.DESTINATION, f"Attempt {attempt} {word}", (detail,))


def _sighting(how: str, sighting: Sighting, counts: bool) -> Line:
    match sighting:
        case Present(matches=matches):
            ids = ", ".join(match.id or "no id" for match in matches)
            count = f"{len(matches)} match{'es' * (len(matches) != 1)}"
            return Line(Lane.DESTINATION, f"{how}: PRESENT, {count}", (ids,))
        case Absent():
            weight = ("late enough to count towards absence",) if counts else ()
            return Line(Lane.DESTINATION, f"{how}: ABSENT", weight)
        case Indeterminate():
            return Line(Lane.DESTINATION, f"{how}: INDETERMINATE", (sighting.reason,))
        case _:
            assert_never(sighting)


def _action(event: events.Action) -> str:
    match event:
        case events.Approved():
            return f"Payload {event.digest[:12]} approved"
        case events.MarkedDone(destination_id=str(destination_id)):
            return f"Marked done as {destination_id}"
        case events.Resolved(compensation=None):
            return f"Finding {event.finding} accepted"
        case events.Resolved():
            return f"Finding {event.finding} compensated with effect {event.compensation}"
        case _:
            return str(event.__struct_config__.tag).replace("_", " ").capitalize()
