"""`onceward mcp` and /mcp in front of an imitation upstream."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from tests.support.imitation_mcp import ERROR, notes
from tests.support.mcp import IMITATION, connect, names, settled, text, told
from tests.support.service import KINDS, serving

CONVERSATIONS = 200
UPSTREAM = f"""
[upstreams.notes]
command = {IMITATION}
pass = ["read"]
timeout = "10s"

[effects.unbound]
destination = "note"
fields = {{ order = "string", note = "string" }}
identity = ["order"]

[destinations.note]
kind = "mcp"
upstream = "notes"
tool = "add"
arguments = {{ note = "{{note}}" }}
"""
VALIDATED = """
[effects.note]
python = "validated_notes:Note"
destination = "plain"

[destinations.plain]
kind = "mcp"
upstream = "notes"
tool = "add"
arguments = { note = "{order_id} {note}", how = "{how}" }
send_timeout = "60s"
"""
MODULE = """
from pydantic import field_validator

from onceward import Effect, Identity


class Note(Effect, name="note"):
    order_id: Identity[str]
    note: Identity[str]
    how: str | None = None

    @field_validator("order_id")
    @classmethod
    def upper(cls, value):
        return value.upper()

    @field_validator("note")
    @classmethod
    def faulty(cls, value):
        return {}[value] if value == "boom" else value
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "onceward.toml").write_text(UPSTREAM + VALIDATED)
    (tmp_path / "validated_notes.py").write_text(MODULE)
    return tmp_path


@pytest.mark.slow
async def test_one_conversation_goes_on_whatever_either_side_does(folder, temporal_address):
    async with connect(folder, temporal_address, "--bind", "order_id=ord-77") as client:
        assert await names(client) == {"note", "read", "effect_status"}
        for hidden in ("add", "wipe", "unbound"):
            assert "is not a tool" in (await told(client, hidden, note="x"))["message"]

        assert [it.name for it in (await client.list_resources()).resources] == ["rules"]
        assert (await client.read_resource("notes://rules")).contents[0].text == "Be brief."
        assert [it.name for it in (await client.list_prompts()).prompts] == ["greet"]
        assert (await client.get_prompt("greet")).messages[0].content.text == "Hello"
        failed = await client.call_tool("read", {"how": "fail", "says": "No such page"})
        assert (failed.is_error, failed.content[0].text) == (True, "No such page")
        for ask in (client.call_tool("read", {"how": "raise"}), client.read_resource("notes://x")):
            with pytest.raises(MCPError) as raised:
                await ask
            assert raised.value.error.model_dump() == ERROR

        assert await text(client, "read", how="noise", says="clear") == "clear"
        assert "larger than 8 MiB" in await text(client, "read", how="huge")
        for trouble in ("die", "hang"):
            assert "gave no answer" in await text(client, "read", how=trouble)
            assert await text(client, "read", says="back") == "back"

        for arguments, problem in [
            ({"note": "boom"}, "a validator raised KeyError"),
            ({"note": "long", "how": "x" * 300_000}, "256 KiB"),
            ({"note": "x" * 600}, "512"),
        ]:
            refused = await told(client, "note", **arguments)
            assert (refused["status"], problem in refused["message"]) == ("invalid", True), refused

        huge = await told(client, "note", note="huge", how="huge")
        assert len(str(huge)) < 5000
        await settled(client, huge)
    assert notes(folder) == ["ORD-77 huge"]


@pytest.mark.slow
async def test_a_type_without_the_bound_field_is_served_if_named(folder, temporal_address):
    named = ("--bind", "order_id=ord-77", "--type", "note", "--type", "unbound")
    async with connect(folder, temporal_address, *named) as client:
        assert await names(client) == {"note", "unbound", "read", "effect_status"}


@asynccontextmanager
async def conversation(service, token):
    headers = {"Authorization": f"Bearer {token}"}
    # Nothing here is TLS, and to load certificates for each client would take seconds.
    limits = httpx2.Limits(keepalive_expiry=1)
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120, verify=False, limits=limits) as http,
        Client(streamable_http_client(f"{service.url}/mcp", http_client=http)) as client,
    ):
        yield client


@pytest.mark.slow
async def test_one_service_keeps_many_conversations_apart(tmp_path, temporal_address, reference):
    async with serving(tmp_path, reference, temporal_address, every="1h", more=UPSTREAM) as service:

        def resident():
            command = ["ps", "-o", "rss=", "-p", str(service.child.pid)]
            return int(subprocess.check_output(command)) * 1024

        def mint(order, maker=None, **more):
            body = {"scope": "acme/prod", "bind": {"order_id": order}, "expires_in": "1h", **more}
            headers = {"Authorization": f"Bearer {maker}"} if maker else {}
            return service.operator.post("/v1/tokens", json=body, headers=headers)

        async def token(order):
            return (await mint(order)).raise_for_status().json()["token"]

        async with conversation(service, await token("first")) as client:
            assert await names(client) == {*KINDS, "read", "effect_status"}
            assert await text(client, "read", says="passed") == "passed"
            assert (await client.list_resources()).resources == []
            with pytest.raises(MCPError, match="no resources"):
                await client.read_resource("notes://rules")
            await settled(client, await told(client, "blind", amount="1"))

        ids, sizes, before = {}, [], resident()
        together, few = asyncio.Barrier(CONVERSATIONS), asyncio.Semaphore(10)

        async def converse(number, secret):
            other = (number + 1) % CONVERSATIONS
            async with conversation(service, secret) as client:
                async with few:
                    own = await told(client, "blind", amount=str(number + 1))
                    await settled(client, own)
                ids[number] = own["effect_id"]
                await together.wait()
                seen = await told(client, "effect_status", effect_id=ids[other])
                acted = await told(client, "blind", amount="1", order_id=f"ORD-{other}")
                assert (seen["status"], acted["status"]) == ("invalid", "invalid")
                if await together.wait() == 0:
                    sizes.append(resident())
                await together.wait()

        secrets = [await token(f"ORD-{number}") for number in range(CONVERSATIONS)]
        async with asyncio.TaskGroup() as group:
            for number, secret in enumerate(secrets):
                group.create_task(converse(number, secret))

        made = [(it.item["order_id"], int(it.item["amount"])) for it in await reference.committed()]
        wanted = [("first", 1), *((f"ORD-{n}", n + 1) for n in range(CONVERSATIONS))]
        assert sorted(made) == sorted(wanted)
        each = (sizes[0] - before) // CONVERSATIONS
        print(f"{each} bytes for each conversation")
        assert each < 1_000_000

        assert (await service.caller.post("/mcp", json={})).status_code == 403
        stranger = {"Authorization": "Bearer wrong"}
        assert (await service.caller.post("/mcp", json={}, headers=stranger)).status_code == 401

        # Types that a token only inherited must not count as named, and be served unbound.
        limits = ("--operator", "--type", "blind", "--type", "unbound", "--json")
        ana = json.loads((await service.cli("tokens", "create", "ana", *limits)).stdout)["token"]
        assert "types" in (refused := await mint("ORD-1", ana)).text
        assert refused.is_client_error
        assert (await mint("ORD-1", ana, types=["blind"])).status_code == 201
