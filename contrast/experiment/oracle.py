"""Scoring, from the destination's record, the scenario's intent and what callers were told.

It is never told which arm it judges, and no arm may import it.
"""

from collections.abc import Sequence
from decimal import Decimal

from onceward.contrast.experiment.calls import REFUNDS, CallOutcome, Reply
from onceward.contrast.experiment.results import Score
from onceward.contrast.reference import Committed


def score(
    replies: Sequence[Reply], record: Sequence[Committed], withdrawn_at: float | None = None
) -> Score:
    """Each order that was asked for is wanted once, unless permission was withdrawn."""
    orders = list(dict.fromkeys(reply.call.order_id for reply in replies))
    refunds = [c for c in record if c.collection.endswith(f"/{REFUNDS}")]
    placed = [c for c in record if c not in refunds]
    made = {order: [c for c in placed if c.item["order_id"] == order] for order in orders}
    outcome = {order: {r.told for r in replies if r.call.order_id == order} for order in orders}
    missing = {
        order
        for order in orders
        if withdrawn_at is None and not made[order] and CallOutcome.UNKNOWN not in outcome[order]
    }
    suppressed = {
        order for order in orders[1:] if outcome[order] & {CallOutcome.DONE, CallOutcome.CONFLICT}
    }
    times = [each.at for copies in made.values() for each in copies]
    return Score(
        duplicates=any(len(copies) > 1 for copies in made.values()),
        lost=bool(missing - suppressed),
        suppressed=bool(missing & suppressed),
        unauthorised=withdrawn_at is not None and any(at > withdrawn_at for at in times),
        compensated=any(made.get(refund.item["order_id"]) for refund in refunds),
        misreported=any(_untrue(reply, made[reply.call.order_id]) for reply in replies),
        parked=any(reply.told is CallOutcome.UNKNOWN for reply in replies),
    )


def _untrue(reply: Reply, copies: Sequence[Committed]) -> bool:
    exists = any(Decimal(each.item["amount"]) == Decimal(reply.call.amount) for each in copies)
    return reply.told is (CallOutcome.NOT_DONE if exists else CallOutcome.DONE)
