"""Named tokens, against every route and console page."""

import json
import re

import pytest
import pytest_asyncio

from onceward.core.protocol.operator_actions import Verb
from onceward.service.console import actions, auth, bulk_actions, pages
from tests.support.service import SIGNED, serving

pytestmark = pytest.mark.asyncio(loop_scope="module")
SECRET_ORDER = "order-of-acme-7731"
MORE = """
[effects.limited]
destination = "probed"
fields = { order_id = "string", amount = "decimal", note = "string?" }
identity = ["order_id"]
approval = { field = "amount", over = "500" }
budgets = [{ sum = "amount", limit = "1000", per = "24h" }]
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["sqlite", "postgresql"])
async def service(request, tmp_path_factory, reference_process, temporal_address, postgres):
    folder = tmp_path_factory.mktemp("tokens")
    ledger = postgres.new_database() if request.param == "postgresql" else None
    async with serving(folder, reference_process, temporal_address, ledger=ledger, more=MORE) as it:
        yield it


async def principal(service, name, *limits):
    made = await service.cli("tokens", "create", name, *limits, "--json")
    return await bearing(service, json.loads(made.stdout)["token"])


async def bearing(service, token):
    http = service._http(token)
    await http.post("/console/sign-in", data={"token": token})
    page = (await http.get("/console/effects")).text
    http.csrf = next(iter(re.findall(r'name="csrf" value="(\w+)"', page)), "")
    return http


@pytest.mark.slow
async def test_no_route_leaks_or_changes_anything_for_a_stranger(service):
    held = await service.accepted("approved", SECRET_ORDER)
    await service.control("pause", target="effect", name=held)
    await service.control("pause", target="scope", name="acme/prod")
    owner = await principal(service, "owner", "--operator")
    form = {"csrf": owner.csrf, "verb": "approve", "rows": "all"}
    job = (await owner.post("/console/bulk", data=form)).headers["location"].rpartition("/")[2]
    strangers = {
        "another scope": await principal(service, "rival", "--operator", "--scope", "other/*"),
        "another type": await principal(service, "typed", "--operator", "--type", "keyed"),
        "a caller": await principal(service, "app", "--scope", "other/prod"),
        "revoked": await principal(service, "gone", "--operator"),
    }
    await service.cli("tokens", "revoke", "gone", "--reason", "left")
    before = await service.until(held, hold="approval", owner="service")
    orders = (await service.operator.get("/v1/controls")).json()

    new = {
        "type": "approved",
        "scope": "acme/prod",
        "fields": {"order_id": SECRET_ORDER, "amount": "1"},
    }
    decided = SIGNED | {"version": before["version"]}
    aims = [
        ("all", ""),
        ("scope", "acme/prod"),
        ("type", "approved"),
        ("destination", "approved"),
        ("effect", held),
    ]
    bodies = [
        new,
        {"effects": [new]},
        decided,
        decided | {"effect": new},
        SIGNED,
        SIGNED | {"type": "approved", "scope": "acme/prod", "identity": {"order_id": SECRET_ORDER}},
        *(SIGNED | {"name": name} for name in ("approved", "owner")),
        *(SIGNED | {"target": target, "name": name} for target, name in aims),
        {"scope": "acme/prod", "types": ["approved"], "expires_in": "1h"},
    ]
    forms = [
        {
            "version": before["version"],
            "verb": "approve",
            "rows": "ticked",
            f"tick-{held}": before["version"],
            "rate": 9,
        },
        *(
            {"target": target, "name": name, "resume": resume}
            for target, name in aims
            for resume in ("", "1")
        ),
    ]
    routes = [
        (method.upper(), path)
        for path, methods in (await service.caller.get("/openapi.json")).json()["paths"].items()
        for method in methods
        if path != "/healthz"
    ] + [
        (method, f"/console{route.path}".replace("{action}", verb))
        for module in (pages, auth, actions, bulk_actions)
        for route in module.router.routes
        for method in route.methods
        for verb in (Verb if "{action}" in route.path else [""])
        if not route.path.startswith("/sign-")
    ]
    assert len(routes) > 50
    for who, http in strangers.items():
        for method, path in routes:
            url = re.sub(r"\{effect\w*\}", held, path).replace("{name}", job)
            if method == "GET":
                asked = [{"params": {"q": q}} for q in ("", held[:12], "7731")]
            elif path.startswith("/console"):
                asked = [{"data": each | {"csrf": http.csrf, "reason": "r"}} for each in forms]
            else:
                asked = [{"json": each} for each in bodies]
            for given in asked:
                reply = await http.request(method, url, **given)
                assert SECRET_ORDER not in reply.text, (who, path)
                assert held not in reply.text or held in f"{url}{given}", (who, path)
                if method == "POST" or held in url or path == "/metrics":
                    assert 400 <= reply.status_code < 500, (who, path, given)
    assert (await strangers["a caller"].get(f"/v1/effects/{held}")).status_code == 404
    assert (await strangers["a caller"].post("/v1/effects", json=new)).status_code == 403
    assert (await strangers["revoked"].get("/console/effects")).status_code == 401
    assert await service.effect(held) == before
    assert (await service.operator.get("/v1/controls")).json() == orders
    assert SECRET_ORDER in (await owner.get("/console/effects")).text
    await service.control("resume", target="scope", name="acme/prod")


async def test_an_approver_sees_the_limits_and_cannot_approve_their_own(service, order):
    ana, ben = [
        await principal(service, name, "--operator", "--scope", "acme/*") for name in ("ana", "ben")
    ]
    made = await ana.post(
        "/v1/tokens", json={"name": "chat", "scope": "acme/prod", "expires_in": "1h"}
    )
    chat = service._http(made.json()["token"])
    body = {"type": "limited", "scope": "acme/prod", "fields": {"order_id": order, "amount": "510"}}
    held = (await chat.post("/v1/effects?wait=0", json=body)).json()["effect_id"]
    page = (await ben.get("/console/approvals")).text
    for fact in ("510", "over 500", "ana/chat", "1000 is left"):
        assert fact in page
    decision = {
        "by": "somebody else",
        "reason": "r",
        "version": (await service.effect(held))["version"],
    }
    assert (await ana.post(f"/v1/effects/{held}/approve", json=decision)).status_code == 409
    assert (await ben.post(f"/v1/effects/{held}/approve", json=decision)).status_code == 200
    found = await service.until(held, state="SETTLED_COMMITTED")
    assert [it["signature"]["by"] for it in found["events"] if it["kind"] == "approved"] == ["ben"]
    assert "490 is left" in (await ben.get(f"/console/effects/{held}")).text
    await service.cli("tokens", "revoke", "ana", "--reason", "left")
    assert (await chat.get(f"/v1/effects/{held}")).status_code == 401
    listed = (await service.cli("tokens", "list", "--json")).stdout
    assert ("ana/chat" in listed, "owt_" in listed) == (True, False)
    await service.cli("tokens", "create", "ana", status=2)
