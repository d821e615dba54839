"""Progress, webhooks and the long poll, on a running service and an imitation of a bank."""

import asyncio
import base64
import json
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import pytest_asyncio
import stripe
from aiohttp import web
from standardwebhooks import Webhook

from onceward import execute_effect
from onceward.core.model.effects import effect_id
from onceward.local.processes import free_port
from tests.support.pad import Refund
from tests.support.service import serving

pytestmark = pytest.mark.asyncio(loop_scope="module")
SECRET = "whsec_" + base64.b64encode(b"the bank's secret").decode()
MORE = """
[effects."refund.create"]
destination = "bank"
fields = {{ order_id = "string", amount = "decimal", note = "string?" }}
identity = ["order_id"]

[destinations.bank]
kind = "http"
url = "{url}/refunds"
reference_field = "ref"
probe = {{ url = "{url}/refunds", next_page = "none" }}
progress = {{ field = "status", succeeded = ["paid"], failed = ["failed"] }}
webhook = {{ signature = "standard", secret = "{secret}", reference_field = "data.ref" }}

[effects.card]
destination = "stripe"
fields = {{ order_id = "string", amount = "integer", charge = "string" }}
identity = ["order_id"]

[destinations.stripe]
kind = "stripe"
api_key = "sk_test_12345"
base_url = "{url}"
account = "{{scope}}"
webhook = {{ secret = "whsec_stripes" }}
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def service(tmp_path_factory, reference_process, temporal_address):
    refunds = []

    async def answer(request):
        cards, account = request.path.startswith("/v1"), request.headers.get("Stripe-Account")
        if request.method == "GET":
            listed = [each for each in refunds if each["account"] == account]
            return web.json_response({"data": listed, "has_more": False} if cards else listed)
        made = {"id": f"re_{len(refunds)}", "status": "pending", "account": account}
        if cards:
            stamp = {"onceward_ref": (await request.post())["metadata[onceward_ref]"]}
            made |= {"object": "refund", "metadata": stamp, "status": "requires_action"}
            made["next_action"] = {"type": "display_details"}
        refunds.append(made if cards else made | await request.json())
        return web.json_response(refunds[-1])

    bank, port = web.ServerRunner(web.Server(answer)), free_port()
    await bank.setup()
    await web.TCPSite(bank, "127.0.0.1", port).start()
    more = MORE.format(url=f"http://127.0.0.1:{port}", secret=SECRET)
    folder = tmp_path_factory.mktemp("webhooks")
    async with serving(folder, reference_process, temporal_address, more=more) as running:
        running.refunds = refunds
        yield running
    await bank.cleanup()


async def deliver(service, event, secret=SECRET, age=0):
    body, at = json.dumps(event), datetime.now(UTC) - timedelta(seconds=age)
    headers = {"webhook-id": "m", "webhook-timestamp": str(int(at.timestamp()))}
    headers |= {"webhook-signature": Webhook(secret).sign("m", at, body), "Authorization": ""}
    reply = await service.caller.post("/v1/webhooks/bank", content=body, headers=headers)
    return reply.status_code


@pytest.mark.slow
async def test_a_failure_long_after_is_shown_reopened_and_paid_once(service, order):
    told = (await service.post("refund.create", order)).json()
    assert (told["outcome"], told["progress"]) == ("committed", "pending")
    await service.child.kill()
    service.refunds[-1]["status"] = "failed"
    await service.start()
    found = await service.until(told["effect_id"], state="SETTLED_FAILED", attention="finding")
    assert (found["classification"], found["progress"]) == ("FAILED_LATER", "failed")
    await service.act(told["effect_id"], "reopen")
    await service.until(told["effect_id"], state="SETTLED_COMMITTED", attention=None)
    made = [each["status"] for each in service.refunds if each.get("order_id") == order]
    assert made == ["failed", "pending"]


async def test_only_a_fresh_signature_about_our_object_changes_anything(service, order):
    told = (await service.post("refund.create", order)).json()
    ours = {"data": {"ref": told["reference"]}}

    async def webhooks():
        events = (await service.effect(told["effect_id"]))["events"]
        return sum(each["kind"] == "notified" for each in events)

    assert await deliver(service, ours, secret="whsec_b3RoZXI=") == 401
    assert await deliver(service, ours, age=600) == 401
    assert await deliver(service, ours | {"padding": "x" * 2**20}) == 413
    for stranger in ({"data": {"ref": "ow_" + "0" * 32}}, {"data": {"ref": order}}, [], None):
        assert await deliver(service, stranger) == 200
    assert await webhooks() == 0
    assert (await deliver(service, ours), await webhooks()) == (200, 1)


async def test_stripe_is_followed_in_the_scopes_account_and_its_webhooks_are_taken(service, order):
    fields = {"order_id": order, "amount": 100, "charge": "ch_1"}
    body = {"type": "card", "scope": "acme/acct_42", "fields": fields}
    told = (await service.caller.post("/v1/effects", json=body, params={"wait": 60})).json()
    assert "requires_action" in told["message"]
    assert (told["result"]["next_action"]["type"], service.refunds[-1]["account"]) == (
        "display_details",
        "acct_42",
    )
    service.refunds[-1]["status"] = "succeeded"
    await service.until(told["effect_id"], progress="succeeded")
    service.refunds[-1]["status"] = "failed"
    event = json.dumps({"type": "refund.failed", "data": {"object": service.refunds[-1]}})
    for at, status in ((time.time() - 600, 401), (time.time(), 200)):
        signed = stripe.WebhookSignature.generate_signature_header(event, "whsec_stripes", int(at))
        headers = {"Stripe-Signature": signed}
        reply = await service.caller.post("/v1/webhooks/stripe", content=event, headers=headers)
        assert reply.status_code == status
    found = await service.until(told["effect_id"], classification="FAILED_LATER")
    assert sum(each["kind"] == "notified" for each in found["events"]) == 1


async def test_until_final_waits_for_the_end(service, order):
    client, refund = await service.temporal(), Refund(order_id=order)
    asking = partial(
        execute_effect, client, refund, scope="s", task_queue=service.queue, until_final=True
    )
    waiting = asyncio.ensure_future(asking())
    await service.until(effect_id(refund, scope="s"), progress="pending")
    assert (await asking(wait=timedelta(0))).progress == "pending"
    assert not waiting.done()
    service.refunds[-1]["status"] = "paid"
    assert ((told := await waiting).kind, told.receipt.progress) == ("committed", "succeeded")


async def test_a_status_request_answers_as_soon_as_it_settles(service, order):
    held = await service.accepted("approved", order)
    polling = asyncio.ensure_future(service.caller.get(f"/v1/effects/{held}?wait=300"))
    assert (await service.caller.get(f"/v1/effects/{held}?wait=0.2")).json()["hold"] == "approval"
    await service.act(held, "approve")
    assert (await polling).json()["state"] == "SETTLED_COMMITTED"
