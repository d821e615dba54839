"""A plugin user's workflow ends while its send is in doubt."""

import pytest

from onceward.contrast.reference import Profile
from onceward.contrast.shop import Order, shop
from onceward.testing.proxy import Action, Fault
from tests.support.flows import TryPlace, order
from tests.support.site import site
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("fault", "finding", "effects"),
    [
        (Fault(Action.DELIVER_LATE, delay=2), "CONFIRMED_UNIQUE", 1),
        (Fault(Action.DROP), "LOST", 0),
    ],
)
async def test_an_abandoned_effect_is_probed_and_never_sent(
    temporal_address, ledger_url, reference, proxy, fault, finding, effects
):
    routes = {Order: shop(proxy.url, Profile.C2, send_timeout=2, settle_within=2)}
    async with site(temporal_address, ledger_url, routes, reconcile=1) as user:
        await user.run(TryPlace, order(order_id="witness"), 60)
        proxy.add(fault)
        assert (await user.run(TryPlace, order(), 0)).kind == "unknown"

        async def watched():
            record = (await user.history()).record
            found = record.findings and record.findings[0]
            return found and (record.proof or record.generation.probes.latest > found.at) and found

        assert (await eventually(watched)).kind == finding
    assert (len(proxy.sends()), len(await reference.committed())) == (2, 1 + effects)
