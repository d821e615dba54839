"""Tokens that end in the middle of something, and odd names. These need only a ledger."""

import re
from types import SimpleNamespace

import httpx
import pytest

from onceward.core.errors import Forbidden, TooLarge
from onceward.core.model.callers import sign
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.identity import subject_of
from onceward.core.model.principals import Principal
from onceward.core.protocol import operator_actions
from onceward.ledger import Ledger, search
from onceward.operations import bulk, named_tokens
from onceward.operations.operator import Operator
from onceward.service.api import build_app, common
from onceward.service.console import mount_console
from onceward.service.mcp import gateway
from onceward.service.runtime.tokens import Tokens

BY = sign("root", "left")


async def no_temporal():
    return None


@pytest.fixture
async def operator(tmp_path):
    async with Ledger(f"sqlite:///{tmp_path}/ledger.db") as ledger:
        yield Operator(ledger, no_temporal, "queue")


def client(operator, home):
    tokens = Tokens("caller", "operator")
    app = build_app(SimpleNamespace(ledger=operator.ledger, operator=operator), tokens)
    mount_console(app, operator, tokens, home)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def make(operator, name, /, **limits):
    return await named_tokens.create(operator, Principal(name, **limits), None)


async def revoke(operator, name):
    await named_tokens.revoke(operator, name, BY)


async def test_a_bulk_action_stops_when_its_token_is_revoked(operator, monkeypatch):
    for order in "123":
        subject = subject_of("refund", "acme", {"order": order})
        await operator.ledger.apply(
            subject.effect_id, lambda d, s=subject: operator_actions.cancel(d, s, BY)
        )
    _, principal = await make(operator, "ana", operator=True)
    ana = operator.acting_as(principal)
    plan = await bulk.plan(ana, search.Filter(), operator_actions.Verb.REOPEN)
    stored, apply = await bulk.save(ana, plan), Operator.apply

    async def apply_and_revoke(*given):
        await revoke(operator, "ana")
        return await apply(*given)

    monkeypatch.setattr(Operator, "apply", apply_and_revoke)
    run = await bulk.Run(ana, stored, principal.signs(None, "r"), 1000).start()
    with pytest.raises(Forbidden):
        await run.finish()
    assert (await bulk.load(ana, stored.row.id)).progress.done == 1
    assert (
        len((await bulk.plan(operator, search.Filter(), operator_actions.Verb.REOPEN)).records) == 2
    )


@pytest.mark.parametrize("path", ["/v1/controls/pause", "/console/pause"])
async def test_a_body_that_arrives_after_revocation_does_nothing(
    operator, tmp_path, monkeypatch, path
):
    monkeypatch.setattr(common, "SLOW_BODY", 0)
    secret, _ = await make(operator, "ana", operator=True)
    async with client(operator, tmp_path) as http:
        await http.post("/console/sign-in", data={"token": secret})
        csrf = re.findall(r'name="csrf" value="(\w+)"', (await http.get("/console/effects")).text)

        async def late():
            await revoke(operator, "ana")
            yield b'{"reason": "r"}' if "v1" in path else f"reason=r&csrf={csrf[0]}".encode()

        reply = await http.post(path, content=late(), headers={"Authorization": f"Bearer {secret}"})
    assert (reply.status_code, await operator.controls_in_force()) == (401, [])


async def test_a_late_body_is_refused_over_mcp_too(operator, monkeypatch):
    monkeypatch.setattr(gateway, "SLOW_BODY", 0)
    secret, _ = await make(operator, "chat", scopes=("acme",))
    node = SimpleNamespace(ledger=operator.ledger, routes=[], config=SimpleNamespace(upstreams={}))
    endpoint = gateway.HttpGateway(node, Tokens("caller", "operator"))
    headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}

    async def ping(*, revoking):
        if revoking:
            await revoke(operator, "chat")
        yield b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'

    http = httpx.AsyncClient(transport=httpx.ASGITransport(endpoint), headers=headers)
    async with endpoint.running(), http:
        for revoking, status in ((False, 200), (True, 401)):
            reply = await http.post("http://localhost/mcp", content=ping(revoking=revoking))
            assert reply.status_code == status


async def test_mcp_refuses_a_foreign_origin(operator):
    secret, _ = await make(operator, "chat", scopes=("acme",))
    node = SimpleNamespace(ledger=operator.ledger, routes=[], config=SimpleNamespace(upstreams={}))
    endpoint = gateway.HttpGateway(node, Tokens("caller", "operator"))
    headers = {"Authorization": f"Bearer {secret}"}
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    http = httpx.AsyncClient(transport=httpx.ASGITransport(endpoint), headers=headers)
    async with endpoint.running(), http:
        for more, status in [
            ({"Origin": "http://other.test"}, 403),
            ({"Origin": "http://other.test", "Host": "other.test"}, 403),
            ({"Origin": "http://localhost.other.test"}, 403),
            ({"Origin": "null", "Authorization": ""}, 403),
            ({"Origin": "http://localhost:6274"}, 200),
            ({"Host": "onceward.test"}, 200),
        ]:
            reply = await http.post("http://localhost/mcp", json=ping, headers=more)
            assert reply.status_code == status, more


async def test_a_cookie_does_not_pass_for_a_namesake_in_another_ledger(operator, tmp_path):
    secret, _ = await make(operator, "ana", operator=True, scopes=("acme",))
    async with Ledger(f"sqlite:///{tmp_path}/other.db") as ledger:
        other = Operator(ledger, no_temporal, "queue")
        await make(other, "ana")
        async with client(operator, tmp_path) as here, client(other, tmp_path) as there:
            await here.post("/console/sign-in", data={"token": secret})
            there.cookies = here.cookies
            replies = [await http.get("/console/effects") for http in (here, there)]
    assert [reply.status_code for reply in replies] == [200, 401]


async def test_a_scope_is_held_to_the_limits_as_it_is_stored(operator):
    limited = operator.acting_as(Principal("ana", operator=True, scopes=("cafe*",)))
    with pytest.raises(Forbidden):
        await limited.place(ControlKind.PAUSE, Target.SCOPE, "cafe\u0301", BY)
    await limited.place(ControlKind.PAUSE, Target.SCOPE, " cafeteria ", BY, unseen=True)
    assert [each.name for each in await operator.controls_in_force()] == ["cafeteria"]


async def test_no_token_gets_a_name_too_long_to_revoke(operator):
    _, ana = await make(operator, "ana", operator=True)
    with pytest.raises(TooLarge):
        await make(operator.acting_as(ana), "x" * 512)
