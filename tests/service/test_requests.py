"""What callers send, good and bad."""

import asyncio
import subprocess
import sys
from decimal import Decimal

import httpx
import pytest

from onceward import (
    AsyncOncewardClient,
    Effect,
    Identity,
    InvalidEffect,
    OncewardClient,
    ServiceError,
)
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
        with pytest.raises(InvalidEffect, match=r"^amount: ") as refusal:
            await client.submit("blind", {**fields, "amount": "much"}, scope="s")
        assert "amount: " not in refusal.value.problem
    with OncewardClient(service.url, TOKEN) as client:
        again = client.submit("blind", fields, scope="s")
        assert client.submit("blind", {**fields, "amount": 2}, scope="s").differing == ("amount",)
        assert client.status("f" * 64) is None
    assert (first.kind, again.kind, again.receipt.duplicate) == ("committed", "duplicate", True)
    assert again.receipt.result == first.receipt.result
    with OncewardClient(service.url, "wrong") as client, pytest.raises(ServiceError, match="401"):
        client.status(first.effect_id)


async def test_both_clients_submit_a_batch(service, order):
    class Blind(Effect, name="blind"):
        order_id: Identity[str]
        amount: Decimal

    orders = [f"{order}-{n}" for n in range(3)]
    effects = [Blind(order_id=orders[0], amount=1), ("blind", {"order_id": orders[1], "amount": 1})]
    async with AsyncOncewardClient(service.url, TOKEN) as client:
        for amount in ("much", float("nan")):
            bad = ("blind", {"order_id": orders[2], "amount": amount})
            with pytest.raises(InvalidEffect, match=r"^effects\.2\.amount: "):
                await client.submit_many([*effects, bad], scope="s")
        assert service.proxy.sends(order) == []
        first = await client.submit_many(iter(effects), scope="s", wait=60, request_id=order)
    with OncewardClient(service.url, TOKEN) as client:
        retried = client.submit_many(effects, scope="s", request_id=order)
        twice = [Blind(order_id=orders[2], amount=1)] * 2
        later = await asyncio.to_thread(client.submit_many, [*effects, *twice], scope="s", wait=60)
        assert client.submit_many([], scope="s") == []
    assert [each.kind for each in first + retried] == ["committed"] * 4
    assert sorted(each.kind for each in later) == ["committed", *["duplicate"] * 3]
    assert [each.effect_id for each in later[:2]] == [each.effect_id for each in first]
    assert [await service.made(each) for each in orders] == [1, 1, 1]


async def test_only_the_services_own_404_means_never_accepted(service, order):
    await service.control("block", target="scope", name=order)
    denied = (await service.post("blind", order, scope=order)).json()["effect_id"]
    async with AsyncOncewardClient(service.url, TOKEN) as client:
        assert (await client.status(denied), await client.status("f" * 64)) == (None, None)
    async with AsyncOncewardClient(f"{service.url}/api", TOKEN) as client:
        with pytest.raises(ServiceError, match="404"):
            await client.status(denied)


async def test_the_start_of_two_ids_does_not_mean_never_accepted(service):
    """These two orders were found by search: their ids begin with the same eight digits."""
    ids = [await service.accepted("approved", each, scope="s") for each in ("N-93938", "N-100541")]
    assert ids[0][:8] == ids[1][:8]
    async with AsyncOncewardClient(service.url, TOKEN) as client:
        with pytest.raises(ServiceError, match="several"):
            await client.status(ids[0][:8])


@pytest.mark.parametrize(
    "body",
    [
        "<h1>Gone</h1>",
        '{"message": "no route matched"}',
        '{"message": "no effect has the id"}',
        '{"code": 404}',
        "[]",
        "",
    ],
)
async def test_another_servers_404_is_an_error(service, body, monkeypatch):
    reply = httpx.Response(404, text=body)
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: reply)
    with OncewardClient(service.url, TOKEN) as client, pytest.raises(ServiceError, match="404"):
        client.status("f" * 64)


@pytest.mark.slow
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
