"""One effect that undoes another, as a refund does a charge."""

from onceward.core.model import events
from onceward.core.model.callers import Signature
from onceward.core.model.record import Record
from onceward.core.model.states import FindingKind
from onceward.core.protocol.transaction import Transaction


def follow(tx: Transaction, undoer: Record) -> None:
    """Bring the undone effect into line with its undoer, in the same transaction."""
    record, target, by = tx.record, undoer.reverses, undoer.effect_id
    if by in record.undone and not undoer.proof:
        tx.emit(events.Reinstated(by))
        if record.copies > 1:
            detail = f"{record.copies} objects exist, since a reversal did not hold"
            tx.emit(events.Found(FindingKind.DUPLICATE, detail))
    elif target and undoer.proof and record.proof and by not in record.undone:
        # An object is reversed once, and says nothing of the one that a reopening made.
        same = record.stamp(record.proof.reference) == target.reference
        undone = (
            it.destination_id
            for it in record.undone.values()
            if it.reference == record.proof.reference
        )
        if same and target.destination_id not in undone:
            signature = Signature(undoer.subject.effect_type, f"reversed by effect {by[:12]}")
            tx.emit(events.Reversed(signature, by, target.destination_id))
