"""How each event changes a record. This knows no declaration, so a history always folds alike."""

from collections.abc import Iterable
from typing import assert_never

from msgspec.structs import replace

from onceward.core.model import events
from onceward.core.model.answers import (
    Absent,
    Ambiguous,
    Exists,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Present,
    Rejected,
    SightVerdict,
)
from onceward.core.model.callers import Caller
from onceward.core.model.events import Entry, Event, Progressed
from onceward.core.model.identity import reference_of
from onceward.core.model.possible_sends import any_unverified, in_record
from onceward.core.model.record import (
    Attempt,
    AttemptStatus,
    Cancel,
    Ending,
    Failure,
    Finding,
    Generation,
    LastClaim,
    Nobody,
    Open,
    Probes,
    Proof,
    Record,
    Seen,
    Sends,
    Service,
    Source,
    Workflow,
    answer_key,
)
from onceward.core.model.rehydration import rehydrate
from onceward.core.model.states import OPEN, FindingKind, Hold, OutcomeKind, Stage, State
from onceward.core.rules import rule

RECENT_ANSWERS = 16
# What a probe proves is followed by a finding, which is not routine.
_ROUTINE = {
    events.Probed,
    events.ProbeRequested,
    events.Decided,
    events.Held,
    events.Accepted,
    events.Awaited,
    events.Left,
    events.ResultAwaited,
    events.Linked,
    events.WatchEnded,
}


def fold(effect_id: str, entries: Iterable[Entry]) -> Record:
    record = Record.blank(effect_id)
    for entry in entries:
        apply(record, entry.event, entry.at)
    return record


def apply(record: Record, event: Event, at: float) -> State | None:
    """Returns the state in which the event leaves the effect."""
    record.version += 1
    record.updated_at = at
    if type(event) not in _ROUTINE:
        record.notable_version = record.version
    if (caller := getattr(event, "caller", None)) and caller.token not in (None, *record.askers):
        record.askers.append(caller.token)
    if caller and caller.activity and caller.workflow_id:
        record.workflow = caller.workflow_id
    waiting = record.open or Open(Nobody())
    match event:  # Those of a healthy effect come first.
        case events.Named():
            if record.generation.sends and record.destination != event.destination:
                record.generation.sends.elsewhere = True
            record.subject, record.destination = event.subject, event.destination
            record.created_at = record.created_at or at
        case events.Bound():
            record.binding, record.generation.bound_at = event, record.generation.bound_at or at
        case events.Decided():
            _decided(record, waiting, event)
        case events.Claimed():
            _claimed(record, event, at)
            if (sender := record.sender) and sender.activity:
                waiting.claims[sender.request_id] = waiting.claims.get(sender.request_id, 0) + 1
            waiting.held, waiting.needs_wake = None, False
        case events.Answered():
            _answered(record, event, at)
        case events.Pruned():
            rehydrate(record, event, at)
        case events.Accepted():
            others = (caller for caller in record.accepted if not event.caller.covers(caller))
            waiting.owner = Service((*others, event.caller))
            waiting.needs_wake = record.decisions > 0
        case events.Awaited():
            waiting.owner, waiting.needs_wake = Workflow(event.caller), False
            _start_waiting(record, waiting, event.caller)
        case events.Left():
            if isinstance(waiting.owner, Workflow):
                _stop_waiting(waiting, waiting.owner.caller)
            record.awaits_result = None
        case events.Withdrawn():
            _withdrawn(record, waiting, event)
        case events.Renewed():
            current = record.generation
            current.end, current.bound_at, current.probes = None, at, Probes()
            current.approved, current.past_budget = None, False
            if current.sends:
                current.sends.losses, current.sends.permit = 0, False
        case events.ResultAwaited():
            record.awaits_result = event.caller
        case events.CutoverNoted():
            record.generation.cutover_at = at
            if event.request_id:  # Or its next transition would begin the inquiry again.
                record.recent_answers = [*record.recent_answers, f"inherited:{event.request_id}"][
                    -RECENT_ANSWERS:
                ]
        case events.LookalikeFound():
            record.resembles = event
        case events.Linked():
            record.reverses = event.reverses
        case events.Reinstated():
            record.reversals -= 1
            record.seen[record.undone[event.by].reference].undone -= 1
            record.proof = record.proof or record.undone[event.by]
            del record.undone[event.by]
            if record.failure and record.failure.ending is Ending.REVERSED:
                record.generation.end = None
        case events.Held():
            waiting.held, waiting.needs_wake, record.generation.waited = event, False, True
            record.generation.probes.awaited |= event.hold is Hold.PROBE
        case events.Expired():
            if attempt := record.attempt(event.token):
                attempt.status = AttemptStatus.DOUBTFUL
        case events.Probed():
            _probed(record, waiting, event, at)
        case events.Swept():
            if isinstance(event.result, Present):
                _present(record, event.result.matches, Source.PROBE, at)
        case events.Notified(match=None):
            record.generation.probes.wanted = record.generation.notified_at = at
        case events.Notified():
            _present(record, filter(None, [event.match]), Source.PROBE, at)
        case events.Progressed():
            record.generation.progress = event
        case events.Found():
            _found(record, waiting, event, at)
        case events.WatchEnded():
            record.watched_since = None
        case _:
            _acted(record, waiting, event, at)
    record.state = state = _state_of(record)
    record.open = waiting if state in OPEN else None
    if not record.proof:
        record.awaits_result = record.given_result = None
    return state


