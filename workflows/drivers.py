"""The workflows that the plugin registers."""

import json
from datetime import timedelta
from typing import Any

from msgspec import ValidationError
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from onceward.core import messages
from onceward.core.errors import InvalidEffect
from onceward.core.messages import (
    Message,
    Perform,
    Plain,
    Request,
    Single,
    outcomes_of,
    pack,
    unpack,
)
from onceward.core.model.callers import caller_of
from onceward.core.model.outcomes import flat
from onceward.workflows.waiting import HEARTBEAT_TIMEOUT, run_to_end


@workflow.defn(
    name=messages.EFFECT_WORKFLOW, failure_exception_types=[ValidationError, InvalidEffect]
)
class EffectWorkflow:
    """Drives one effect for a caller that has no workflow of its own."""

    @workflow.run
    async def run(self, message: Any = None) -> Message:
        # Input that Temporal can't fit to the signature fails the task, which repeats for ever.
        ours = isinstance(message, dict) and "request" in message
        single = unpack(message, Single) if ours else _single(unpack(message, Plain))
        until = None if single.wait is None else workflow.time() + single.wait
        asked = Perform(
            [single.request],
            until,
            until_parked=single.until_parked,
            until_final=single.until_final,
        )
        try:
            reply = await run_to_end(messages.PERFORM, pack(asked))
        except InvalidEffect as error:  # Temporal by itself would keep only the message.
            raise ApplicationError(
                str(error), error.field, error.problem, type=InvalidEffect.__name__
            ) from None
        return reply if ours else flat(outcomes_of(reply)[0])


def _single(plain: Plain) -> Single:
    info = workflow.info()
    request_id = plain.request_id or info.first_execution_run_id
    caller = caller_of(request_id, {"rationale": plain.rationale}, info.workflow_id)
    request = Request(plain.type, plain.scope, json.dumps(plain.fields), caller)
    return Single(request, plain.wait, plain.until_parked)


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


@workflow.defn(name=messages.WHICH_WORKFLOW)
class WhichWorkflow:
    """It ends if any worker is alive."""

    @workflow.run
    async def run(self) -> None:
        return


@workflow.defn(name=messages.STATUS_WORKFLOW)
class StatusWorkflow:
    """Reads an effect's outcome for a caller that has no workflow of its own."""

    @workflow.run
    async def run(self, message: Message) -> Message:
        return await run_to_end(messages.STATUS, message)
