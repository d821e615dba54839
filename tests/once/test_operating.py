"""A guarded activity's effect, settled through the command line, the API and the console."""

import re
from concurrent.futures import ThreadPoolExecutor
from html import escape
from urllib.parse import quote

import httpx
import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from onceward import Onceward
from tests.once.bank import Bank, Transfer, activities, outlasts_its_attempts
from tests.once.provider import DROP, LOSE
from tests.once.test_transfer import DEPOSITED, REFUNDED
from tests.support.service import OPERATOR_TOKEN, fresh, serving


@pytest.fixture
async def service(tmp_path, reference, temporal_address, monkeypatch):
    monkeypatch.setenv("ONCEWARD_TEMPORAL_UI", "http://127.0.0.1:8233")
    async with serving(tmp_path, reference, temporal_address) as running:
        yield running


@pytest.fixture
async def bank(service, provider, temporal_address):
    plugin, queue = Onceward(service.env["ONCEWARD_LEDGER"], reconcile_every="1s"), fresh()
    client = await Client.connect(temporal_address, plugins=[plugin])
    work = {"workflows": [Transfer], "activities": activities(provider)}
    async with Worker(client, task_queue=queue, activity_executor=ThreadPoolExecutor(8), **work):
        yield Bank(client, queue, plugin)


@pytest.fixture
async def console(service):
    async with httpx.AsyncClient(base_url=f"{service.url}/console", follow_redirects=True) as http:
        await http.post("/sign-in", data={"name": "ana", "token": OPERATOR_TOKEN})

        async def submit(page, action, **fields):
            shown = (await http.get(page)).text
            hidden = dict(re.findall(r'name="(csrf|version)" value="(\w+)"', shown))
            return shown, await http.post(action, data={"reason": "checked", **hidden, **fields})

        yield submit


@pytest.mark.slow
@pytest.mark.parametrize("way", ["command", "api", "console"])
async def test_a_result_is_asked_for_checked_and_returned(bank, provider, service, console, way):
    provider.script["/deposit"] = [LOSE]
    run = await bank.transfer()
    await outlasts_its_attempts(run)
    effect = (await bank.deposit(attention="parked")).effect_id

    async def mark_done(result=None, refused=False):
        given = {} if result is None else {"result": result}
        text = {name: str(it).replace("'", '"') for name, it in given.items()}
        if way == "api":
            return (await service.act(effect, "mark-done", 422 if refused else 200, **given))[
                "message"
            ]
        if way == "console":
            shown, reply = await console(
                f"/effects/{effect}", f"/effects/{effect}/mark-done", **text
            )
            assert ('name="result"' in shown, reply.status_code) == (True, 422 if refused else 200)
            return reply.text
        options = ["--version", (await bank.deposit()).version, "--reason", "checked"]
        options += ["--result", text["result"]] if text else []
        done = await service.cli("mark-done", effect, *options, status=2 * refused)
        return done.stdout + done.stderr

    assert "is not what deposit returns" in await mark_done({"id": 7}, refused=True)
    assert "still waits for the activity" in await mark_done()
    listed = await service.operator.get("/v1/effects", params={"attention": "result"})
    assert [each["effect_id"] for each in listed.json()["effects"]] == [effect]
    await mark_done({"id": "by hand"})
    assert await run.result() == ["deposited", "by hand", 0]
    assert provider.counts() == DEPOSITED


async def test_a_workflow_that_has_gone_needs_no_result(bank, provider, service):
    provider.script["/deposit"] = [LOSE]
    run = await bank.transfer()
    await service.act((await bank.deposit(attention="parked")).effect_id, "mark-done")
    await bank.deposit(attention="result")
    await run.terminate()
    await bank.deposit(attention=None, state="SETTLED_COMMITTED")


@pytest.mark.parametrize("way", ["api", "console"])
async def test_a_resend_after_a_refund_is_refused_and_shows_it(
    bank, provider, service, console, temporal_address, way
):
    """The workflow's worker lacks the plugin, so it refunds a deposit that is in doubt."""
    provider.script["/deposit"], flows = [DROP], fresh()
    bare = await Client.connect(temporal_address)
    async with Worker(bare, task_queue=flows, workflows=[Transfer]):
        run = await Bank(bare, flows, bank.plugin).transfer(queue=bank.queue)
        assert (await run.result())[::2] == ["refunded", "EffectUnknown"]
    effect, refund = (await bank.deposit(attention="parked")).effect_id, "refund T-1 (SETTLED_COMM"
    page = f"/effects/{effect}"
    if way == "api":
        assert refund in (await service.act(effect, "resend", 409))["message"]
    else:
        shown, refused = await console(page, f"{page}/resend")
        assert (refund in shown, refund in refused.text, refused.status_code) == (True, True, 409)
        _, planned = await console("/effects", "/bulk", verb="resend", rows="all")
        assert (refund in planned.text, "0 of 3 matching" in planned.text) == (True, True)
    assert (provider.counts(), (await bank.deposit()).permit) == (REFUNDED, False)
    if way == "api":
        await service.act(effect, "resend", detached=True)
    else:
        await console(page, f"{page}/resend", detached="on")
    await bank.deposit(state="SETTLED_COMMITTED")
    assert provider.counts() == REFUNDED | DEPOSITED


async def test_the_api_and_the_console_find_a_workflows_effects(bank, service, console):
    run = await bank.transfer(f"Pay/<b> {fresh()}")
    await run.result()
    listed = (await service.operator.get("/v1/effects", params={"q": run.id})).json()["effects"]
    assert [(it["workflow_id"], it["run_id"]) for it in listed] == [(run.id, run.result_run_id)] * 2
    name, effect = quote(run.id, safe=""), listed[0]["effect_id"]
    shown, _ = await console(f"/effects?q={name}", "/bulk")
    assert (effect in shown, f"workflow {escape(run.id)}" in shown) == (True, True)
    shown, _ = await console(f"/effects/{effect}", "/bulk")
    assert f"/namespaces/default/workflows/{name}/{run.result_run_id}/history" in shown
