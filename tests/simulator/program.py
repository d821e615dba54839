"""What the simulated workers declare. In a rolling deploy they don't all declare the same."""

import asyncio
from functools import cache

from onceward import (
    Ambiguous,
    Budget,
    Destination,
    Effect,
    Identity,
    Match,
    Ok,
    Present,
    Progress,
    RateCap,
    Wording,
)
from onceward.activities.routes import Routes
from tests.simulator.plan import BUDGET, CAP, FOLLOW_FOR, LIFE, SEND_TIMEOUT, WATCH_FOR


@cache
def _payment(approval=False, capped=False, budgeted=False, expiring=False, with_memo=True):
    limits = {
        "approval": approval,
        "rate_cap": RateCap(*CAP) if capped else None,
        "budgets": [Budget(sum="amount", limit=BUDGET[0], per=BUDGET[1])] * budgeted,
        "expires_after": LIFE if expiring else None,
    }

    class Payment(Effect, name="payment", **limits):
        key: Identity[int]
        amount: int = 0
        note: Wording[str] = ""

    class WithMemo(Payment, name="payment", **limits):
        memo: Wording[str | None] = None

    return WithMemo if with_memo else Payment


def payment(plan=None, with_memo=True):
    limits = (plan.approval, plan.capped, plan.budgeted, plan.expiring) if plan else ()
    return _payment(*limits, with_memo=with_memo)


class Account(Destination):
    """One way to reach the provider. It may claim less than the provider offers, never more."""

    reads_by_id = has_webhook = True

    def __init__(self, world, name="provider", **weaker):
        plan = world.plan
        options = {"probes": plan.probes, "key_window": plan.window, "settle_within": plan.bound}
        url = "/{destination_id}" if plan.by_id else None
        progress = Progress("status", ["paid"], ["failed"], FOLLOW_FOR, url=url)
        super().__init__(
            name,
            send_timeout=SEND_TIMEOUT,
            watch_for=WATCH_FOR,
            max_resends=plan.max_resends,
            progress=progress if plan.finishing else None,
            probe_first=plan.confusion == "void",
            sight_check=not plan.unchecked,
            concurrency=plan.concurrency,
            **{**options, **weaker},
        )
        self._provider = world.provider

    async def send(self, outbound):
        return await self._provider.send(self, outbound)

    async def probe(self, outbound):
        return await self._provider.probe(self, outbound)


class Beacon(Effect, name="beacon"):
    """Other traffic at the same destination, which nothing disturbs."""

    key: Identity[int]


class Careless(Destination):
    """It keeps the first request, answers that one late, and finds its object for any effect."""

    def __init__(self, world):
        super().__init__("careless", probes=True, send_timeout=SEND_TIMEOUT)
        self._random, self._made = world.random, False

    async def send(self, outbound):
        if self._made:
            return Ambiguous("dropped")
        self._made = True
        await asyncio.sleep(self._random.choice([0, 0.02, 1]))
        return Ok("obj_only")

    async def probe(self, outbound):
        return Present((Match("obj_only"),))


def routes(world, change=None):
    weaker = {
        "no probe": {"probes": False, "settle_within": None},
        "no bound": {"settle_within": None},
        "no key": {"key_window": None},
        "hashed": {"reference_style": "hex:16"},
        "another destination": {"name": "other"},
    }
    model = payment(world.plan, change != "fewer fields")
    account = Account(world, **weaker.get(change, {}))
    return Routes({model: account, Beacon: account})
