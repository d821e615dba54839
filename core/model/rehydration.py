"""The record for which a tombstone stands."""

from onceward.core.model import events
from onceward.core.model.identity import reference_of
from onceward.core.model.record import (
    Cancel,
    Ending,
    Failure,
    Proof,
    Record,
    Seen,
    Source,
    answer_key,
)
from onceward.core.model.states import OutcomeKind


def rehydrate(record: Record, event: events.Pruned, at: float) -> None:
    tombstone, current = event.tombstone, record.generation
    record.subject, record.destination, record.created_at = event.subject, event.destination, at
    record.version = record.notable_version = tombstone.version
    record.reopenings = tombstone.reopenings
    record.reference = reference_of(record.effect_id, record.reopenings)
    record.reverses = tombstone.reverses
    current.unverified = tombstone.unverified
    record.binding = None if tombstone.material is None else events.Bound("", tombstone.material)
    record.erased = record.pruned = True
    for made in tombstone.made:
        reference = reference_of(record.effect_id, made.reopening)
        record.seen[reference] = Seen(
            [*made.ids], len(made.ids) + made.unnamed, made.undone, [*made.failed]
        )
        record.stamps |= {reference: made.stamp} if made.stamp else {}
        record.reversals += made.undone
    record.undone = {by: Proof(Source.PROBE, *it, at=at) for by, it in tombstone.undone.items()}
    record.withdrawn, record.workflow = [*tombstone.withdrawn], tombstone.workflow
    record.recent_answers = [answer_key(it, OutcomeKind.DENIED) for it in tombstone.denied]
    if tombstone.end:
        ending, reason = tombstone.end
        if ending in ("cancelled", "withdrawn"):
            current.end = Cancel(reason, renewable=ending == "withdrawn")
        else:
            current.end = Failure(Ending(ending), reason)
    else:
        number, id_ = tombstone.standing or (
            tombstone.made[0].reopening,
            next(iter(tombstone.made[0].ids), None),
        )
        record.proof = Proof(Source.PROBE, reference_of(record.effect_id, number), id_, at=at)
