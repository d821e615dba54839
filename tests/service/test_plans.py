"""The plan of a bulk action outlives the process that made it, and the one that was applying it."""

import asyncio
import json
import re
from contextlib import asynccontextmanager

import httpx
import pytest

from onceward.core.errors import ActionRefused
from onceward.core.model.events import ResendAllowed
from onceward.core.model.principals import Principal
from onceward.core.protocol.operator_actions import Verb, legal
from onceward.ledger import plans
from onceward.ledger.plans import PlanState, Progress
from onceward.ledger.search import Filter
from onceward.local.processes import Child
from onceward.operations import bulk
from onceward.operations.operator import Operator
from onceward.testing.proxy import Action, Fault
from tests.support.command import ONCEWARD
from tests.support.pad import ANA
from tests.support.service import OPERATOR_TOKEN, fresh, serving
from tests.support.waiting import eventually


async def saved(books, count=3):
    for number in range(count):
        await books.send(f"N-{number}")
    return await bulk.save(books.operator, await bulk.plan(books.operator, Filter(), Verb.RESEND))


async def started(books, stored, rate=1000):
    stored = await bulk.load(books.operator, stored.row.id)
    return await bulk.Run(books.operator, stored, ANA, rate).start()


async def resends(books):
    found = await bulk.plan(books.operator, Filter(), Verb.PROBE)
    histories = [await books.ledger.history(record.effect_id) for record in found.records]
    return [sum(type(it.event) is ResendAllowed for it in each.entries) for each in histories]


async def test_a_stopped_run_takes_no_further_step_and_can_be_finished(books, monkeypatch):
    stored, apply = await saved(books), Operator.apply

    async def apply_and_stop(*given):
        await bulk.stop(books.operator, await bulk.load(books.operator, stored.row.id), "Enough.")
        return await apply(*given)

    with monkeypatch.context() as stopping:
        stopping.setattr(Operator, "apply", apply_and_stop)
        with pytest.raises(ActionRefused, match="stopped"):
            await (await started(books, stored)).finish()
    [half] = await bulk.unfinished(books.operator)
    assert (half.state, half.row.stopped_because) == (PlanState.STOPPED, "Enough.")
    assert await resends(books) == [1, 0, 0]
    assert await (await started(books, stored)).finish() == Progress(total=3, done=3)
    assert (await resends(books), await bulk.unfinished(books.operator)) == ([1, 1, 1], [])


async def test_a_later_run_takes_the_plan_over(books):
    stored = await saved(books)
    first, second = await started(books, stored), await started(books, stored)
    ended = await asyncio.gather(first.finish(), second.finish(), return_exceptions=True)
    assert (type(ended[0]), ended[1]) == (ActionRefused, Progress(total=3, done=3))
    assert await resends(books) == [1, 1, 1]


async def test_a_step_that_was_applied_and_not_noted_is_not_applied_again(books):
    """As after a kill between the two commits. The resend has since been lost too."""
    stored = await saved(books)
    [first, *_] = (await bulk.remainder(books.operator, stored)).records
    await books.act(first, Verb.RESEND)

    async def lost_again():  # The resend waits out a back-off.
        return Verb.RESEND in legal(await books.send("N-0"))

    await eventually(lost_again)
    assert len((await bulk.remainder(books.operator, stored)).records) == 2
    assert await (await started(books, stored)).finish() == Progress(total=3, done=2, refused=1)
    assert await resends(books) == [1, 1, 1]


