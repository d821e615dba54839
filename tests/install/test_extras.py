"""Each extra is enough for what it promises, and `[all]` for everything."""

import json

import httpx
import mcp
import pytest

from onceward.local.processes import Child, free_port


def starter(venv, folder, reference):
    venv.run("onceward", "init", cwd=folder)
    config = folder / "onceward.toml"
    config.write_text(config.read_text().replace("http://127.0.0.1:9000", reference.url))
    return config


async def check_service(venv, folder, reference, ledger_url):
    config, port = starter(venv, folder, reference), free_port()
    env = venv.env | {
        "ONCEWARD_HOME": str(folder / ".onceward"),
        "ONCEWARD_LEDGER": ledger_url,
        "ONCEWARD_TOKEN": "a-token-for-tests",
    }
    command = [venv.bin / "onceward", "serve", "--config", config, "--port", port]
    body = {"type": "order.create", "scope": "s", "fields": {"order_id": "1", "amount": "2.50"}}
    async with (
        Child(command, folder / "serve.log", env) as service,
        httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": "Bearer a-token-for-tests"},
            timeout=90,
        ) as http,
    ):
        await service.ready(port)
        replies = [await http.post("/v1/effects?wait=60", json=body) for _ in range(2)]
        assert [each.json()["outcome"] for each in replies] == ["committed", "duplicate"]
        for path in ("/metrics", "/openapi.json", "/console/static/console.css"):
            assert (await http.get(path)).status_code == 200, path
        page = await http.get("/console/")
        assert (page.status_code, "<h1>Sign in</h1>" in page.text) == (401, True)
    assert len(await reference.committed()) == 1


async def check_mcp(venv, folder, reference):
    arguments = ["mcp", "--scope", "acme", "--config", str(starter(venv, folder, reference))]
    server = mcp.StdioServerParameters(
        command=str(venv.bin / "onceward"), args=arguments, env=venv.env, cwd=folder
    )
    async with mcp.Client(server) as client:
        for _ in range(2):
            await client.call_tool("order_create", {"order_id": "1", "amount": "2.50"})
    assert len(await reference.committed()) == 1


async def test_the_service_on_postgresql(new_venv, wheel, tmp_path, reference, postgres):
    venv = new_venv().install(f"{wheel}[postgres,service]")
    assert "mcp" not in venv.packages()
    await check_service(venv, tmp_path, reference, postgres.new_database())


async def test_mcp(new_venv, wheel, tmp_path, reference):
    await check_mcp(new_venv().install(f"{wheel}[mcp]"), tmp_path, reference)


@pytest.fixture(scope="module")
def everything(new_venv, wheel):
    return new_venv().install(f"{wheel}[all]")


def test_all_imports_every_module(everything):
    code = """
import pkgutil, onceward
for module in pkgutil.walk_packages(onceward.__path__, "onceward."):
    # These run on import, or need pytest.
    if not module.name.endswith(("__main__", "migrations.env", "testing.fixtures")):
        __import__(module.name)
"""
    everything.run("python", "-c", code)
    assert "stripe" not in everything.packages()


def test_all_fetches_temporal_and_writes_a_report(everything, tmp_path):
    plan = ("--quick", "--arms", "b5,once", "--faults", "response-lost", "--tiers", "C2")
    env = {"PATH": str(everything.bin), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = everything.run(
        "onceward", "contrast", *plan, "--json", "--report", "report.html", cwd=tmp_path, env=env
    )
    cells = json.loads(done.stdout)["cells"]
    assert {cell["arm"]: cell["duplicates"] for cell in cells} == {"b5": 1, "once": 0}
    assert "response-lost" in (tmp_path / "report.html").read_text()
