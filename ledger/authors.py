"""Whose request made an effect happen."""

from sqlalchemy import Connection

from onceward.core.model.events import Decided
from onceward.ledger import history, search


def another(connection: Connection, effect_id: str, workflow_id: str | None) -> bool:
    """Whether some other workflow's did. What the service sent, or a probe found, is anyone's."""
    found = history.history(connection, effect_id)
    if not (found and (proof := found.record.proof)):
        return False
    if found.record.pruned:  # Of its callers, only the ids of the workflows are left.
        return not search.count(connection, search.Filter(effect_id, workflow_id=workflow_id))
    callers = (it.event.caller for it in found.entries if isinstance(it.event, Decided))
    author = next((it for it in callers if it.request_id == proof.request_id), None)
    return author is not None and author.workflow_id not in (None, workflow_id)
