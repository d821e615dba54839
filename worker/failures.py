"""Telling a workflow whether an activity that has failed is guarded. It may know only a name."""

from collections.abc import Collection

from temporalio import activity

from onceward.core import messages
from onceward.core.messages import Failed, Message, unpack
from onceward.ledger import Ledger, facts, search
from onceward.worker.binding import Binding

_NEWEST = 200


class FailureLookup:
    def __init__(self, ledger: Ledger, known: Collection[tuple[str, str]]) -> None:
        self._ledger, self._known = ledger, known

    @activity.defn(name=messages.GUARDED)
    async def guarded(self, message: Message) -> bool | None:
        """Whether it must be run again. None if only the workers of its own queue can tell."""
        failed, info = unpack(message, Failed), activity.info()
        ledger = await self._ledger.open()  # A worker that takes no activities has not.
        queue, request_id = failed.task_queue, failed.request_id
        named = (queue, failed.activity)
        if not (named in self._known or await ledger.read(facts.guarded, *named)):
            elsewhere = info.is_local and queue != info.task_queue
            foreign = elsewhere and await Binding(ledger, activity.client, queue).is_foreign()
            return None if foreign else False
        if failed.unsettled:
            return True
        # Its failure stands if it never came to the guard, or if the guard's last word was no.
        wanted = search.Filter(workflow_id=failed.workflow_id)
        page = await ledger.read(search.find, wanted, limit=_NEWEST)
        asked = [each for each in page.records if each.knows(request_id)]
        return not all(each.refused(request_id) for each in asked) if asked else bool(page.cursor)
