"""One ledger for each task queue. With two, each would send what the other had already sent."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from msgspec import Struct, to_builtins
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from onceward.core import messages
from onceward.core.errors import ConfigError, SendsHeld, WrongLedger
from onceward.core.model.callers import Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.ledger import Ledger, controls, facts, search
from onceward.worker import workflow_calls
from onceward.worker.temporal_store import Log, TemporalStore

RECHECK_EVERY = 30.0
ANSWER_WITHIN = timedelta(seconds=3)
_SIGN = " ledger "


class LedgerName(Struct, frozen=True):
    id: str
    at: str

    def __str__(self) -> str:
        return f"{self.id} ({self.at})"


_UNKNOWN = LedgerName("unknown", "Temporal's record of it can't be read")


class Binding:
    """Between one ledger and one task queue."""

    def __init__(self, ledger: Ledger, client: Callable[[], Client], task_queue: str) -> None:
        self._ledger, self._client, self._store = ledger, client, TemporalStore(client)
        self._queue = task_queue.removesuffix(messages.SYSTEM_QUEUE_SUFFIX)
        self._name = f"onceward-ledger-{self._queue}"
        self._bound, self._check_at, self._turn = False, 0.0, asyncio.Lock()

    async def ours(self) -> LedgerName:
        return LedgerName(await self._ledger.read(facts.ledger_id), self._ledger.database.label)

    async def verify(self) -> Log[LedgerName]:
        """Raise `WrongLedger` if the queue is bound to another. This changes nothing."""
        ours, found = await self.ours(), await self._store.read(self._name, LedgerName)
        theirs = found.entries[0] if found.entries else None
        # With the record spoilt, an empty ledger is the one that is sure to have forgotten.
        if not theirs and found.unreadable:
            theirs = ours if await self._ledger.read(search.count, search.Filter(), 1) else _UNKNOWN
        if theirs and theirs.id != ours.id:
            raise WrongLedger(
                f"the task queue {self._queue} is served by the ledger {theirs}, but this is the "
                f"ledger {ours}, which knows nothing of what that one has sent. Give every process "
                "the same ledger. If that one has moved since, `onceward doctor` on it says where. "
                "To give it up on purpose, stop its workers and run "
                f"`onceward switch-ledger --task-queue {self._queue}`."
            )
        return found

    async def check(self, bind: bool = False) -> None:
        """`verify`, and write the record again if it has been lost. `bind` writes the first."""
        found, ours = await self.verify(), to_builtins(await self.ours())
        if found.open and not found.entries:
            await self._store.replace(self._name, found, ours)
        elif not (found.open or bind or self._bound or found.entries or found.unreadable):
            return
        elif not (found.open or await self._store.create(self._name, ours)):
            await self.verify()
        self._bound = True

    async def recheck(self) -> None:
        """A job: another ledger may have been bound to the queue since this worker started."""
        if time.monotonic() >= self._check_at:
            await self.check()
            self._check_at = time.monotonic() + RECHECK_EVERY

    async def require(self) -> None:
        """Before the queue's first effect. Of two ledgers that race for it, one is bound."""
        async with self._turn:
            try:
                if not self._bound:
                    await self.check(bind=True)
            except WrongLedger:
                self._check_at = 0  # The job then stops this worker.
                raise SendsHeld("this worker has another ledger than its task queue") from None
            except RPCError as error:
                raise SendsHeld(f"Temporal did not say which ledger to use: {error}") from None

    async def worker_identity(self, base: str) -> str:
        """For the system queue's worker, so that others can tell which ledger it has."""
        return f"{base}{_SIGN}{(await self.ours()).id}"

    async def is_foreign(self) -> bool:
        """Whether another ledger serves the queue."""
        try:
            found = await self.verify()
        except WrongLedger:
            return True
        return not found.entries and await self._has_other_workers()

    async def switch(self, by: Signature) -> LedgerName | None:
        """Bind the queue to this ledger, and return the one that it had."""
        try:
            return await self._switch(by)
        except RPCError as error:
            raise ConfigError(f"Temporal keeps the ledger's id, and said: {error}") from None

    async def _switch(self, by: Signature) -> LedgerName | None:
        with suppress(WrongLedger):
            await self.check(bind=True)
            return None
        if await self._has_other_workers() and await self._any_worker_answers():
            raise ConfigError(
                f"a worker of another ledger still serves {self._queue}; stop it first"
            )
        found = await self._store.read(self._name, LedgerName)
        # First, since this ledger lacks the other's sends just as a restored one would.
        await self._ledger.run(controls.place, ControlKind.RESTORE, Target.ALL, "", by)
        await self._store.replace(self._name, found, to_builtins(await self.ours()))
        return found.entries[0] if found.entries else _UNKNOWN

    async def _has_other_workers(self) -> bool:
        """Temporal lists a worker for some minutes after it has gone."""
        ours, kind = await self.ours(), TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
        try:
            found = await workflow_calls.pollers(
                self._client(), messages.system_queue(self._queue), kind
            )
        except RPCError as error:
            if error.status not in workflow_calls.REFUSED:
                raise
            return False
        return any(_SIGN in it.identity and not it.identity.endswith(ours.id) for it in found)

    async def _any_worker_answers(self) -> bool:
        ping = await self._client().start_workflow(
            messages.WHICH_WORKFLOW,
            id=f"onceward-which-{uuid.uuid4().hex}",
            task_queue=messages.system_queue(self._queue),
            execution_timeout=ANSWER_WITHIN,
        )
        # Not by its result, which the workers' codec may have encoded.
        while (status := (await ping.describe()).status) is WorkflowExecutionStatus.RUNNING:
            await asyncio.sleep(0.1)
        return status is WorkflowExecutionStatus.COMPLETED
