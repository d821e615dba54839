"""Which of the destination's objects are an effect's own."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from onceward.core import values
from onceward.core.errors import ActionRefused
from onceward.core.model import events
from onceward.core.model.answers import Flaw, Match
from onceward.core.model.declaration import Declaration
from onceward.core.model.identity import Subject
from onceward.core.model.possible_sends import any_clearable
from onceward.core.model.record import AttemptStatus, Record, Source
from onceward.core.model.states import FindingKind, Stage
from onceward.core.protocol import restore
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


class ObjectTaken(ActionRefused):
    """Another effect already has the object with that id."""

    def __init__(self, object_id: str, claimant: Subject) -> None:
        super().__init__(taken(object_id, claimant))
        self.claimant = claimant


class Attribution(NamedTuple):
    own: list[Match]
    unclear: str = ""
    """Why another object is neither proof that it happened nor compatible with absence."""
    void: tuple[str, ...] = ()
    """Void objects that were there before the first send."""


def attribute(
    tx: Transaction, destination: str, declared: Declaration, matches: Sequence[Match]
) -> Attribution:
    """Of what a probe or a sweep found."""
    record, known = tx.record, tx.record.object_ids
    own, flawed, unclear = list[Match](), list[Match](), ""
    for match in matches:
        if match.id in known:
            own.append(match)
        elif other := claimant(tx, record.subject, destination, match.id, declared):
            if not _flawed(match, declared):
                unclear = f"{match.id} is the object of effect {other.effect_id[:12]}"
        elif match.id not in record.void:
            (flawed if _flawed(match, declared) else own).append(match)
    if any(match.id not in known for match in own):  # The send is accounted for.
        flawed = []
    awaited = _awaits_an_object(tx, declared)
    for match in flawed:
        if match.flaw is Flaw.SUSPECT:
            unclear = f"{match.id} looks failed or void; declare `progress` or `ignore`"
        elif awaited and (match.flaw or declared.by_facts):
            unclear = f"{match.id} is void, and may be what this effect's send made"
        elif awaited:
            own.append(match)
    older = [it.id for it in flawed if it.id and it.flaw is not Flaw.SUSPECT and not awaited]
    return Attribution(own, "" if record.proof else unclear, () if record.proof else (*older,))


@rule("a void object is no match before a first send")
def _awaits_an_object(tx: Transaction, declared: Declaration) -> bool:
    """Whether a send may have made an object whose id is not known."""
    unnamed = any(seen.count > len(seen.ids) for seen in tx.record.seen.values())
    return unnamed or any_clearable(restore.possible_sends(tx, declared))


def _flawed(match: Match, declared: Declaration) -> bool:
    failed = declared.progress and declared.progress.stage(match.status) is Stage.FAILED
    return bool(match.flaw or failed)


@rule("one object is one effect")
def claimant(
    tx: Transaction,
    subject: Subject,
    destination: str,
    object_id: str | None,
    declared: Declaration | None = None,
) -> Record | None:
    """Another effect that has this object. The change's `ReadSet` must name the id."""
    others = tx.shared.claimants.get((destination, object_id or ""), {}).values()
    return rival(tx.record, subject, others, declared)


def found_as(record: Record) -> str | None:
    """The id of its object, if nothing but a probe says that this is its own."""
    proof = record.proof
    if not proof or proof.source is not Source.PROBE or record.pruned:
        return None
    replied = any(
        it.status is AttemptStatus.OK and it.reference == proof.reference for it in record.attempts
    )
    return None if replied else proof.destination_id


@rule("a reply that names what a probe gave to another effect needs a person")
def check_receipt(
    tx: Transaction, destination: str, declared: Declaration, object_id: str | None
) -> None:
    """The probe came while this reply was on its way. `ReadSet.receipt` must name the id."""
    record, held = tx.record, tx.shared.claimants.get((destination, object_id or ""))
    if not held:
        return
    takers = (it for it in held.values() if found_as(it) == object_id)
    if object_id and (other := rival(record, record.subject, takers, declared)):
        detail = (
            f"{taken(object_id, other.subject)}, which only a probe committed. That effect may not "
            "have happened: look at the destination, and if so reverse and reopen it"
        )
        if all(it.detail != detail for it in record.findings):
            tx.emit(events.Found(FindingKind.CONTRADICTED, detail))


def rival(
    record: Record, subject: Subject, others: Iterable[Record], declared: Declaration | None = None
) -> Record | None:
    """The first of these that is another effect of the same type and account."""
    for other in others:
        theirs = other.subject
        if theirs.effect_id == subject.effect_id or theirs.effect_type != subject.effect_type:
            continue
        if declared and declared.account(subject.scope) == declared.account(theirs.scope):
            return other
        if not declared and _may_share_account(record, other):
            return other
    return None


def taken(object_id: str, by: Subject) -> str:
    return (
        f"{object_id} is also the id of {', '.join(by.identity.values())} "
        f"({by.effect_type} in {by.scope}, effect {by.effect_id[:12]})"
    )


def _may_share_account(one: Record, other: Record) -> bool:
    """A claim records its `scopes` entry, so this needs no configuration."""
    ours, theirs = one.generation.sends, other.generation.sends
    if ours and theirs and ours.account and theirs.account:
        return ours.account == theirs.account
    entry = (ours and ours.account) or (theirs and theirs.account) or "*"
    return all(fnmatchcase(each.subject.scope, entry) for each in (one, other))


@rule("an id that the request gave names no second object")
def new_id(tx: Transaction, object_id: str | None, probed_with: str | None = None) -> str | None:
    """A probe may read what the request named, such as a container that the send publishes.

    The fields that it `probed_with` serve if the effect has been pruned meanwhile.
    """
    known = tx.record.object_ids
    if not known or object_id in known or not (payload := tx.payload() or probed_with):
        return object_id
    given = {str(value) for value in values.loads(payload).values()}
    return None if given & {object_id, *known} else object_id
