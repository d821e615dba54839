"""A call for an order, what its caller is told, and the times that every arm works to."""

from dataclasses import dataclass
from enum import StrEnum

from onceward.contrast.reference import Profile

SEND_TIMEOUT = 4.0
SETTLE_WITHIN = 4.0
SHORT_KEY_LIFE = 6.0
ORDERS, BRIEF, BLIND, SHORT = "orders", "brief-orders", "_blind", "_short"
"""Collections: a sound one, and those with brief keys, an empty lookup and a short field."""
RETRIED, RECEIPTED = "retried-orders", "receipted-orders"
"""Sound ones too, reached by a client that retries and by a function that reads a receipt."""
REFUNDS = "refunds"


class CallOutcome(StrEnum):
    DONE = "done"
    NOT_DONE = "not done"
    CONFLICT = "conflict"
    """This order was already asked for with other arguments."""
    UNKNOWN = "outcome unknown"
    """Handed to a person."""


@dataclass(frozen=True)
class Call:
    """One request for an order. Every arm is given all of it."""

    tier: Profile
    order_id: str
    amount: str = "412.00"
    note: str = "One-way seat to Lisbon"
    run: str = ""
    """The agent run that asks, which is also its branch."""
    step: int = 1
    expires_at: float | None = None
    """When the caller's grant ends."""
    collection: str = ORDERS
    compensates: bool = False
    """Its workflow allows three attempts, and refunds an order that it holds to have failed."""


@dataclass(frozen=True)
class Reply:
    call: Call
    told: CallOutcome
    at: float
