"""Three outages, at any size. Each ends when the backlog has been delivered."""

import asyncio
import time
from dataclasses import dataclass

from onceward.core.protocol.breaker import FAILURES
from onceward.testing.proxy import Action, Fault
from tests.outages.rig import DONE, UNAVAILABLE, batch, counting, throttled, trickle
from tests.support.waiting import eventually


@dataclass
class Cost:
    parked: int
    requests: int
    """Sends that met the outage."""
    probes: int
    """Probes that met it."""
    recovery: float
    """Seconds from its end until nothing is left to send or to prove."""


async def unavailable(services, count, seconds, kind="blind"):
    down = services[0].proxy.down
    down["POST", kind] = down["GET", kind] = UNAVAILABLE
    await trickle(services, kind, count, seconds)
    # On a busy machine the time can be up before the sends have begun.
    await eventually(lambda: len(services[0].proxy.met(UNAVAILABLE, "POST")) >= FAILURES)
    return await _recover(services[0], kind, count, UNAVAILABLE)


async def throttling(services, count, seconds, retry_after):
    fault = services[0].proxy.down["POST", "blind"] = throttled(retry_after)
    await asyncio.gather(_share(services, "blind", count), asyncio.sleep(seconds))
    return await _recover(services[0], "blind", count, fault)


def wide(configuration):
    """Lets every send be under way before the first fails, so that all of them are in doubt."""
    return configuration.replace('send_timeout = "3s"', 'send_timeout = "30s"\nconcurrency = 300')


async def failing_probes(services, count, seconds, slow):
    """Needs `wide`."""
    proxy = services[0].proxy
    proxy.down["POST", "probed"] = Fault(Action.MISREPORT, delay=slow)
    proxy.down["GET", "probed"] = UNAVAILABLE
    await _share(services, "probed", count)
    await eventually(lambda: proxy.met(UNAVAILABLE, "GET"))
    await asyncio.sleep(seconds)
    return await _recover(services[0], "probed", count, proxy.down["POST", "probed"])


async def _share(services, kind, count):
    orders, step = [f"{kind}-{number}" for number in range(count)], len(services)
    await asyncio.gather(*(batch(it, kind, orders[n::step]) for n, it in enumerate(services)))


async def _recover(service, kind, count, fault):
    proxy, ended, ours = service.proxy, time.monotonic(), f"effect_type = '{kind}'"
    proxy.down.clear()
    async with counting(service.env["ONCEWARD_LEDGER"]) as effects:

        async def drained():
            return await effects(f"{ours} AND ({DONE} OR attention = 'parked')") == count

        async def proved():
            return await effects(f"{ours} AND {DONE}") == count

        await eventually(proved if fault.action is Action.MISREPORT else drained, 120)
        recovery, done = time.monotonic() - ended, await effects(f"{ours} AND {DONE}")
    made = [it.item["order_id"] for it in await service.reference.committed()]
    assert len(made) == len(set(made))
    assert sum(order.startswith(kind) for order in made) == done
    probes = len(proxy.met(UNAVAILABLE, "GET"))
    return Cost(count - done, len(proxy.met(fault, "POST")), probes, round(recovery, 1))