def _state_of(record: Record) -> State | None:
    if record.proof:
        return State.SETTLED_COMMITTED
    if isinstance(end := record.generation.end, Failure):
        return State.SETTLED_FAILED
    if record.attempts and (doubts := record.attempts_in_doubt):
        sending = AttemptStatus.OPEN in [attempt.status for attempt in doubts]
        return State.DISPATCHED if sending else State.AMBIGUOUS
    if end:
        return State.CANCELLED
    return State.PERSISTED if record.binding else None


def _decided(record: Record, waiting: Open, event: events.Decided) -> None:
    caller, outcome, owner = event.caller, event.outcome, waiting.owner
    record.decisions = event.number
    if outcome is None:
        record.sender = caller
    else:
        record.recent_answers = [*record.recent_answers, answer_key(caller.request_id, outcome)][
            -RECENT_ANSWERS:
        ]
    if outcome is OutcomeKind.DENIED:
        _drop_rival(waiting, caller)
        if others := tuple(each for each in record.accepted if each != caller):
            waiting.owner = Service(others)
        elif record.asked_by(caller):
            rival = waiting.rival
            waiting.owner, waiting.rival, waiting.needs_wake = Nobody(rival), None, bool(rival)
            waiting.held = waiting.held if rival else None
    elif not (outcome and outcome.final):
        _start_waiting(record, waiting, caller)
        if isinstance(owner, Nobody):
            waiting.owner, waiting.needs_wake = Workflow(caller), False
        elif not record.asked_by(caller) and not (waiting.rival and waiting.rival.covers(caller)):
            waiting.rival = caller


@rule("a denied request takes no owner's place")
def _drop_rival(waiting: Open, caller: Caller) -> None:
    if waiting.rival == caller:
        waiting.rival = None


@rule("a withdrawn request stays withdrawn")
def _withdrawn(record: Record, waiting: Open, event: events.Withdrawn) -> None:
    caller = event.caller
    if caller.request_id not in record.withdrawn:
        record.withdrawn = [*record.withdrawn, caller.request_id][-RECENT_ANSWERS:]
    if event.closes:
        record.generation.end = Cancel(f"{caller.workflow_id or 'its caller'}: withdrawn", True)
    else:
        _stop_waiting(waiting, caller)


def _start_waiting(record: Record, waiting: Open, caller: Caller) -> None:
    if (
        caller.activity
        and caller not in waiting.guarded
        and caller.request_id not in record.withdrawn
    ):
        waiting.guarded.append(caller)


def _stop_waiting(waiting: Open, caller: Caller) -> None:
    waiting.guarded = [each for each in waiting.guarded if each != caller]
    if waiting.owner == Workflow(caller):  # Another may be asleep, and take its place.
        waiting.owner, waiting.needs_wake = Nobody(caller), True
    if isinstance(waiting.owner, Nobody) and waiting.guarded:
        waiting.owner = Workflow(waiting.guarded[0])


def _claimed(record: Record, event: events.Claimed, at: float) -> None:
    record.attempts[:] = [
        each for each in record.attempts if each.status is not AttemptStatus.TAKEN
    ]
    record.generation.budgets = tuple(sorted({*record.generation.budgets, *event.budgets}))
    if event.stamp:
        record.stamps[record.reference] = event.stamp
    else:
        record.stamps.pop(record.reference, None)
    if record.attempts:  # An earlier send may yet appear beside this one.
        record.watched_since = at
    record.attempts.append(
        Attempt(
            number=event.attempt,
            token=event.token,
            reference=record.reference,
            request_id=record.sender.request_id if record.sender else "",
            claimed_at=at,
            deadline=event.deadline,
            status=AttemptStatus.OPEN,
            replay=event.replay,
            permitted=record.permit,
        )
    )
    deadline = max(record.last_claim.deadline, event.deadline)
    record.last_claim = LastClaim(event.attempt, at, deadline)
    sends = record.generation.sends = record.generation.sends or Sends(at, 0, keyed=True)
    sends.count, sends.account = sends.count + 1, event.account
    sends.keyed = sends.keyed and event.keyed
    # A replay spends it too: what the operator saw says nothing of a send made since.
    sends.permit = False
    record.generation.probes.first_counted = record.generation.probes.blind_at = 0
    record.generation.probes.blindness = None