async def test_a_plan_is_its_makers_and_is_not_kept_for_ever(books, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PER_OWNER", 2)
    oldest, older = await saved(books, 1), await saved(books, 1)
    ana = books.operator.acting_as(Principal("ana", operator=True))
    hers = await bulk.save(ana, await bulk.plan(ana, Filter(), Verb.RESEND))
    await saved(books, 1)
    for operator, plan in ((books.operator, oldest), (books.operator, hers), (ana, older)):
        with pytest.raises(bulk.UnknownPlan):
            await bulk.load(operator, plan.row.id)
    assert await bulk.versions(books.operator, oldest) == {}
    assert await bulk.load(ana, hers.row.id)
    monkeypatch.setattr(plans, "KEPT_FOR", 0)
    with pytest.raises(bulk.UnknownPlan):
        await bulk.load(ana, hers.row.id)


async def test_dry_runs_do_not_push_out_an_unfinished_plan(books, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PER_OWNER", 1)
    begun = await saved(books, 1)
    await books.ledger.run(plans.start, begun.row.id, "a run that was killed", 0)
    await saved(books, 1)
    assert [it.row.id for it in await bulk.unfinished(books.operator)] == [begun.row.id]


@pytest.fixture
async def own_service(tmp_path, reference_process, temporal_address):
    async with serving(tmp_path, reference_process, temporal_address) as running:
        yield running


async def parked_orders(service, order, count):
    """Each was dropped. The first one's resend lands and parks it again, so a repeat would pay."""
    orders = [f"{order}-{number}" for number in range(count)]
    for each in orders:
        await service.post("blind", fresh())  # Failures in a row would open the breaker.
        service.proxy.add(Fault(Action.DROP, marker=each))
        await service.until(await service.accepted("blind", each, scope=order), hold="parked")
    service.proxy.add(Fault(Action.LOSE_REPLY, marker=orders[0]))
    return orders


async def first_has_parked_again(service, orders):
    await eventually(lambda: service.made(orders[0]))
    [first] = (await service.operator.get("/v1/effects", params={"q": orders[0]})).json()["effects"]
    await service.until(first["effect_id"], hold="parked")


async def made(service, orders):
    return [await service.made(each) for each in orders]


@asynccontextmanager
async def signed_in(service):
    # A connection must not outlive the process that is killed.
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=service.url, follow_redirects=True, limits=limits, timeout=60
    ) as http:
        page = await http.post("/console/sign-in", data={"name": "ana", "token": OPERATOR_TOKEN})
        http.csrf = re.findall(r'name="csrf" value="(\w+)"', page.text)[0]
        yield http


@pytest.mark.slow
async def test_the_consoles_plan_is_finished_after_a_kill(own_service, order):
    service, orders = own_service, await parked_orders(own_service, order, 5)
    async with signed_in(service) as http:

        async def shows(pattern):
            return re.search(pattern, " ".join((await http.get(path)).text.split()))

        form = {"csrf": http.csrf, "verb": "resend", "rows": "all", "scope": order}
        path = (await http.post("/console/bulk", data=form)).url.path
        await service.child.kill()
        await service.start()
        assert await shows("Apply to 5")

        apply = {"csrf": http.csrf, "reason": "lost", "rate": 1}
        await service.control("pause")  # So that the kill cuts the plan short, and no send.
        await http.post(path, data=apply)
        await eventually(lambda: shows(r"Running\.</strong> [1-4] done"))
        await service.child.kill()
        await service.start()
        await service.control("resume")
        await eventually(lambda: shows("Apply to the remaining"))
        await first_has_parked_again(service, orders)
        assert await service.made(orders[-1]) == 0
        assert path in (await http.get("/console/effects")).text

        await http.post(path, data=apply | {"rate": 100})
        await eventually(lambda: shows("Finished"))
    await eventually(lambda: all_made(service, orders))
    assert await made(service, orders) == [1] * 5


@pytest.mark.slow
async def test_the_commands_plan_is_finished_after_a_kill(own_service, order):
    service, orders = own_service, await parked_orders(own_service, order, 3)
    command = ("bulk", "resend", "--scope", order)
    await service.cli(*command)
    command += ("--execute", "--reason", "lost")
    slow = Child([*ONCEWARD, *command, "--rate", "0.01"], service.folder / "bulk.log", service.env)
    service.children.append(slow)
    await first_has_parked_again(service, orders)
    await slow.kill()
    assert await made(service, orders) == [1, 0, 0]
    async with signed_in(service) as http:
        assert "2 of 3 remain" in (await http.get("/console/effects")).text

    report = json.loads((await service.cli(*command, "--json")).stdout)
    assert (report["done"], report["refused"], report["changed"]) == (3, 0, 0)
    await eventually(lambda: all_made(service, orders))
    assert await made(service, orders) == [1] * 3
    await service.cli(*command, status=2)


async def all_made(service, orders):
    return all(await made(service, orders))
