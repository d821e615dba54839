"""A scripted operator, who acts only on what the ledger lists, and tells it only the truth."""

import asyncio
import time

from onceward.core.errors import ActionRefused, WorkflowGone
from onceward.core.model.callers import Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.states import OPEN, Attention, Hold
from onceward.core.protocol.operator_actions import Verb, legal
from onceward.guarded.decorator import spec_of
from onceward.ledger import search
from tests.transfers import plans
from tests.transfers.workers import EXAMPLE

BY = Signature("on-call", "read the bank's record")
VERBS = (Verb.MARK_DONE, Verb.RESEND, Verb.RELEASE, Verb.ABANDON)
ALL = 10_000


class OnCall:
    def __init__(self, operator, bank, script):
        self._operator, self._bank, self._script = operator, bank, script
        self.surprises = set()
        """What a truthful operator should never have been asked, or refused."""

    async def _find(self, **wanted):
        page = await self._operator.ledger.read(search.find, search.Filter(**wanted), limit=ALL)
        return page.records

    async def unfinished(self):
        """The effects that might yet be sent, or that still need a person."""
        found = [it for state in OPEN for it in await self._find(state=state)]
        return {_name(it) for it in found + await self._find(needs_person=True)}

    async def timelines(self):
        """Every event in the ledger, to explain a failure once the database has gone."""
        for record in await self._find():
            for entry in (await self._operator.ledger.history(record.effect_id)).entries:
                yield f"{_name(record)} {entry.at:.2f} {entry.event}\n"

    async def attend(self):
        """Until cancelled."""
        noticed = {}
        while True:
            now, listed = time.monotonic(), await self._find(needs_person=True)
            noticed = {it.effect_id: noticed.get(it.effect_id, now) for it in listed}
            for record in listed:
                plan = self._script.plans[record.subject.identity["transfer_id"]]
                if now >= noticed[record.effect_id] + plan.operator_delay:
                    del noticed[record.effect_id]
                    await self._decide(record, plan)
            await asyncio.sleep(0.5)

    async def _decide(self, record, plan):
        if record.attention in (Attention.FINDING, Attention.UNOWNED, Attention.APPROVAL):
            self.surprises.add(f"{_name(record)} was listed as {record.attention}")
            return
        step, given = record.subject.effect_type.removeprefix("bank."), {}
        if made := self._bank.made(plan.transfer.transfer_id, step):
            verb, given = Verb.MARK_DONE, {"result": made[0].id}
        elif Verb.RELEASE in legal(record):
            verb = Verb.RELEASE
        elif step == "deposit" and plan.transfer.target not in self._bank.balances:
            # A resend would be declined, which says nothing of the send before, and park it again.
            verb = Verb.ABANDON
        else:  # To abandon a refund would be to keep the customer's money.
            verb = Verb.ABANDON if plan.abandons and step != "refund" else Verb.RESEND
        try:
            await self._operator.act(verb, record.effect_id, BY, record.version, **given)
            self._script.tally[f"operator: {verb}"] += 1
        except ActionRefused as refusal:
            # One that has changed since it was read is looked at again on the next pass.
            now = (await self._operator.resolve(record.effect_id)).record
            if isinstance(refusal, WorkflowGone) or now.unchanged_since(record.version):
                self.surprises.add(f"{verb} of {_name(record)} was refused: {refusal}")

    async def pause(self, plan):
        """Pause one step before it is asked for. Returns its effect's id."""
        intent = spec_of(EXAMPLE[plan.paused]).intent(None, {"transfer": plan.transfer})
        await self._operator.place(ControlKind.PAUSE, Target.EFFECT, intent.subject.effect_id, BY)
        return intent.subject.effect_id

    async def resume_later(self, effect_id, ended):
        """The pause is timed from when it first holds the step, which a run may never reach."""

        async def holds():
            found = await self._operator.ledger.history(effect_id)
            return bool(found) and found.record.hold is Hold.PAUSED

        while not (ended.done() or await holds()):
            await asyncio.wait([ended], timeout=0.5)
        if not ended.done():
            await asyncio.sleep(plans.PAUSE)
            if await holds() and not ended.done():
                self._script.tally[plans.PAUSED] += 1
            else:
                self.surprises.add(f"the pause of {effect_id} did not keep its workflow waiting")
        await self._operator.lift(ControlKind.PAUSE, Target.EFFECT, effect_id, BY)


def _name(record):
    return f"{record.subject.effect_type} {record.subject.identity['transfer_id']}"
