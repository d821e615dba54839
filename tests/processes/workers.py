"""What runs in the worker processes, with the points at which one kills or freezes itself."""

import asyncio
import os
from contextlib import suppress
from enum import StrEnum

from temporalio import workflow
from temporalio.worker import PollerBehaviorSimpleMaximum

from onceward import Onceward, Receipt, perform
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, shop
from onceward.core.model.effects import Effect, Identity
from onceward.core.model.outcomes import Outcome
from onceward.core.protocol.next_actions import Claim

STRUCK = "struck at"


class Keyed(Effect, name="keyed"):
    order_id: Identity[str]


class Bounded(Effect, name="bounded"):
    order_id: Identity[str]


class Blind(Effect, name="blind"):
    order_id: Identity[str]


KINDS = {"keyed": Keyed, "bounded": Bounded, "blind": Blind}


@workflow.defn
class Ask:
    @workflow.run
    async def run(self, kind: str, order_id: str) -> Receipt:
        return await perform(KINDS[kind](order_id=order_id), scope=SCOPE)


class Point(StrEnum):
    BEFORE_CLAIM = "before-claim"
    INSIDE_CLAIM = "inside-claim"
    AFTER_CLAIM = "after-claim"
    AFTER_SEND = "after-send"
    AFTER_RECEIPT = "after-receipt"


def routes(base_url, send_timeout=2, settle_within=1):
    # The effect that is struck is its ledger's first, so the probe has no witness.
    bound = {"settle_within": settle_within, "max_resends": 5, "sight_check": False}
    return {
        Keyed: shop(base_url, Profile.C1, send_timeout=send_timeout),
        Bounded: shop(base_url, Profile.C2, send_timeout=send_timeout, **bound),
        Blind: shop(base_url, Profile.C3, send_timeout=send_timeout),
    }


def setup(ledger, base_url, trap=None, **options):
    plugin = Onceward(ledger, routes(base_url, **options), reconcile_every=None)
    options = {"plugins": [plugin], "workflows": [Ask]}
    if trap:
        Trap(*trap).lay(plugin.engine)
        # Each poll that a frozen worker left open swallows a task until that task times out.
        options |= {
            "activity_task_poller_behavior": PollerBehaviorSimpleMaximum(1),
            "workflow_task_poller_behavior": PollerBehaviorSimpleMaximum(2),
        }
    return options


class Trap:
    """Signals its own process, once, when one effect of each kind has reached the point."""

    def __init__(self, point, signal):
        self._point, self._signal = point, signal
        self._gathered, self._arrived = set(), 0
        self._ready, self._sprung = asyncio.Event(), asyncio.Event()
        self._struck = False

    def lay(self, engine):
        engine.perform = self._around_perform(engine.perform)
        engine.ledger.apply = self._around_apply(engine.ledger.apply)
        for destination in engine.routes.destinations.values():
            destination.send = self._around_send(destination.send)

    def _around_perform(self, perform):
        async def together(intent, *rest, **options):
            # They start together, so that no claim runs out while it waits for the others.
            self._gathered.add(intent.subject.effect_id)
            if len(self._gathered) == len(KINDS):
                self._ready.set()
            await self._ready.wait()
            return await perform(intent, *rest, **options)

        return together

    def _around_apply(self, apply):
        async def trapped(effect_id, change, *rest):
            def locked(tx):
                result = change(tx)
                if self._point == Point.INSIDE_CLAIM and isinstance(result, Claim):
                    self._strike()
                return result

            await self._reach(Point.BEFORE_CLAIM)
            result = await apply(effect_id, locked, *rest)
            if isinstance(result, Claim):
                await self._reach(Point.AFTER_CLAIM)
            elif isinstance(result, Outcome) and result.receipt:
                await self._reach(Point.AFTER_RECEIPT)
            return result

        return trapped

    def _around_send(self, send):
        async def trapped(outbound):
            answer = await send(outbound)
            await self._reach(Point.AFTER_SEND)
            return answer

        return trapped

    async def _reach(self, point):
        if point != self._point:
            return
        self._arrived += 1
        if self._arrived == len(KINDS):
            self._strike()
            self._sprung.set()
        # The send's timer fires on thawing, and must not discard an answer already in hand.
        with suppress(asyncio.CancelledError):
            await self._sprung.wait()

    def _strike(self):
        if not self._struck:
            self._struck = True
            print(STRUCK, self._point, flush=True)
            os.kill(os.getpid(), self._signal)
