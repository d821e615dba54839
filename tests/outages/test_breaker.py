"""The breaker in real services. `python -m tests.outages` runs the same outages at full size."""

import pytest

from tests.outages import rows
from tests.outages.rig import console, doctor, fleet, logged, metric, submit, throttled
from tests.support.service import SIGNED
from tests.support.waiting import eventually


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("blind", 3), ("probed", 1)])
async def test_503s_park_few(tmp_path, reference, temporal_address, postgres, kind, size):
    ledgers = [postgres.new_database()] * size
    async with fleet(tmp_path, reference, temporal_address, *ledgers) as services:
        cost = await rows.unavailable(services, 40, 4, kind)
        assert 5 <= cost.parked <= 15
        assert sum(len(logged(each, "are held after failures")) for each in services) == 1


@pytest.mark.slow
async def test_retry_after_holds_the_backlog(tmp_path, reference, temporal_address):
    async with fleet(tmp_path, reference, temporal_address, None) as services:
        cost = await rows.throttling(services, 100, 3, retry_after=1)
    assert cost.parked == 0
    assert 1 <= cost.requests <= 40


@pytest.mark.slow
async def test_a_failing_probe_is_tried_a_few_at_a_time(tmp_path, reference, temporal_address):
    async with fleet(tmp_path, reference, temporal_address, None, edit=rows.wide) as services:
        cost = await rows.failing_probes(services, 40, 3, slow=2)
    assert cost.parked == 0
    assert cost.probes <= 50


@pytest.mark.slow
async def test_an_open_breaker_shows_and_can_be_closed(tmp_path, reference, temporal_address):
    series, route = 'breaker_open{destination="blind"}', "/v1/controls/close-breaker"
    async with (
        fleet(tmp_path, reference, temporal_address, None) as [service],
        console(service) as browser,
    ):

        async def by_command():
            await service.cli("close-breaker", "blind", "--reason", "it is back")

        async def by_api():
            await service.control("close-breaker", name="blind")

        async def by_console():
            await submit(browser, "/", "/close-breaker", reason="it is back")

        for number, close in enumerate((by_command, by_api, by_console), 1):
            # No trial goes for five minutes, so only the operator can have closed it.
            service.proxy.down["POST", "blind"] = throttled(300)
            await service.accepted("blind", f"first-{number}")
            await eventually(lambda: metric(service, series))
            service.proxy.down.clear()
            held = await service.post("blind", f"held-{number}", wait=0)
            assert (held.json()["outcome"], held.json()["hold"]) == ("pending", "breaker")
            assert len(logged(service, "onceward close-breaker")) == number
            if number == 1:
                assert "The breaker of blind" in (await browser.get("/")).text
                assert "onceward close-breaker" in await doctor(service)
            await close()
            await service.until(held.json()["effect_id"], state="SETTLED_COMMITTED")
            assert await metric(service, series) == 0
        again = await service.operator.post(route, json={**SIGNED, "name": "blind"})
        assert (again.status_code, "No breaker is open" in again.text) == (409, True)
