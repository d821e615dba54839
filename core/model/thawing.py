"""The record for which a stub stands."""

from onceward.core.model import events
from onceward.core.model.identity import reference_of
from onceward.core.model.record import Cancel, Ending, Failure, Proof, Record, Seen, Source


def thaw(record: Record, event: events.Pruned, at: float) -> None:
    stub, current = event.stub, record.round
    record.subject, record.destination, record.created_at = event.subject, event.destination, at
    record.version = record.news = stub.version
    record.reopenings, record.reverses, current.unverified = (
        stub.reopenings,
        stub.reverses,
        stub.unverified,
    )
    record.binding = None if stub.material is None else events.Bound("", stub.material)
    record.erased = record.pruned = True
    for made in stub.made:
        reference = reference_of(record.effect_id, made.reopening)
        record.seen[reference] = Seen(
            [*made.ids], len(made.ids) + made.unnamed, made.undone, [*made.failed]
        )
        record.stamps |= {reference: made.stamp} if made.stamp else {}
        record.reversals += made.undone
    record.undone = {by: Proof(Source.PROBE, *it, at=at) for by, it in stub.undone.items()}
    if stub.end:
        ending, reason = stub.end
        if ending in ("cancelled", "withdrawn"):
            current.end = Cancel(reason, renewable=ending == "withdrawn")
        else:
            current.end = Failure(Ending(ending), reason)
        record.withdrawn, record.workflow = [*stub.withdrawn], stub.workflow
    else:
        number, id_ = stub.standing or (stub.made[0].reopening, next(iter(stub.made[0].ids), None))
        record.proof = Proof(Source.PROBE, reference_of(record.effect_id, number), id_, at=at)
