"""The reconciler: it leaves nothing in doubt that a probe can settle. It never sends."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from temporalio import activity
from temporalio.client import Client

from onceward.activities.engine import Engine
from onceward.activities.waiting import LONGEST_WAIT, heartbeating
from onceward.core import messages
from onceward.core.errors import CodecFailed, LedgerUnavailable
from onceward.core.model.callers import Signature
from onceward.core.model.record import Record
from onceward.core.rules import rule
from onceward.ledger import ReadSet, due_work, job_runs, spending, waiters
from onceward.worker import pruning, workflow_calls
from onceward.worker.dispatcher import Dispatcher
from onceward.worker.schedule import BACKSTOP
from onceward.worker.sweeps import sweep

log = logging.getLogger("onceward.reconciler")

PAGE = 200
# A pass stops taking new pages after this long. The next one goes on from there.
PASS_TIME = 30.0
_AFTER_CODEC_FAILURE = 30.0  # A key service is seldom down for long.
_LEEWAY = 30.0
BY_AGE = Signature("onceward", "prune_after")


class Reconciler:
    def __init__(
        self, engine: Engine, sweep_every: float, prune_after: float | None = None
    ) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._sweep_every, self._prune_after = sweep_every, prune_after

    async def due(self) -> bool:
        """Whether a pass would do anything. If not, it is noted that nothing is behind."""
        ledger, types = self._ledger, self._engine.routes.names
        now, last = await ledger.now(), await ledger.read(job_runs.last_runs)
        # A chore that is as rare as the Schedule is left to it, unless that is late.
        late = (
            now - last.get(name, 0) >= period + _LEEWAY * 2 * (period >= BACKSTOP)
            for name, (period, _) in self._chores().items()
        )
        if any(late) or await ledger.read(due_work.anything_due, types, now):
            return True
        if now - last.get(job_runs.RECONCILER, 0) >= _LEEWAY:
            await ledger.run(job_runs.record_run, job_runs.RECONCILER)
        return False

    def _chores(self) -> dict[str, tuple[float, Callable[[], Awaitable[object]]]]:
        chores: dict[str, tuple[float, Callable[[], Awaitable[object]]]] = {
            f"sweep:{name}": (self._sweep_every, partial(sweep, self._ledger, destination))
            for name, destination in self._engine.routes.destinations.items()
            if destination.lists
        }
        if age := self._prune_after:
            chores["prune"] = (min(age, BACKSTOP), partial(self._prune, age))
        return chores

    async def _prune(self, age: float) -> None:
        stop_at = asyncio.get_running_loop().time() + PASS_TIME
        async with aclosing(pruning.pages(self._ledger, age, BY_AGE)) as pages:
            async for _ in pages:
                if asyncio.get_running_loop().time() >= stop_at:
                    # The next pass goes on.
                    await self._ledger.run(job_runs.record_run, "prune", 0)
                    return

    @activity.defn(name=messages.RECONCILE)
    async def reconcile(self) -> None:
        """The next pass is its retry."""
        try:
            async with heartbeating():
                with self._engine.health.watching("reconciler"):
                    await self.run_once(activity.client(), activity.info().task_queue)
        except asyncio.CancelledError:
            if not activity.is_worker_shutdown():
                raise

    async def run_once(self, client: Client, task_queue: str) -> None:
        """A step that fails is reported, and the pass goes on."""
        loop, ledger = asyncio.get_running_loop(), self._ledger
        types, step = self._engine.routes.names, self._engine.health.watching
        dispatcher = Dispatcher(self._engine, lambda: client, task_queue)
        now, stop_at = await ledger.now(), loop.time() + PASS_TIME
        while loop.time() < stop_at:
            if due := await ledger.read(due_work.due, types, now, PAGE):
                with step("reconciler: drivers"):
                    await dispatcher.restart([it for it in due if it.accepted])
                with step("reconciler: owners"):
                    await self._notice_leavers(client, due)
                with step("reconciler: signals"):
                    await self._wake_those_with_work(client, due)
                await self._visit_all(due)
            if len(due) < PAGE:
                break
        with step("reconciler: answers"):
            await self._wake_the_answered(client)
        with step("reconciler: budgets"):
            await ledger.run(spending.tidy)
        await ledger.run(job_runs.record_run, job_runs.RECONCILER)
        for name, (period, chore) in self._chores().items():
            last = (await ledger.read(job_runs.last_runs)).get(name, 0)
            if now - last >= period - _LEEWAY * (period >= BACKSTOP):
                await ledger.run(job_runs.record_run, name)
                with step(name):
                    await chore()

    async def _wake_those_with_work(self, client: Client, due: list[Record]) -> None:
        if needs_wake := [each.effect_id for each in due if each.open and each.open.needs_wake]:
            sleepers = await self._ledger.read(waiters.sleepers, needs_wake)
            await workflow_calls.wake(client, self._ledger, sleepers)

    async def _wake_the_answered(self, client: Client) -> None:
        if answered := await self._ledger.run(waiters.remove_settled_waiters):
            # No one waits for a driver, so one with other effects to drive is left asleep.
            asleep = await self._ledger.read(waiters.sleepers, None)
            busy = {each for each in asleep if each.endswith(workflow_calls.ACCEPTED)}
            await workflow_calls.wake(client, self._ledger, answered - busy)

    async def _visit_all(self, due: list[Record]) -> None:
        errors = await asyncio.gather(*map(self._visit, due))
        with self._engine.health.watching("reconciler: probes"):
            _raise_first(list(filter(None, errors)))

    async def _visit(self, record: Record) -> Exception | None:
        try:
            await self._engine.observe(record.effect_id, record.subject.effect_type, record.version)
        except Exception as error:
            if isinstance(error, LedgerUnavailable) and not isinstance(error, CodecFailed):
                raise
            # It would otherwise come first in every pass, and keep the others waiting.
            log.exception("visit failed", extra={"effect_id": record.effect_id})
            pause = _AFTER_CODEC_FAILURE if isinstance(error, CodecFailed) else LONGEST_WAIT
            await self._ledger.apply(
                record.effect_id,
                lambda tx: setattr(tx, "visit_at", tx.now + pause),
                ReadSet(fields=False, salt="", without_codec=True),
            )
            return error
        return None

    @rule("a workflow that has ended owns nothing")
    async def _notice_leavers(self, client: Client, due: list[Record]) -> None:
        owners = {it.effect_id: it.waiter for it in due if it.waiter}
        flows = {caller.workflow_id for caller in owners.values() if caller.workflow_id}
        guarded, errors = {caller.activity for caller in owners.values()}, list[Exception]()
        gone = await workflow_calls.gone(client, flows, guarded, errors)
        # A standalone activity has no workflow to ask about. Its next attempt owns it again.
        await asyncio.gather(
            *(
                self._engine.leave(effect_id, caller)
                for effect_id, caller in owners.items()
                if not caller.workflow_id or caller.workflow_id in gone
            )
        )
        _raise_first(errors)


def _raise_first(errors: list[Exception]) -> None:
    if errors:
        raise errors[0]
