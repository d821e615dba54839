"""The gate, the operator's actions and the reconciler, through the real service."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from onceward.testing.proxy import Action, Fault
from tests.support.service import SIGNED
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


def grant(name, seconds=3600):
    return {
        "name": name,
        "expires_at": (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(),
    }


async def parked(service, order, action=Action.DROP):
    service.proxy.add(Fault(action, marker=order))
    effect_id = await service.accepted("blind", order)
    await service.until(effect_id, hold="parked")
    return effect_id


async def test_a_wait_holds_no_slot_and_a_resume_wakes_it_by_signal(service, order):
    await service.control("pause", target="scope", name=order)
    effect_id = await service.accepted("probed", order, scope=order)
    handle, _ = await service.pending_activity(effect_id)
    assert await service.made(order) == 0
    await service.cli("resume", "--scope", order, "--reason", "fixed")
    await handle.result()
    history = (await handle.fetch_history()).events
    assert any(each.HasField("workflow_execution_signaled_event_attributes") for each in history)
    assert await service.made(order) == 1


async def test_a_block_denies_and_binds_no_payload(service, order):
    await service.control("block", target="scope", name=order)
    denied = await service.post("probed", order, scope=order, amount="1")
    assert (denied.status_code, denied.json()["outcome"]) == (403, "denied")
    assert (
        await service.caller.get(f"/v1/effects/{denied.json()['effect_id']}")
    ).status_code == 404
    await service.control("unblock", target="scope", name=order)
    assert (await service.post("probed", order, scope=order, amount="2")).status_code == 201


async def test_a_rate_cap_spaces_sends(service, order):
    replies = await asyncio.gather(*(service.post("capped", f"{order}-{n}") for n in range(3)))
    claims = sorted(
        [
            datetime.fromisoformat(event["at"])
            for reply in replies
            for event in (await service.effect(reply.json()["effect_id"]))["events"]
            if event["kind"] == "claimed"
        ]
    )
    assert [reply.status_code for reply in replies] == [201] * 3
    assert claims[2] - claims[0] >= timedelta(seconds=2.99)


async def test_grants_and_branches(service, order):
    assert (await service.post("probed", order, authority=grant(order, -1))).status_code == 403
    asking = [
        asyncio.create_task(service.post("approved", f"{order}-{number}", **given))
        for number, given in enumerate([{"authority": grant(order)}, {"branch": f"{order}/b"}])
    ]

    async def both_wait():
        waiting = await service.operator.get("/v1/effects?attention=approval&limit=1000")
        return waiting.text.count(f"{order}-") == 2

    await eventually(both_wait)
    await service.control("revoke-grant", name=order)
    await service.control("cancel-branch", name=order)
    revoked, cancelled = [(await each).json() for each in asking]
    assert (revoked["outcome"], cancelled["outcome"]) == ("denied", "denied")
    assert "revoked" in revoked["message"]
    assert service.proxy.sends(order) == []
    assert (await service.post("probed", order, branch=f"{order}x")).status_code == 201
    assert (await service.post("probed", order, authority=grant(order))).status_code == 200


async def test_an_approval_does_not_cover_a_corrected_payload(service, order):
    service.proxy.add(Fault(Action.REFUSE, marker=order, status=422))
    effect_id = await service.accepted("approved", order)
    await service.act(effect_id, "approve")
    await service.until(effect_id, state="SETTLED_FAILED")
    await service.act(effect_id, "reopen", fields={"amount": "9000"})
    await service.until(effect_id, hold="approval")
    assert len(service.proxy.sends(order)) == 1


async def test_mark_done_is_signed_searchable_and_refuses_a_stale_version(service, order):
    effect_id = await parked(service, order, Action.LOSE_REPLY)
    await service.act(effect_id, "mark-done", version=1, status=409)
    await service.act(effect_id, "mark-done", version=None, status=422)
    await service.act(effect_id, "mark-done", destination_id=f"seen-{order}")
    assert (await service.effect(effect_id))["events"][-1]["signature"] == SIGNED
    for text in (order, f"seen-{order}", effect_id[:10], f"ow_{effect_id[:32]}"):
        found = (await service.operator.get("/v1/effects", params={"q": text})).json()["effects"]
        assert [each["effect_id"] for each in found] == [effect_id]


async def test_one_resend_means_one(service, order):
    effect_id = await parked(service, order)
    again = Fault(Action.DROP, marker=order)
    service.proxy.add(again)
    await service.act(effect_id, "resend")
    await service.proxy.struck(again)
    effect = await service.until(effect_id, hold="parked")
    await service.cli("abandon", effect_id, "--version", effect["version"], "--reason", "stop")
    assert (await service.post("blind", order)).status_code == 424
    assert len(service.proxy.sends(order)) == 2


async def test_a_terminated_workflow_is_replaced(service, order):
    effect_id = await service.accepted("approved", order)
    handle, _ = await service.pending_activity(effect_id)
    await handle.terminate()
    await service.act(effect_id, "approve")
    await service.until(effect_id, state="SETTLED_COMMITTED")
    assert await service.made(order) == 1


async def test_a_broken_bound_is_reported_and_compensated(service, order):
    await service.post("bounded", order[::-1])  # The probe's witness.
    service.proxy.add(Fault(Action.DELIVER_LATE, marker=order, delay=9))
    effect_id = (await service.post("bounded", order)).json()["effect_id"]
    effect = await service.until(effect_id, classification="DUPLICATE", attention="finding")
    assert await service.made(order) == 2
    remedy = json.dumps({"order_id": f"{order}-undo", "amount": "-180.00"})
    await service.cli(
        *("compensate", effect_id, "--version", effect["version"], "--reason", "paid twice"),
        *("--type", "blind", "--scope", "acme/prod", "--fields", remedy),
    )
    await eventually(lambda: service.made(f"{order}-undo"))
    assert (await service.effect(effect_id))["attention"] is None


async def test_the_sweep_flags_strangers_and_spares_sends_in_flight(service, order):
    service.proxy.add(Fault(Action.HOLD_REPLY, marker=order), Fault(Action.DROP, "GET", order, 999))
    ours = await service.accepted("swept", order)
    async with httpx.AsyncClient() as http:
        stranger = {"client_ref": "ow_" + (order * 3)[:32]}
        made = (await http.post(f"{service.reference.url}/c2/swept", json=stranger)).json()

    async def orphans():
        found = await service.operator.get("/v1/effects?destination=swept&attention=finding")
        return found.json()["effects"]

    await service.until(ours, state="SETTLED_COMMITTED")
    [orphan] = await eventually(orphans)
    assert (orphan["classification"], orphan["identity"]) == (
        "ORPHANED",
        {"destination_id": made["id"]},
    )
    await service.act(orphan["effect_id"], "accept")
    assert await orphans() == []


async def test_probe_now(service, order):
    effect_id = (await service.post("probed", order)).json()["effect_id"]
    await service.act(effect_id, "probe")
    await service.until(effect_id, classification="CONFIRMED_UNIQUE")


async def test_after_a_restore_a_first_send_needs_a_probe_or_a_release(service, order):
    assert (await service.post("bounded", f"{order}-witness")).status_code == 201
    await service.cli("declare-restore", "--reason", "failover")
    try:
        blind = await service.accepted("blind", f"{order}-blind")
        assert (await service.post("bounded", f"{order}-bounded")).status_code == 201
        asked = [each.method for each in service.proxy.log if each.mentions(f"{order}-bounded")]
        assert asked[0] == "GET"
        await service.until(blind, hold="release")
        assert await service.made(f"{order}-blind") == 0
        await service.act(blind, "release")
        await service.until(blind, state="SETTLED_COMMITTED")
    finally:
        await service.control("end-restore")


async def test_a_callers_token_can_do_none_of_this(service):
    paths = (await service.caller.get("/openapi.json")).json()["paths"]
    theirs = [
        (method, path.replace("{effect_id}", "0" * 64))
        for path, methods in paths.items()
        for method, operation in methods.items()
        if operation.get("tags") not in (["caller"], ["provider"]) and path != "/healthz"
    ]
    assert len(theirs) > 20
    for method, path in theirs:
        assert (await service.caller.request(method, path, json=SIGNED)).status_code == 403
        assert (await service.caller.request(method, path, auth=("a", "b"))).status_code == 401
