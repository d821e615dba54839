from temporalio import workflow

from onceward import Onceward, perform_many
from onceward.contrast.reference import Profile
from onceward.contrast.shop import SCOPE, Order, shop
from tests.support.flows import order

IN_FLIGHT = 16


@workflow.defn
class PlaceMany:
    @workflow.run
    async def run(self, named: list[dict], numbered: int, padding: int) -> list[str]:
        changes = [*named, *({"order_id": n, "note": "x" * padding} for n in range(numbered))]
        orders = (Order(**order(**each)) for each in changes)
        return [told.kind for told in await perform_many(orders, scope=SCOPE, until_parked=True)]


def batch_worker(ledger, base_url):
    """With no probe, every send that was in doubt stays visible as `unknown`."""
    routes = {Order: shop(base_url, Profile.C3, concurrency=IN_FLIGHT, send_timeout=5)}
    return {"plugins": [Onceward(ledger, routes, reconcile_every=None)], "workflows": [PlaceMany]}