def _answered(record: Record, event: events.Answered, at: float) -> None:
    attempt, sends = record.attempt(event.token), record.generation.sends
    match answer := event.answer:
        case Ok():
            if attempt:
                attempt.status = AttemptStatus.OK
            _present(record, [Match(answer.id, answer.result, event.reference)], Source.REPLY, at)
        case Ambiguous():
            if attempt and attempt.status is AttemptStatus.OPEN:
                attempt.status, attempt.refusal = AttemptStatus.DOUBTFUL, answer.refusal
                if sends:
                    sends.answered_at, sends.retry_after = at, 0
                    sends.keyed = sends.keyed and not answer.stored
        case Exists():
            if attempt:
                _exists(record, attempt, at)
                record.generation.probes.wanted = (
                    at if event.needs_probe else record.generation.probes.wanted
                )
        case NotSent() | Rejected():
            if attempt:
                _refused(record, attempt, answer, at)
        case _:
            assert_never(answer)


@rule("a name is ours only if we may have sent it")
def _exists(record: Record, attempt: Attempt, at: float) -> None:
    # After a reopening, the name may be held by the object that was reversed.
    others = [each for each in record.attempts_in_doubt if each is not attempt]
    if record.proof or (others and not (record.reopenings or record.generation.met)):
        record.attempts.remove(attempt)
        _present(record, [] if record.proof else [Match()], Source.REPLY, at)
        return
    attempt.status, record.generation.met = AttemptStatus.TAKEN, True
    if sends := record.generation.sends:
        sends.answered_at, sends.keyed = at, False


@rule("a refusal covers only its own attempt")
def _refused(record: Record, attempt: Attempt, answer: NotSent | Rejected, at: float) -> None:
    current, waiting = record.generation, record.open
    record.attempts.remove(attempt)
    if isinstance(answer, Rejected) and answer.stored and attempt.replay:
        record.attempts[:] = [it for it in record.attempts if it.reference != attempt.reference]
    if attempt.reference != record.reference or not (waiting and (sends := current.sends)):
        return
    sends.answered_at = at
    if isinstance(answer, NotSent):
        sends.retry_after = answer.retry_after or 0
        sends.permit |= attempt.permitted and attempt.number == record.last_claim.number
    if not record.attempts_in_doubt:
        waiting.needs_wake, waiting.held = waiting.needs_wake or waiting.held is not None, None
        if isinstance(answer, Rejected) and current.end is None:
            current.end = Failure(Ending.REJECTED, answer.reason)


def _probed(record: Record, waiting: Open, event: events.Probed, at: float) -> None:
    probes = record.generation.probes
    probes.first, probes.latest = probes.first or event.began, max(probes.latest, event.began)
    if not isinstance(event.result, Indeterminate):
        probes.answered = max(probes.answered, event.began)
    if event.began >= probes.wanted:
        probes.wanted = 0
    record.void += event.void
    cleared = probes.blindness is SightVerdict.UNCLEAR and isinstance(event.result, Absent)
    if event.sight and not event.sight.allows_absence:
        probes.blind_at, probes.first_counted = probes.blind_at or at, 0
        probes.blindness = event.sight
    elif (event.sight or cleared) and probes.blind_at:
        probes.blind_at, probes.blindness = 0, None
        if record.hold is Hold.BLIND:
            waiting.held, waiting.needs_wake = None, True
    if isinstance(event.result, Present):
        record.stamps |= event.stamps
        _present(record, event.result.matches, Source.PROBE, at)
    elif isinstance(event.result, Absent):
        probes.narrow = event.narrow
        if not (probes.blind_at or event.narrow):
            probes.latest_absent = max(probes.latest_absent, event.began)
        if event.counts and not (probes.first_counted or probes.blind_at):
            probes.first_counted, probes.counted_at = event.began, at


def _present(record: Record, matches: Iterable[Match], source: Source, at: float) -> None:
    """Count the objects. Counts never fall, so an object that later vanishes is not forgotten."""
    tally: dict[str, int] = {}
    for match in matches:
        reference = match.reference or record.reference
        seen = record.seen.setdefault(reference, Seen([], 0))
        # An id that an operator typed may be misspelt, and would then count as a second object.
        if match.id is not None and match.id not in seen.ids and source is not Source.OPERATOR:
            seen.ids.append(match.id)
        tally[reference] = tally.get(reference, 0) + 1
        sent = [attempt for attempt in record.attempts if attempt.reference == reference]
        receipts = sum(
            attempt.status is AttemptStatus.OK and not attempt.replay for attempt in sent
        )
        seen.count = max(seen.count, len(seen.ids), tally[reference], receipts)
        if record.proof is None and record.copies > 0:
            # The credit goes to one request: the first whose attempt can have made the object.
            able = (each for each in sent if each.status is not AttemptStatus.TAKEN)
            author = min(
                able, key=lambda attempt: attempt.status is AttemptStatus.LOST, default=None
            )
            record.proof = Proof(
                source,
                reference,
                match.id,
                match.result,
                author.number if author else None,
                author.request_id if author else None,
                at,
            )
        elif (proof := record.proof) and proof.names(reference, match.id):
            result = proof.result or match.result
            record.proof = replace(proof, destination_id=match.id, result=result)


