"""The reconciler: it leaves nothing in doubt that a probe can settle. It never sends."""

import asyncio
import logging

from temporalio import activity
from temporalio.client import Client

from onceward.activities import dispatch
from onceward.activities.engine import Engine
from onceward.activities.sweep import sweep
from onceward.activities.temporal import heartbeating
from onceward.core import messages
from onceward.core.errors import LedgerUnavailable
from onceward.core.messages import Ticket
from onceward.core.record import Record
from onceward.core.states import IN_DOUBT
from onceward.core.steps import LONGEST_PROBE_PAUSE
from onceward.ledger import agenda, waiters

log = logging.getLogger("onceward.reconciler")

PAGE = 200
# A pass stops taking new pages after this long. The next one goes on from there.
PASS_TIME = 30.0
LONGEST_RECHECK = 300.0


class Reconciler:
    def __init__(self, engine: Engine, sweep_every: float) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._sweep_every = sweep_every

    @activity.defn(name=messages.RECONCILE)
    async def reconcile(self) -> None:
        async with heartbeating():
            await self.run_once(activity.client(), activity.info().task_queue)

    async def run_once(self, client: Client, task_queue: str) -> None:
        loop, ledger = asyncio.get_running_loop(), self._ledger
        types = [route.rules.effect_type.name for route in self._engine.routes]
        now, stop_at = await ledger.now(), loop.time() + PASS_TIME
        while loop.time() < stop_at and (due := await ledger.read(agenda.due, types, now, PAGE)):
            await self._restart(client, task_queue, [each for each in due if each.accepted])
            if stirred := [each.effect_id for each in due if each.round.stirred]:
                await dispatch.wake(client, ledger, await ledger.read(waiters.sleepers, stirred))
            delays = await asyncio.gather(*(self._visit(record, now) for record in due))
            await ledger.run(agenda.postpone, list(zip(due, delays, strict=True)))
            if len(due) < PAGE:
                break
        await dispatch.wake(client, ledger, await ledger.run(waiters.dismiss_settled))
        await ledger.run(agenda.mark, agenda.RECONCILER)
        for name, destination in self._engine.routes.destinations.items():
            if not destination.lists:
                continue
            if (await ledger.read(agenda.marks)).get(f"sweep:{name}", 0) + self._sweep_every <= now:
                await ledger.run(agenda.mark, f"sweep:{name}")
                await sweep(ledger, destination)

    async def _visit(self, record: Record, now: float) -> float | None:
        """Probe if that is due, and return the delay until the next visit."""
        try:
            rest = await self._engine.observe(record.effect_id, record.subject.effect_type)
        except LedgerUnavailable:
            raise
        except Exception:  # It would otherwise end every pass, and keep the others waiting.
            log.exception("visit failed", extra={"effect_id": record.effect_id})
            return LONGEST_RECHECK
        if not record.accepted:
            # In a rolling deploy, another worker may have a probe that this one lacks.
            return rest.delay or (LONGEST_PROBE_PAUSE if rest.outcome.state in IN_DOUBT else None)
        # Its workflow could be terminated at any time, so it is looked in on as long as it is open.
        recheck = min(max((now - record.updated_at) / 4, 1), LONGEST_RECHECK)
        return min(rest.delay or recheck, recheck)

    async def _restart(self, client: Client, task_queue: str, accepted: list[Record]) -> None:
        """Give a workflow to each accepted effect that has none."""
        if not accepted:
            return
        ids = [record.effect_id for record in accepted]
        drivers = await self._ledger.read(waiters.workflows_of, ids)
        known = {
            id_ for each in drivers.values() for id_ in each if id_.endswith(dispatch.ACCEPTED)
        }
        live = {each for each in known if await dispatch.is_running(client, each)}
        if known - live:
            await self._ledger.run(waiters.dismiss, list(known - live))
        if tickets := [
            Ticket(record.effect_id, record.subject.effect_type)
            for record in accepted
            if live.isdisjoint(drivers[record.effect_id])
        ]:
            log.info("restarting accepted effects", extra={"count": len(tickets)})
            await dispatch.start_accepted(client, self._ledger, task_queue, tickets)
