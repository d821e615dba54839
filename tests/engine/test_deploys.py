"""Workers that share a ledger and don't share a declaration."""

import dataclasses
from decimal import Decimal

import pytest
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from onceward import Effect, Identity, Wording
from onceward.activities.temporal import Activities
from onceward.core.messages import Perform, Request, outcomes_of, pack
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.identity import reference_of
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import controls
from onceward.worker.reconciler import Reconciler
from tests.support.counter import BOUNDED, FIRST, Till, counter_in
from tests.support.pad import ANA


class Wider(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal = Decimal(180)
    note: Wording[str] = ""
    currency: str = "usd"


class Narrower(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal = Decimal(180)


async def activity(counter, caller, attempt):
    environment = ActivityEnvironment()
    environment.info = dataclasses.replace(environment.info, attempt=attempt)
    request = Request("refund.create", "acme", counter.intent.payload, caller)
    done = await environment.run(Activities(counter.engine).perform, pack(Perform([request], None)))
    return outcomes_of(done)[0]


async def leave_in_doubt(counter):
    counter.till.lose_next_reply()
    counter.till.failing = {reference_of(counter.effect_id)}
    await counter.engine.perform(counter.intent, FIRST)
    counter.till.failing.clear()


@pytest.mark.parametrize("after", [Wider, Narrower])
@pytest.mark.parametrize("before", [None, Wider])
async def test_a_retry_on_a_worker_with_other_fields_is_told_what_it_did(tmp_path, before, after):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        if before:
            counter.deploy(till, before)
        await activity(counter, FIRST, attempt=1)
        counter.deploy(till, after)
        assert ((await activity(counter, FIRST, attempt=2)).kind, len(till.made)) == (
            "committed",
            1,
        )


async def test_a_send_in_doubt_is_never_called_invalid(tmp_path):
    async with counter_in(tmp_path, Till(**BOUNDED)) as counter:
        await leave_in_doubt(counter)
        counter.deploy(counter.till, Narrower)
        with pytest.raises(ApplicationError, match="left for another worker") as raised:
            await activity(counter, FIRST, attempt=100)
        assert not raised.value.non_retryable


async def test_a_resend_to_a_new_destination_is_gated_and_recorded_as_its_own(tmp_path):
    old, new = Till(**BOUNDED), Till("new", **BOUNDED)
    async with counter_in(tmp_path, old) as counter:
        await leave_in_doubt(counter)
        old.made.clear()  # It never arrived.
        counter.deploy(new)
        assert (await counter.run(FIRST)).hold == "parked"
        controls.place(counter.database, ControlKind.PAUSE, Target.DESTINATION, "new", ANA)
        await counter.act(Verb.RESEND)
        new.failing = {reference_of(counter.effect_id)}
        await counter.run()
        assert new.made == []

        controls.lift(counter.database, ControlKind.PAUSE, Target.DESTINATION, "new", ANA)
        new.lose_next_reply()
        await counter.run()
        counter.deploy(old)
        assert ((await counter.run()).hold, len(old.made), len(new.made)) == ("parked", 0, 1)


async def test_a_worker_without_the_probe_leaves_a_doubt_on_the_agenda(tmp_path):
    till = Till(**BOUNDED)
    async with counter_in(tmp_path, till) as counter:
        await leave_in_doubt(counter)
        for declared in (Till(probes=False), Till(probes=False), till):
            counter.deploy(declared)
            counter.now += 4000
            await Reconciler(counter.engine, 300).run_once(client=None, task_queue="unused")
        assert (await counter.record()).proof