def _prove_by_another(record: Record) -> None:
    """One of several objects has failed, and the receipt must name one that stands."""
    standing = [
        (reference, id_)
        for reference, seen in record.seen.items()
        if seen.count > seen.undone
        for id_ in [*seen.ids, None]
        if id_ is None or id_ not in seen.failed
    ]
    proof = record.proof
    if proof and standing and (proof.reference, proof.destination_id) not in standing:
        reference, id_ = standing[0]
        record.proof = replace(proof, reference=reference, destination_id=id_, result=None)
        record.generation.progress = Progressed(Stage.PENDING, None, 0)


@rule("an earlier generation's failure settles no later send")
def _doubt_outlasts(record: Record, event: events.Reversed) -> bool:
    return bool(event.failed and event.failed != record.reference and record.attempts_in_doubt)


def _found(record: Record, waiting: Open, event: events.Found, at: float) -> None:
    record.findings.append(Finding(len(record.findings) + 1, event.finding, at, event.detail))
    if event.finding is FindingKind.LOST and (sends := record.generation.sends):
        _count_loss(record.generation, sends, record.attempts_in_doubt)
        for attempt in record.attempts_in_doubt:
            attempt.status = AttemptStatus.LOST
        record.generation.probes.first_counted = 0
        record.watched_since, waiting.held = at, None


def _count_loss(current: Generation, sends: Sends, lost: list[Attempt]) -> None:
    """Absence bears out a refusal that the watch did not believe."""
    refusals = [attempt.refusal for attempt in lost]
    if refusals and isinstance(refusals[-1], Rejected):
        current.end = current.end or Failure(Ending.REJECTED, refusals[-1].reason)
    elif not (refusals and all(refusals)):
        sends.losses += 1


def _acted(record: Record, waiting: Open, event: events.Action, at: float) -> None:
    current, signature = record.generation, event.signature
    said = f"{signature.by}: {signature.reason}"
    match event:
        case events.Cancelled():
            if record.proof is None and record.failure is None:
                current.end = Cancel(said)
            if event.unverified:
                current.unverified, record.watched_since = True, at
        case events.Approved():
            current.past_budget |= bool(waiting.held and waiting.held.budget)
            current.approved, waiting.held = event.digest, None
        case events.Released():
            current.released_at, waiting.held = at, None
        case events.MarkedDistinct():
            record.resembles, record.distinct, waiting.held = None, True, None
        case events.ProbeRequested():
            current.probes.wanted = at
        case events.MarkedDone() | events.Adopted():
            if record.proof is None:
                _present(record, [Match(event.destination_id)], Source.OPERATOR, at)
            if isinstance(event, events.MarkedDone) and event.result:
                record.given_result, record.awaits_result = event.result, None
        case events.Abandoned():
            current.end, record.watched_since = Failure(Ending.ABANDONED, said), at
        case events.ResendAllowed():
            waiting.held = None
            if current.sends:
                current.sends.permit = True
        case events.Reversed():
            record.reversals += 1
            if seen := record.seen.get(
                event.failed or (record.proof and record.proof.reference) or ""
            ):
                seen.undone += 1
                seen.failed += [event.destination_id] * bool(event.failed)
            if event.by and record.proof:
                record.undone[event.by] = replace(
                    record.proof, destination_id=event.destination_id or record.proof.destination_id
                )
            if record.copies <= 0 and _doubt_outlasts(record, event):
                record.proof, current.progress, waiting.owner = None, None, Nobody(record.sender)
            elif record.copies <= 0:
                record.proof, current.end = None, Failure(Ending.REVERSED, said)
            elif event.failed:
                _prove_by_another(record)
        case events.Reopened():
            if record.binding and (current.sends or event.unverified):
                record.earlier[record.reference] = record.binding.digest
            record.reopenings += 1
            record.reference = reference_of(record.effect_id, record.reopenings)
            carried = any_unverified(in_record(record))
            fresh = Generation(Probes(), cutover_at=current.cutover_at if carried else 0)
            record.generation, record.binding, record.erased = fresh, None, False
            record.pruned = False
        case events.Resolved():
            record.findings[event.finding - 1].resolution = event
        case events.Erased():
            record.erased, record.given_result = True, None
        case _:
            assert_never(event)
