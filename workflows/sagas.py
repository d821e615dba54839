"""For a workflow that must know what happened before it compensates."""

from datetime import timedelta

from msgspec.structs import replace
from temporalio import workflow

from onceward.core import messages
from onceward.core.messages import outcomes_of, pack
from onceward.core.model.effects import Effect, effect_id
from onceward.core.model.outcomes import Outcome, Receipt
from onceward.workflows import asked
from onceward.workflows.errors import EffectUnknown
from onceward.workflows.perform import Options, message_of, request_of, status_of
from onceward.workflows.waiting import past_cancels, run_to_end


async def withdraw(
    effect: Effect,
    *,
    scope: str,
    wait: timedelta | None = None,
    until_parked: bool = False,
    task_queue: str | None = None,
) -> Receipt | None:
    """Cancel an effect, and wait out any doubt. Its receipt, or None if there is nothing to undo.

    If this workflow asked for it and another one sent it, it is not this one's to undo.
    It never sends. Raises `EffectUnknown` when `wait` runs out, or where nothing can be proved.
    """
    options = Options(wait=wait, until_parked=until_parked)
    request = request_of(effect, scope, options, workflow.uuid4().hex, workflow.info().workflow_id)
    message = pack(
        replace(message_of([request], options), asked=asked.before(effect, request.scope))
    )
    # A cancel that came now would lose the receipt, and the customer's money with it.
    reply = await past_cancels(run_to_end(messages.WITHDRAW, message, task_queue))
    [outcome] = outcomes_of(reply)
    if not outcome.kind.final:
        raise EffectUnknown(outcome)
    if reply.get("anothers") and workflow.patched("onceward-own-receipt"):
        return None
    return outcome.receipt


async def status(effect: Effect, *, scope: str, task_queue: str | None = None) -> Outcome | None:
    """Where an effect stands, or None if it was never accepted. This changes nothing."""
    return await status_of(effect_id(effect, scope=scope), None, task_queue)
