"""An effect's events, told in plain words."""

from enum import StrEnum
from typing import assert_never

from msgspec import Struct

from onceward.core.model import answers, events
from onceward.core.model.callers import Caller
from onceward.core.model.events import Entry, Event, Verdict


class Actor(StrEnum):
    CALLER = "caller"
    LEDGER = "ledger"
    DESTINATION = "destination"
    OPERATOR = "operator"


class Line(Struct, frozen=True):
    actor: Actor
    title: str
    details: tuple[str, ...] = ()


def describe(entry: Entry) -> Line:
    """The text includes what callers and destinations said, so it must be escaped for display."""
    event: Event = entry.event
    match event:
        case events.Pruned():
            return Line(Actor.LEDGER, "Pruned: its fields, its result and its story are gone")
        case events.Named(subject=subject):
            facts = ", ".join(f"{field} = {value}" for field, value in subject.identity.items())
            return Line(Actor.CALLER, f"Named {subject.effect_type} in {subject.scope}", (facts,))
        case events.Bound():
            return Line(Actor.LEDGER, f"Recorded with payload {event.digest[:12]}")
        case events.Accepted():
            return Line(Actor.CALLER, "Accepted by the service", _caller(event.caller))
        case events.Awaited():
            return Line(Actor.CALLER, "Awaited by its workflow", _caller(event.caller))
        case events.Left():
            return Line(Actor.CALLER, "Its workflow stopped waiting")
        case events.Withdrawn():
            return Line(Actor.CALLER, "Withdrawn: its activity gave up", _caller(event.caller))
        case events.Renewed():
            return Line(Actor.CALLER, "Asked for afresh")
        case events.ResultAwaited():
            why = [
                "the stored one is not valid as the return type, or is too large"
            ] * event.unusable
            return Line(
                Actor.CALLER, "Its workflow waits for a result", (*why, *_caller(event.caller))
            )
        case events.CutoverNoted():
            return Line(Actor.CALLER, "Retried, after attempts that older code may have sent")
        case events.LookalikeFound():
            return Line(Actor.LEDGER, "Looks like another", (str(event),))
        case events.Linked():
            return Line(Actor.CALLER, f"Reverses effect {event.reverses.effect_id[:12]}")
        case events.Reinstated():
            return Line(Actor.LEDGER, f"Stands again, since effect {event.by[:12]} does not")
        case events.Decided():
            return _decision(event)
        case events.Held():
            return Line(Actor.LEDGER, "Waiting", (event.hold.why, *filter(None, [event.why])))
        case events.Claimed():
            what = f"Attempt {event.attempt} claimed" + (" to replay the key" * event.replay)
            limit = f"to be sent within {event.deadline - entry.at:.3g} s"
            form = f", as {event.stamp}" if event.stamp else ""
            return Line(
                Actor.LEDGER,
                what,
                (
                    f"by worker {event.token}, {limit}{form}",
                    *[f"trace {event.trace}"] * bool(event.trace),
                ),
            )
        case events.Answered():
            line = _answer(event.attempt, event.answer)
            return Line(line.actor, line.title, (*map(_request, event.requests), *line.details))
        case events.Expired():
            return Line(Actor.LEDGER, f"Attempt {event.attempt} expired with no answer")
        case events.Probed():
            return _probe_result(
                "Probe",
                event.result,
                "late enough to count towards absence" * event.counts,
                "it does not rule out a send that the ledger lacks" * event.narrow,
                event.sight.why if event.sight else "",
                f"void, and older than any send: {', '.join(event.void)}" * bool(event.void),
            )
        case events.Swept():
            return _probe_result("Sweep", event.result)
        case events.Notified():
            return Line(Actor.DESTINATION, "A webhook came" + ": it exists" * bool(event.match))
        case events.Progressed():
            said = f"its status is {event.status or 'not given'}"
            return Line(Actor.DESTINATION, f"Progress: {event.stage}", (said,))
        case events.Found():
            return Line(Actor.LEDGER, f"Finding {event.finding}", (event.detail,))
        case events.WatchEnded():
            return Line(Actor.LEDGER, "The watch for a late copy ended")
        case _:
            signature = event.signature
            return Line(Actor.OPERATOR, f"{_action(event)} by {signature.by}", (signature.reason,))


def _caller(caller: Caller) -> tuple[str, ...]:
    facts = {
        "token": caller.token,
        "rationale": caller.rationale,
        "tool call": caller.call_id,
        "workflow": caller.workflow_id,
    }
    return tuple(f"{label}: {value}" for label, value in facts.items() if value)


def _decision(event: events.Decided) -> Line:
    stopped = next((check for check in event.checks if check.verdict is not Verdict.ALLOW), None)
    if event.outcome is None:
        verdict = "allowed"
    elif stopped is None:
        verdict = "nothing sent"
    else:
        verdict = f"{'denied' if stopped.verdict is Verdict.DENY else 'held'} by {stopped.name}"
    checks = [f"{check.name}: {check.verdict} ({check.evidence})" for check in event.checks]
    outcome = [f"told {event.outcome}: {event.message}"] if event.outcome else []
    details = (*_caller(event.caller), *checks, *outcome)
    return Line(Actor.LEDGER, f"Decision {event.number}: {verdict}", details)


def _request(made: answers.HttpRequest) -> str:
    reply = made.status or ("no reply" if made.left else "did not leave")
    timing = f"at {made.after:.3f} s, for {made.took:.3f} s"
    return f"{made.method} {made.host}{made.path}: {reply} ({timing})"


def _answer(attempt: int, answer: answers.Answer) -> Line:
    if isinstance(answer, answers.Ok):
        detail = f"id {answer.id}" if answer.id else "no id given"
        return Line(Actor.DESTINATION, f"Attempt {attempt} succeeded", (detail,))
    words = {
        answers.Rejected: "was rejected",
        answers.NotSent: "was not sent",
        answers.Exists: "met an object that is already there",
    }
    word = words.get(type(answer), "is in doubt")
    return Line(Actor.DESTINATION, f"Attempt {attempt} {word}", (answer.reason,))


def _probe_result(how: str, probe_result: answers.ProbeResult, *weight: str) -> Line:
    match probe_result:
        case answers.Present(matches=matches):
            ids = ", ".join(match.id or "no id" for match in matches)
            count = f"{len(matches)} match{'es' * (len(matches) != 1)}"
            return Line(Actor.DESTINATION, f"{how}: PRESENT, {count}", (ids,))
        case answers.Absent():
            return Line(Actor.DESTINATION, f"{how}: ABSENT", tuple(filter(None, weight)))
        case answers.Indeterminate():
            return Line(Actor.DESTINATION, f"{how}: INDETERMINATE", (probe_result.reason,))
        case _:
            assert_never(probe_result)


def _action(event: events.Action) -> str:
    match event:
        case events.Approved():
            return f"Payload {event.digest[:12]} approved"
        case events.MarkedDone():
            named = f" as {event.destination_id}" if event.destination_id else ""
            return f"Marked done{named}" + ", with a result," * bool(event.result)
        case events.Adopted():
            named = f" as {event.destination_id}" if event.destination_id else ""
            return f"Happened earlier{named}, and adopted"
        case events.MarkedDistinct():
            return "Released as a different effect"
        case events.Resolved(compensation=None):
            return f"Finding {event.finding} accepted"
        case events.Resolved():
            return f"Finding {event.finding} compensated with effect {event.compensation}"
        case _:
            return str(event.__struct_config__.tag).replace("_", " ").capitalize()
