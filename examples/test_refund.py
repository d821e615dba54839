"""Testing the workflow in refund.py with the test kit."""

from decimal import Decimal

import pytest
from refund import Refund, RefundOrder
from temporalio.client import WorkflowFailureError

from onceward.testing import Cue, MemoryDestination


async def test_a_lost_reply_pays_once(onceward_env):
    payments = MemoryDestination()
    payments.cue(Cue.THROTTLE, Cue.LOSE_REPLY, Cue.STALE_PROBE, Cue.FAIL_PROBE)
    async with onceward_env({Refund: payments}, workflows=[RefundOrder]) as env:
        await env.run(RefundOrder.run, "ORD-1")
        await env.run(RefundOrder.run, "ORD-1")
    assert [refund.amount for refund in payments.effects] == [Decimal("180.00")]
    assert payments.attempts == 2


async def test_a_rejection_fails_the_workflow(onceward_env):
    payments = MemoryDestination()
    payments.cue(Cue.REJECT)
    async with onceward_env({Refund: payments}, workflows=[RefundOrder]) as env:
        with pytest.raises(WorkflowFailureError) as caught:
            await env.run(RefundOrder.run, "ORD-1")
    assert (caught.value.cause.type, payments.effects) == ("EffectFailed", [])
