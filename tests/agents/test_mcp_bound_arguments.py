"""A binding reaches passed tools and prompts, and `onceward mcp` has one ledger from any folder."""

import json
import sys

import pytest

from onceward.core.errors import ConfigError
from onceward.service.config.settings import Settings
from tests.support.command import onceward
from tests.support.imitation_mcp import notes
from tests.support.mcp import connect, load, settled, text, told

SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")

@server.tool()
def orders(customer: str, limit: int = 5) -> str:
    return f"{limit} of {customer!r}"

@server.tool()
def invoices(Customer: int | None = None) -> str:
    return repr(Customer)

@server.tool()
def refund(customer: str) -> str:
    return "ok"

@server.prompt()
def summary(customer: str = "everybody") -> str:
    return customer

server.run()
"""
FILE = f"""
[upstreams.shop]
command = {json.dumps([sys.executable, "shop.py"])}
pass = ["orders", "invoices"]

[effects.refund]
destination = "refund"
fields = {{ customer = "string" }}
identity = ["customer"]

[destinations.refund]
kind = "mcp"
upstream = "shop"
tool = "refund"
"""


@pytest.mark.slow
async def test_what_is_passed_gets_the_bound_value(tmp_path, temporal_address):
    (tmp_path / "shop.py").write_text(SERVER)
    (tmp_path / "onceward.toml").write_text(FILE)
    async with connect(tmp_path, temporal_address, "--bind", "customer=7") as client:
        assert await text(client, "orders", customer="8", limit=2) == "2 of '7'"
        assert await text(client, "orders") == "5 of '7'"
        for given in ({}, {"Customer": 8}, {"Customer": None}):
            assert await text(client, "invoices", **given) == "7"
        for given in (None, {"customer": "8"}):
            assert (await client.get_prompt("summary", given)).messages[0].content.text == "7"
        [schema] = [
            it.input_schema for it in (await client.list_tools()).tools if it.name == "orders"
        ]
        assert ([*schema["properties"]], schema["required"]) == (["limit"], [])


@pytest.mark.slow
async def test_the_ledger_is_the_same_from_any_folder(tmp_path, temporal_address):
    load(tmp_path)
    file = ("--config", str(tmp_path / "onceward.toml"))
    for name in "ab":
        (folder := tmp_path / name).mkdir()
        async with connect(folder, temporal_address, *file) as client:
            await settled(client, await told(client, "note", note="once"))
        assert not (folder / ".onceward").exists()
    assert len(notes(tmp_path)) == 1
    assert "once" in onceward("export", cwd=tmp_path).stdout

    onceward("init", cwd=folder)  # As an earlier release would have left it.
    refused = onceward("mcp", "--scope", "acme", *file, cwd=folder, status=2)
    assert str(folder / ".onceward") in refused.stderr


@pytest.mark.parametrize(
    ("ledgers", "variable", "for_mcp", "for_others"),
    [
        ([], None, "file", "work"),
        (["file"], None, "file", "file"),
        (["work"], None, None, "work"),
        (["file", "work"], None, None, None),
        (["file", "work"], "ONCEWARD_HOME", "named", "named"),
        (["work"], "ONCEWARD_LEDGER", "work", "work"),
        ([], "ONCEWARD_LEDGER", "file", "work"),
    ],
)
def test_no_ledger_is_passed_over(tmp_path, monkeypatch, ledgers, variable, for_mcp, for_others):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in ledgers:
        (home := tmp_path / name / ".onceward").mkdir(parents=True)
        (home / "ledger.db").touch()
    if variable:
        monkeypatch.setenv(variable, named := str(tmp_path / "named/.onceward"))
    for beside, wanted in ((True, for_mcp), (False, for_others)):
        if wanted is None:
            with pytest.raises(ConfigError, match="Set ONCEWARD_HOME"):
                Settings.from_environment(config=tmp_path / "file/a.toml", beside=beside)
            continue
        found = Settings.from_environment(config=tmp_path / "file/a.toml", beside=beside)
        assert found.home == tmp_path / wanted / ".onceward"
        assert variable != "ONCEWARD_LEDGER" or found.ledger == named
