from onceward.testing.proxy import Action, Fault
from tests.support.mcp import connect
from tests.support.service import KINDS, configuration
from tests.support.waiting import eventually


async def test_the_sdks_client_gets_once_only_tools(tmp_path, temporal_address, proxy, reference):
    (tmp_path / "onceward.toml").write_text(configuration(proxy.url, reference.url, every="1h"))
    proxy.add(Fault(Action.LOSE_REPLY, times=2))
    async with connect(
        tmp_path, temporal_address, "--bind", "order_id=ORD-1", "--wait", "1"
    ) as client:

        async def call(name, **given):
            return (await client.call_tool(name, given)).structured_content

        async def until(status, told):
            async def reached():
                found = await call("effect_status", effect_id=told["effect_id"])
                return found if found["status"] == status else None

            return await eventually(reached)

        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert "order_id" not in tools["probed"].input_schema["properties"]
        assert tools.keys() == {*KINDS, "effect_status"}

        first = await until("already_done", await call("probed", amount="5.00"))
        again = await call("probed", amount="5", note="reworded")
        assert (again["status"], again["result"]) == ("already_done", first["result"])
        assert (await call("probed", amount="6"))["differing"] == ["amount"]
        assert (await client.call_tool("probed", {"amount": "6", "order_id": "X"})).is_error
        assert (
            "Do not retry" in (await until("unknown", await call("blind", amount="1")))["message"]
        )
        assert (await call("approved", amount="1"))["status"] == "waiting"
    assert [made.collection for made in await reference.committed()] == ["/c2/probed", "/c3/blind"]
