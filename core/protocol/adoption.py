"""Recording an effect that happened before Onceward."""

from enum import StrEnum

from onceward.core.model import events
from onceward.core.model.callers import Signature
from onceward.core.model.effects import Intent, Route
from onceward.core.model.states import State
from onceward.core.protocol import objects
from onceward.core.protocol.admit import differing
from onceward.core.protocol.transaction import Transaction


class Adoption(StrEnum):
    NEW = "new"
    KNOWN = "known"
    DIFFERS = "differs"


def adopt(
    tx: Transaction, route: Route, intent: Intent, found_as: str | None, by: Signature | None
) -> tuple[Adoption, str]:
    """The verdict, and how it differs. With no signature, nothing is recorded."""
    record, proof = tx.record, tx.record.proof
    if fields := differing(record, intent, tx.salt):
        return Adoption.DIFFERS, f"the ledger has another {', '.join(fields)}"
    if proof and found_as and proof.destination_id not in (None, found_as):
        return Adoption.DIFFERS, f"the ledger has it as {proof.destination_id}"
    if proof:
        return Adoption.KNOWN, ""
    if record.state not in (None, State.PERSISTED) or record.reopenings:
        return Adoption.DIFFERS, f"the ledger has it as {record.state}; decide it by hand"
    other = objects.claimant(tx, intent.subject, route.destination, found_as, route.declaration)
    if other and found_as:
        return Adoption.DIFFERS, objects.taken(found_as, other.subject)
    if by:
        tx.name(intent.subject, route.destination)
        tx.bind(intent)
        tx.emit(events.Adopted(by, found_as))
    return Adoption.NEW, ""
