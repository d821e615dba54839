"""Shrinking a settled effect to what a repeat, a search and a sweep need."""

from onceward.core.model import events
from onceward.core.model.possible_sends import any_clearable, in_record
from onceward.core.model.record import Failure, Record
from onceward.core.model.states import OutcomeKind, Stage
from onceward.core.model.tombstones import Made, Tombstone
from onceward.core.protocol import operator_actions
from onceward.core.rules import rule

_REASON = 80


@rule("only what is at rest is pruned")
def prunable(record: Record) -> bool:
    """Budgets, the sight check and whatever is followed are for the ledger to rule out."""
    unsure = any_clearable(in_record(record)) or record.progress is Stage.PENDING
    return operator_actions.at_rest(record) and not (record.attention or unsure)


@rule("a tombstone still knows what happened")
def tombstone_of(record: Record) -> Tombstone:
    def number(reference: str) -> int:
        return int(reference.split("_")[2]) if reference.count("_") == 2 else 0

    made = tuple(
        Made(
            (*it.ids,),
            number(ref),
            record.stamps.get(ref),
            it.count - len(it.ids),
            it.undone,
            (*it.failed,),
        )
        for ref, it in record.seen.items()
    )
    proof, end, standing, ended = record.proof, record.generation.end, None, None
    if proof and (proof.destination_id, number(proof.reference)) != (
        next(iter(made[0].ids), None),
        made[0].reopening,
    ):
        standing = (number(proof.reference), proof.destination_id)
    if end and not proof:
        cancel = "withdrawn" if record.renewable else "cancelled"
        ended = (end.ending if isinstance(end, Failure) else cancel, end.reason[:_REASON])
    material = record.binding.material if record.binding else None
    history = (
        record.version,
        made,
        ended,
        record.reopenings,
        standing,
        record.generation.unverified,
    )
    undone = {by: (it.reference, it.destination_id) for by, it in record.undone.items()}
    asked = ((*record.withdrawn,), record.workflow if ended else None, _denied(record))
    return Tombstone(record.subject.identity, material, *history, record.reverses, undone, *asked)


@rule("a tombstone still knows who was denied")
def _denied(record: Record) -> tuple[str, ...]:
    answers = (key.partition(":") for key in record.recent_answers)
    return tuple(request_id for kind, _, request_id in answers if kind == OutcomeKind.DENIED)


@rule("a tombstone's denial is stored")
def must_be_stored(event: events.Event) -> bool:
    """Whether it brings a pruned effect back. A repeat is only answered."""
    if not isinstance(event, events.Decided):
        return True
    return event.outcome is OutcomeKind.DENIED and event.caller.workflow_id is not None
