"""A new effect that may be a known one under another spelling or name waits for a person.

They are never merged, since some ids do differ only in case.
"""

from onceward.core.model import events, lookalikes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import Intent, Route
from onceward.core.model.record import Record
from onceward.core.model.states import Hold
from onceward.core.protocol.transaction import Transaction
from onceward.core.rules import rule


def is_opening(record: Record) -> bool:
    """Whether a request would open it, and nobody has compared it with others."""
    fresh = record.renewable or record.state is None
    return fresh and not (record.resembles or record.distinct)


@rule("a look-alike is not sent without a person")
def compare(tx: Transaction, route: Route, intent: Intent, caller: Caller) -> None:
    record, subject = tx.record, intent.subject
    if not is_opening(record) or caller.request_id in record.withdrawn:
        return
    for candidates in tx.shared.lookalikes.get(subject.effect_id, ()):
        for other in candidates.values():
            another = other.effect_id != subject.effect_id and not other.resembles
            if (
                another
                and other.state
                and lookalikes.agree(subject, other.subject, route.effect_type.exact)
            ):
                tx.name(subject, route.destination)
                tx.emit(events.LookalikeFound(other.subject, other.state))
                return


def hold_renamed(tx: Transaction) -> None:
    """Its type's name is no longer served. A worker that does serve it carries on as usual."""
    if tx.record.open and tx.record.hold is not Hold.RENAMED:
        tx.emit(events.Held(Hold.RENAMED))
