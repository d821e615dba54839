"""The workflows that the plugin registers."""

from datetime import timedelta

from msgspec import ValidationError
from temporalio import workflow
from temporalio.common import RetryPolicy

from onceward.core import messages
from onceward.core.errors import InvalidEffect
from onceward.core.messages import Message, Perform, Single, pack, unpack
from onceward.workflows.waiting import HEARTBEAT_TIMEOUT, run_to_end


@workflow.defn(
    name=messages.EFFECT_WORKFLOW, failure_exception_types=[ValidationError, InvalidEffect]
)
class EffectWorkflow:
    """Drives one effect for a caller that has no workflow of its own."""

    @workflow.run
    async def run(self, message: Message) -> Message:
        order = unpack(message, Single)
        until = None if order.wait is None else workflow.time() + order.wait
        return await run_to_end(
            messages.PERFORM, pack(Perform([order.request], until, until_parked=order.until_parked))
        )


@workflow.defn(name=messages.ACCEPTED_WORKFLOW)
class AcceptedWorkflow:
    """Drives effects that the service has accepted. Their payloads stay in the ledger."""

    @workflow.run
    async def run(self, message: Message) -> None:
        await run_to_end(messages.RESUME, message)


@workflow.defn(name=messages.RECONCILE_WORKFLOW)
class ReconcileWorkflow:
    """One pass of the reconciler. A Schedule starts it, so a failed pass is simply the next one."""

    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(
            messages.RECONCILE,
            start_to_close_timeout=timedelta(minutes=10),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(maximum_attempts=2),
        )
