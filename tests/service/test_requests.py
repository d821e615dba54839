"""What callers send, good and bad."""

import asyncio
import subprocess
import sys
from decimal import Decimal

import pytest

from onceward import AsyncOncewardClient, InvalidEffect, OncewardClient, ServiceError
from onceward.testing.proxy import Action, Fault
from tests.support.service import OPERATOR_TOKEN, TOKEN, serving

pytestmark = pytest.mark.asyncio(loop_scope="module")

BAD_FIELDS = [
    (r'"order_id": "a\u0000", "amount": 1', 422, "order_id"),
    (r'"order_id": "a", "amount": 1, "note": "\ud800"', 422, "note"),
    (r'"order_id": "a", "amount": 1, "extra": {"\udc00": 1}', 422, "extra"),
    ('"order_id": "a", "amount": NaN', 422, "amount"),
    ('"order_id": "a", "amount": 1e999999999', 422, "amount"),
    ('"order_id": "a", "amount": "1e999999999"', 422, "amount"),
    ('"order_id": "a", "amount": 1e99999999999999999999999', 422, "body"),
    ('"order_id": "a", "amount": ' + "9" * 5000, 422, "body"),
    ('"order_id": "a", "amount": true', 422, "amount"),
    ('"order_id": "a", "amount": 1, "amount": 2', 422, "amount"),
    ('"order_id": 1.5, "amount": 1', 422, "order_id"),
    ('"order_id": null, "amount": 1', 422, "order_id"),
    ('"amount": 1', 422, "order_id"),
    ('"order_id": ', 422, "body"),
    (f'"order_id": "{"x" * 513}", "amount": 1', 413, "order_id"),
    (f'"order_id": "a", "amount": 1, "note": "{"x" * 300_000}"', 413, "note"),
    (f'"order_id": "a", "amount": 1, "note": "{"x" * 3_000_000}"', 413, "body"),
    ('"order_id": "a", "amount": 1, "extra": {"a": ' + "[" * 40 + "]" * 40 + "}", 413, "extra"),
    ('"order_id": "a", "amount": 1, "extra": ' + "[" * 100_000, 413, "body"),
]


async def test_bad_fields_are_refused_by_name(service):
    for fields, status, field in BAD_FIELDS:
        body = f'{{"type": "blind", "scope": "bad", "fields": {{{fields}}}}}'
        reply = await service.caller.post("/v1/effects", content=body)
        assert (reply.status_code, reply.json()["field"]) == (status, field), fields[:80]
    assert (await service.operator.get("/v1/effects?scope=bad")).json()["effects"] == []


async def test_decimals_and_url_syntax_arrive_intact(service, order):
    odd = f"{order}&limit=0#/../é ?"
    service.proxy.add(Fault(Action.LOSE_REPLY, marker=order))
    fields = f'{{"order_id": "{odd}", "amount": 12345678901234567890.123456789}}'
    body = f'\ufeff{{"type": "probed", "scope": "s", "fields": {fields}}}'
    assert (await service.caller.post("/v1/effects?wait=60", content=body)).status_code == 201
    [made] = await service.reference.committed(order_id=odd)
    assert made.item["amount"] == "12345678901234567890.123456789"


async def test_both_clients(service, order):
    fields = {"order_id": order, "amount": Decimal("1.10")}
    async with AsyncOncewardClient(service.url, TOKEN) as client:
        first = await client.submit("blind", fields, scope="s", wait=60)
        assert (await client.status(first.effect_id)).state == "SETTLED_COMMITTED"
        with pytest.raises(InvalidEffect, match=r"^amount: "):
            await client.submit("blind", {**fields, "amount": "much"}, scope="s")
    with OncewardClient(service.url, TOKEN) as client:
        again = client.submit("blind", fields, scope="s")
        assert client.submit("blind", {**fields, "amount": 2}, scope="s").differing == ("amount",)
        assert client.status("f" * 64) is None
    assert (first.kind, again.kind, again.receipt.duplicate) == ("committed", "duplicate", True)
    assert again.receipt.result == first.receipt.result
    with OncewardClient(service.url, "wrong") as client, pytest.raises(ServiceError, match="401"):
        client.status(first.effect_id)


async def test_generated_requests_find_no_server_error(
    tmp_path, reference_process, temporal_address
):
    async with serving(tmp_path, reference_process, temporal_address) as service:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
        command += ["--header", f"Authorization: Bearer {OPERATOR_TOKEN}", "--seed", "1"]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "20"]
        done = await asyncio.to_thread(
            subprocess.run, command, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Traceback" not in service.child.output()


async def test_a_batch_shares_workflows_and_is_checked_whole(service, order):
    def effect(number, **changes):
        fields = {"order_id": f"{order}-{number}", "amount": "1", **changes}
        return {"type": "blind", "scope": order, "fields": fields}

    async def post(effects):
        return await service.caller.post("/v1/batches?wait=60", json={"effects": effects})

    refused = await post([effect(0), effect(1, amount="much")])
    assert (refused.status_code, refused.json()["field"]) == (422, "effects.1.amount")
    assert (await post([{}] * 10_001)).status_code == 413
    assert service.proxy.sends(order) == []

    told = (await post([*map(effect, range(100)), effect(0, amount="2")])).json()["outcomes"]
    assert [each["outcome"] for each in told] == ["committed"] * 100 + ["conflict"]
    assert len(service.proxy.sends(order)) == 100
    query = f"TaskQueue = '{service.queue}' AND WorkflowType = 'onceward.Accepted'"
    assert 0 < (await (await service.temporal()).count_workflows(query)).count < 20
