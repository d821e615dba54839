"""The program that the fixtures were recorded from. Changing it would hide a broken upgrade."""

from decimal import Decimal
from pathlib import Path

from temporalio import workflow

from onceward import Receipt, perform
from onceward.contrast.reference import Profile
from onceward.contrast.shop import shop
from onceward.core.effects import Effect, Identity, Wording

SCOPE = "acme/prod"


class Refund(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal = Decimal("180.00")
    note: Wording[str] = ""


class Notice(Effect, name="notice.send"):
    order_id: Identity[str]


class Payout(Effect, name="payout.create", approval=True):
    order_id: Identity[str]


def routes(base_url):
    return {
        Refund: shop(base_url, Profile.C2, settle_within="30s"),
        Notice: shop(base_url, Profile.C3),
        Payout: shop(base_url, Profile.C1),
    }


@workflow.defn
class Refunding:
    @workflow.run
    async def run(self, order_id: str) -> Receipt:
        return await perform(Refund(order_id=order_id), scope=SCOPE)


def fixtures():
    """Holds a folder for each recorded release."""
    return Path(__file__).parent / "fixtures"
