"""An operator who acts at awkward moments, and whose statements about the destination are true."""

import asyncio
from contextlib import suppress

from onceward.core import actions
from onceward.core.actions import Detail, Result, Verb
from onceward.core.callers import Signature
from onceward.core.controls import Order, Target
from onceward.core.errors import ActionRefused
from onceward.ledger import controls

BY = Signature("operator", "simulated")


class Person:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.cancelled = set()
        self.paused = self.revoked = self.branch_cancelled = False
        self.away = False
        """Between a backup and its restore. What was decided then would have to be repeated."""

    async def meddle(self):
        if self.away:
            return
        subject = self.random.choice(self.world.intents).subject
        choice = self.random.random()
        if choice < 0.12:
            self._cancel(subject)
        elif choice < 0.27:
            self._order()
        else:
            await self._decide(subject.effect_id)
        self.world.cluster.wake()

    def resume(self):
        if self.paused:
            self.paused = not controls.lift(self.world.store, Order.PAUSE, Target.ALL, "", BY)

    def _order(self):
        store, choice = self.world.store, self.random.random()
        if self.paused:
            self.resume()
        elif choice < 0.4:
            self.paused = bool(controls.place(store, Order.PAUSE, Target.ALL, "", BY))
        elif choice < 0.7:
            self.revoked = bool(controls.place(store, Order.BLOCK, Target.GRANT, "grant", BY))
        else:
            self.branch_cancelled = bool(controls.place(store, Order.BLOCK, Target.BRANCH, "a", BY))

    def _cancel(self, subject):
        world = self.world
        result = world.apply(subject.effect_id, lambda draft: actions.cancel(draft, subject, BY))
        self.cancelled.add(subject.effect_id)
        if result is Result.CANCELLED and not world.plan.broken:
            happened = world.provider.happened(subject.effect_id)
            world.judge.require(not happened, 'told "cancelled", yet it happened')

    async def _decide(self, effect_id):
        world, provider = self.world, self.world.provider
        record = world.record(effect_id)
        live, absent = provider.live(effect_id), not provider.happened(effect_id)
        at_rest = effect_id not in provider.in_flight and record.last_deadline < world.clock()
        true = {
            Verb.MARK_DONE: live and live[-1].reference == record.reference,
            Verb.RESEND: absent,
            Verb.RELEASE: absent,
            Verb.ABANDON: absent,
            Verb.REOPEN: absent or world.plan.broken,
            Verb.REVERSE: len(live) == 1 and at_rest and not world.plan.broken,
            Verb.PROBE: world.plan.probes and self.random.random() < 0.2,
        }
        if not (verbs := [verb for verb in actions.legal(record) if true.get(verb)]):
            return
        verb = self.random.choice(verbs)
        if verb in (Verb.RESEND, Verb.ABANDON):  # The world moves on while a person thinks.
            await asyncio.sleep(self.random.uniform(0, 3))
        with suppress(ActionRefused):
            if self.away or (
                world.restored and verb is Verb.RESEND and provider.happened(effect_id)
            ):
                return
            world.apply(effect_id, lambda d: actions.act(d, verb, BY, record.version, Detail()))
            if verb is Verb.REVERSE:
                live[0].undone = True
            if verb is Verb.REOPEN:
                self.cancelled.discard(effect_id)
