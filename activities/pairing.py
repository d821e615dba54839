"""One ledger for each task queue. With two, each would send what the other had already sent."""

import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from temporalio import activity
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode

from onceward.activities import dispatch
from onceward.activities.notes import Notes
from onceward.core import messages
from onceward.core.errors import ConfigError, LedgerUnavailable, WrongLedger
from onceward.core.messages import Message
from onceward.ledger import Ledger, facts

ANSWER_WITHIN = timedelta(seconds=3)
log = logging.getLogger("onceward.pairing")
_HELD = {"held": True}
_SIGN = " ledger "
# Temporal lists a poller for minutes after it has gone. These are this process's, and have.
_ended: set[str] = set()


class Pairing:
    """With `strict`, a queue stays with its ledger even while none of its workers runs."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.strict = ledger, False
        self._known: dict[str, set[str]] = {}
        """For each queue that was checked, the workers of other ledgers that had gone by then."""

    @activity.defn(name=messages.WHICH)
    async def which(self) -> Message:
        return {"id": await self._ledger.read(facts.ledger_id), "at": self._ledger.database.label}

    @asynccontextmanager
    async def identity(self, base: str) -> AsyncIterator[str]:
        """For a worker on the queue beside the user's, so that others can tell its ledger."""
        name = f"{base}{_SIGN}{(await self.which())['id']}"
        _ended.discard(name)
        try:
            yield name
        finally:
            _ended.add(name)

    async def check(self, client: Client, queue: str) -> None:
        """Raise `WrongLedger`, unless this ledger may serve the queue."""
        if queue in self._known:
            return
        ours, notes = await self.which(), Notes(lambda: client)
        theirs = await notes.read(_name(queue)) if self.strict else {}
        self._agree(queue, ours, theirs)
        if strangers := await _strangers(client, queue, ours):
            self._agree(queue, ours, await _living(client, queue))
        if self.strict and not theirs and not await notes.create(_name(queue), ours | _HELD):
            self._agree(queue, ours, await notes.read(_name(queue)))
        self._known[queue] = strangers

    async def check_again(self, client: Client, queue: str) -> None:
        """Workers that start at the same moment don't see each other at first."""
        with suppress(RPCError, LedgerUnavailable):
            ours = await self.which()
            for name in await _strangers(client, queue, ours) - self._known[queue]:
                worker, _, theirs = name.rpartition(_SIGN)
                self._agree(queue, ours, {"id": theirs, "at": f"the worker {worker}"})

    async def pin(self, client: Client, queue: str) -> Message:
        """Make this the queue's ledger. Returns the one that it replaces, if any.

        A plugin never replaces the service's, which would then be the one to refuse.
        """
        notes = Notes(lambda: client)
        ours, before = await self.which(), await pinned(notes, queue)
        if before.get("id") == ours["id"]:
            return {}
        if before.get("held") and not self.strict:
            log.warning("%s", refusal(queue, ours, before))
            return {}
        await notes.write(_name(queue), ours | (_HELD if self.strict else {}))
        return before

    async def foreign(self, client: Client, queue: str) -> bool:
        """Whether another ledger serves the queue."""
        ours, theirs = await self.which(), await pinned(Notes(lambda: client), queue)
        return theirs["id"] != ours["id"] if theirs else bool(await _strangers(client, queue, ours))

    @staticmethod
    def _agree(queue: str, ours: Message, theirs: Message) -> None:
        if theirs and theirs["id"] != ours["id"]:
            raise WrongLedger(refusal(queue, ours, theirs))


async def switch(ledger: Ledger, client: Client | None, queue: str) -> tuple[Message, Message]:
    """The queue's ledger from now on, and the one before it, whose workers must have stopped."""
    pairing = Pairing(ledger)
    with suppress(RPCError):
        if client:
            try:
                await pairing.check(client, queue)
            except WrongLedger:
                raise ConfigError(
                    f"a worker of another ledger still serves {queue}; stop it first"
                ) from None
            pairing.strict = True
            return await pairing.which(), await pairing.pin(client, queue)
    raise ConfigError("Temporal keeps the ledger's id, and does not answer")


async def pinned(notes: Notes, queue: str) -> Message:
    return await notes.read(_name(queue))


def refusal(queue: str, ours: Message, theirs: Message) -> str:
    return (
        f"the task queue {queue} is served by the ledger {theirs['id']} ({theirs['at']}), but "
        f"this is the ledger {ours['id']} ({ours['at']}), which knows nothing of what that one "
        "has sent. Give every process the same ledger. To change it on purpose, stop the other's "
        "workers and run `onceward switch-ledger`."
    )


def _name(queue: str) -> str:
    return f"onceward-ledger-{queue}"


async def _strangers(client: Client, queue: str, ours: Message) -> set[str]:
    kind = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
    try:
        names = {it.identity for it in await dispatch.pollers(client, messages.beside(queue), kind)}
    except RPCError as error:
        if error.status not in (RPCStatusCode.UNIMPLEMENTED, RPCStatusCode.PERMISSION_DENIED):
            raise
        return set()
    return {it for it in names - _ended if _SIGN in it and not it.endswith(ours["id"])}


async def _living(client: Client, queue: str) -> Message:
    with suppress(WorkflowFailureError):
        found: Message = await client.execute_workflow(
            messages.WHICH_WORKFLOW,
            id=f"onceward-which-{uuid.uuid4().hex}",
            task_queue=messages.beside(queue),
            execution_timeout=ANSWER_WITHIN,
        )
        return found
    return {}
