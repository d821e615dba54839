"""Telling a workflow whether an activity that has failed is guarded. It may know only a name."""

from collections.abc import Collection

from temporalio import activity

from onceward.activities.pairing import Pairing
from onceward.core import messages
from onceward.core.messages import Failed, Message, unpack
from onceward.ledger import Ledger, facts, search

_NEWEST = 200


class Failures:
    def __init__(
        self, ledger: Ledger, pairing: Pairing, known: Collection[tuple[str, str]]
    ) -> None:
        self._ledger, self._pairing, self._known = ledger, pairing, known

    @activity.defn(name=messages.GUARDED)
    async def guarded(self, message: Message) -> bool | None:
        """None if only the workers of the activity's own queue can tell."""
        failed, info = unpack(message, Failed), activity.info()
        ledger = await self._ledger.open()  # A worker that takes no activities has not.
        named = (failed.task_queue, failed.activity)
        if not (named in self._known or await ledger.read(facts.guarded, *named)):
            elsewhere = failed.unanswered and info.is_local and failed.task_queue != info.task_queue
            foreign = elsewhere and await self._pairing.foreign(
                activity.client(), failed.task_queue
            )
            return None if foreign else False
        if failed.unanswered:  # An attempt may still be running, and not have reached the ledger.
            return True
        # If it failed before it ever came to the guard, it would only do so again.
        wanted = search.Filter(workflow_id=failed.workflow_id)
        page = await ledger.read(search.find, wanted, limit=_NEWEST)
        return bool(page.cursor) or any(it.knows(failed.request_id) for it in page.records)
