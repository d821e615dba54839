"""An operator who acts at awkward moments, and whose statements about the destination are true."""

import asyncio
from contextlib import contextmanager, suppress

from onceward.core import actions
from onceward.core.actions import Detail, Result, Verb
from onceward.core.callers import Signature
from onceward.core.controls import Order, Target
from onceward.core.errors import ActionRefused
from onceward.core.protocol import FORGOTTEN_REOPENINGS
from onceward.ledger import controls

BY = Signature("operator", "simulated")


class Person:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.cancelled = set()
        self.paused = self.revoked = self.branch_cancelled = False
        self.doomed = False
        """Between a backup and its restore, when whatever is decided will be forgotten."""
        self.forgotten_reopenings = 0

    @contextmanager
    def forgetting(self):
        kept = set(self.cancelled), self.paused, self.revoked, self.branch_cancelled
        self.doomed = True
        yield
        self.doomed = False
        self.cancelled, self.paused, self.revoked, self.branch_cancelled = kept
        self.world.cluster.wake()

    def end_restore(self):
        """Only if no request can come for an effect of which the ledger has lost every trace."""
        world = self.world
        if all(world.record(effect_id).version for effect_id in world.judge.ever_claimed):
            controls.lift(world.store, Order.RESTORE, Target.ALL, "", BY)
            world.cluster.wake()

    async def meddle(self):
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
            Verb.REOPEN: (absent or world.plan.broken or world.restores) and self._may_reopen(),
            # A reversal that is forgotten has to be recorded again.
            Verb.REVERSE: len(live) == 1 and at_rest and not (world.plan.broken or self.doomed),
            Verb.PROBE: world.plan.probes and self.random.random() < 0.2,
        }
        if not (verbs := [verb for verb in actions.legal(record) if true.get(verb)]):
            return
        verb, restores = self.random.choice(verbs), world.restores
        if verb in (Verb.RESEND, Verb.ABANDON):  # The world moves on while a person thinks.
            await asyncio.sleep(self.random.uniform(0, 3))
        if world.restores != restores:  # Versions are counted again, so this one means nothing.
            return
        with suppress(ActionRefused):
            world.apply(effect_id, lambda d: actions.act(d, verb, BY, record.version, Detail()))
            if verb is Verb.REVERSE:
                live[0].undone = True
            if verb is Verb.REOPEN:
                self.cancelled.discard(effect_id)
                self.forgotten_reopenings += self.doomed
            elif verb in (Verb.REVERSE, Verb.ABANDON):  # Usually done in order to send it afresh.
                await self._decide(effect_id)

    def _may_reopen(self):
        """Within the stated limits on what a restore can forget."""
        plan = self.world.plan
        replays_blind = plan.window and not plan.bound
        return not self.doomed or (
            self.forgotten_reopenings < FORGOTTEN_REOPENINGS and not replays_blind
        )
