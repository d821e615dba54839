"""An operator who acts at awkward moments, and whose statements about the destination are true."""

import asyncio
from contextlib import contextmanager, suppress

from onceward.core.errors import ActionRefused
from onceward.core.model.callers import Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.identity import stamp_of
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import ActionResult, Detail, Verb
from onceward.core.protocol.watermarks import FORGOTTEN_REOPENINGS
from onceward.ledger import controls
from onceward.ledger.history import history
from tests.simulator.encryption import plain

BY = Signature("operator", "simulated")


class Person:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.cancelled, self.approved, self.approvals = set(), set(), 0
        self.paused = self.revoked = self.branch_cancelled = self.probed = False
        self.away = self.doomed = False
        """Between a backup and its restore, when whatever is decided will be forgotten."""
        self.forgotten_reopenings, self.resent = 0, set()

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
            controls.lift(world.store, ControlKind.RESTORE, Target.ALL, "", BY)
            world.cluster.wake()

    async def meddle(self):
        if self.away:
            return
        subject = self.random.choice(self.world.intents).subject
        choice = self.random.random()
        if choice < 0.12:
            self.cancel(subject)
        elif choice < 0.27:
            self._order()
        else:
            await self._decide(subject.effect_id)
        self.world.cluster.wake()

    async def redo(self):
        if not self.away:
            await self._decide(self.world.intents[0].subject.effect_id, (Verb.REVERSE, Verb.REOPEN))
            self.world.cluster.wake()

    async def attend(self, record):
        """Work on the list of what needs a person, and on nothing else."""
        if record.attention:
            verbs = (Verb.APPROVE, Verb.MARK_DONE, Verb.RESEND, Verb.RELEASE, Verb.ABANDON)
            await self._decide(record.effect_id, verbs, then_reopen=False)
            self.world.cluster.wake()

    async def reopen_failures(self):
        ids = [each.subject.effect_id for each in self.world.intents]
        failed = [each for each in ids if self.world.record(each).progress == "failed"]
        for effect_id in failed:
            await self._decide(effect_id, [Verb.REOPEN])
        return failed

    def resume(self):
        if self.paused:
            self.paused = not controls.lift(self.world.store, ControlKind.PAUSE, Target.ALL, "", BY)

    def approve_all(self):
        records = [self.world.record(each.subject.effect_id) for each in self.world.intents]
        waiting = [record for record in records if Verb.APPROVE in operator_actions.legal(record)]
        approved = []
        for record in waiting:
            with suppress(ActionRefused):  # Its caller has gone, and so has its authority.
                self.act(Verb.APPROVE, record)
                approved.append(record.effect_id)
        return approved

    def act(self, verb, record):
        world, effect_id = self.world, record.effect_id
        detail = world.transfers.detail(verb, record) if world.plan.guarded else Detail()
        world.apply(effect_id, lambda d: operator_actions.act(d, verb, BY, record.version, detail))
        self.probed |= verb is Verb.PROBE
        if verb is Verb.APPROVE:
            with world.store.engine.connect() as connection:
                found = history(connection, effect_id)
            shown = plain((found.payloads | found.encoded)[record.binding.digest])
            self.approved.add((record.reference, shown))
            self.approvals += 1
            if record.held and record.held.budget:
                stamps = (record.reference, stamp_of(record.reference, "hex:16"))
                world.judge.passed.update(stamps)

    def _order(self):
        store, choice = self.world.store, self.random.random()
        if self.paused:
            self.resume()
        elif choice < 0.4 and self.world.plan.blind != "frozen index":  # It would stop the beacons.
            self.paused = bool(controls.place(store, ControlKind.PAUSE, Target.ALL, "", BY))
        elif choice < 0.7:
            self.revoked = bool(controls.place(store, ControlKind.BLOCK, Target.GRANT, "grant", BY))
        else:
            self.branch_cancelled = bool(
                controls.place(store, ControlKind.BLOCK, Target.BRANCH, "a", BY)
            )

    def cancel(self, subject):
        world = self.world
        result = world.apply(subject.effect_id, lambda tx: operator_actions.cancel(tx, subject, BY))
        self.cancelled.add(subject.effect_id)
        if result is ActionResult.CANCELLED and not world.plan.broken:
            happened = world.provider.happened(subject.effect_id)
            world.judge.require(not happened, 'told "cancelled", yet it happened')

    async def _decide(self, effect_id, among=Verb, then_reopen=True):
        world, provider = self.world, self.world.provider
        record = world.record(effect_id)
        live, absent = provider.live(effect_id), not provider.happened(effect_id)
        at_rest = not provider.arriving(effect_id) and record.last_claim.deadline < world.clock()
        stuck = record.proof or not then_reopen  # Its object may be a forgotten reopening's.
        true = {
            Verb.APPROVE: True,
            Verb.MARK_DONE: live and (live[-1].reference == record.reference or stuck),
            Verb.RESEND: absent,
            Verb.RELEASE: absent,
            Verb.ABANDON: absent,
            Verb.REOPEN: (absent or world.plan.broken or world.restores) and self._may_reopen(),
            # A reversal that is forgotten has to be recorded again.
            Verb.REVERSE: len(live) == 1
            and at_rest
            and live[0].id != "obj_old"
            and not (world.plan.broken or self.doomed or world.plan.confusion == "container"),
            Verb.PROBE: world.plan.probes and self.random.random() < 0.2,
        }
        if not (
            verbs := [
                verb for verb in operator_actions.legal(record) if true.get(verb) and verb in among
            ]
        ):
            return
        verb, restores = self.random.choice(verbs), world.restores
        if verb in (Verb.RESEND, Verb.ABANDON):  # The world moves on while a person thinks.
            await asyncio.sleep(self.random.uniform(0, 3))
        if (
            world.restores != restores or self.away
        ):  # Versions are counted again, so this one means nothing.
            return
        with suppress(ActionRefused):
            self.act(verb, record)
            if verb is Verb.REVERSE:
                live[0].undone = True
            if verb is Verb.RESEND:
                self.resent.add(effect_id)
            if verb is Verb.REOPEN:
                self.resent.discard(effect_id)
                self.cancelled.discard(effect_id)
                self.forgotten_reopenings += self.doomed
                if record.pruned:  # It is for the next request, and each one counts as that.
                    world.judge.waiting[effect_id].clear()
            elif then_reopen and verb in (
                Verb.REVERSE,
                Verb.ABANDON,
            ):  # Usually done in order to send it afresh.
                await self._decide(effect_id)

    def _may_reopen(self):
        """Past this, it takes Temporal's copy to remember them, which may be a moment behind."""
        return not self.doomed or self.forgotten_reopenings < FORGOTTEN_REOPENINGS
