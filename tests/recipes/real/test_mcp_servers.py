"""`onceward mcp` in front of real MCP servers: mcp-server-git, and excel-mcp-server over HTTP."""

import asyncio
import difflib
import os
import re
import subprocess
import zipfile

import pytest
from mcp import Client

from onceward.local.processes import Child, free_port
from onceward.testing.proxy import Action, Fault, FaultProxy
from tests.docs.test_examples import blocks
from tests.recipes.real.servers import installed
from tests.support.command import onceward
from tests.support.mcp import connect, names, settled, text, told

# The server runs it after committing. It stages more, so that a repeat would succeed.
KILLING_HOOK = """#!/bin/sh
rm "$0"
echo more > file && git add file
kill -KILL $PPID
"""
SHEETS = """
[upstreams.excel]
url = "URL/mcp"
pass = ["describe_workbook"]

[effects.sheet]
destination = "sheet"
fields = { month = "string", title = "string" }
identity = ["month"]
wording = ["title"]

[destinations.sheet]
kind = "mcp"
upstream = "excel"
tool = "create_sheet"
reference_style = "hex:16"
arguments = { path = "book.xlsx", new_name = "{title} {reference}" }
probe = { tool = "describe_workbook", arguments = { path = "book.xlsx" } }
"""


@pytest.fixture(scope="module")
def path():
    return f"{installed('mcp-server-git', '2026.10.19')}{os.pathsep}{os.environ['PATH']}"


def git(repo, *arguments):
    return subprocess.check_output(["git", "-C", repo, *arguments], text=True)


@pytest.fixture
def repo(tmp_path):
    (repo := tmp_path / "repo").mkdir()
    git(repo, "init", "--quiet")
    git(repo, "config", "user.name", "Kim")
    git(repo, "config", "user.email", "kim@example.com")
    git(repo, "commit", "--quiet", "--allow-empty", "--message", "Begin")
    (repo / "file").write_text("mended")
    git(repo, "add", "file")
    return repo


async def test_a_commit_is_made_once_though_the_server_dies(tmp_path, temporal_address, path, repo):
    [shown] = blocks("docs/guides/agents.md", "toml", under="Guard an MCP server")
    (tmp_path / "onceward.toml").write_text(shown)
    (hook := repo / ".git/hooks/post-commit").write_text(KILLING_HOOK)
    hook.chmod(0o700)
    where = {"repo_path": str(repo)}
    async with connect(tmp_path, temporal_address, PATH=path) as client:
        first = await told(client, "commit", ticket="T-1", message="Mend the file", **where)
        assert not hook.exists()
        assert "result" not in first or not first["result"]  # The server never answered.
    async with connect(tmp_path, temporal_address, PATH=path) as client:
        again = await told(client, "commit", ticket="T-1", message="Fix that file", **where)
        assert again["effect_id"] == first["effect_id"]
        await settled(client, again)
        assert await names(client) == {"commit", "git_status", "git_log", "effect_status"}
        assert "Mend the file" in await text(client, "git_log", **where)
        for hidden in ("git_commit", "git_reset"):
            assert (await client.call_tool(hidden, {"message": "Around", **where})).is_error
    assert git(repo, "log", "--format=%s").splitlines() == ["Mend the file", "Begin"]
    assert git(repo, "diff", "--staged", "--name-only") == "file\n"


async def test_a_sheet_is_made_once_though_the_server_dies(tmp_path, temporal_address):
    program, port = installed("excel-mcp-server", "2.2.2") / "excel-mcp-server", free_port()
    command = [program, "streamable-http", "--allow-dir", tmp_path]
    command += ["--host", "127.0.0.1", "--port", port]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "excel.log"
    async with FaultProxy(url) as proxy:
        (tmp_path / "onceward.toml").write_text(SHEETS.replace("URL", proxy.url))
        async with Child(command, log) as server:
            await server.ready(port)
            async with Client(f"{url}/mcp") as direct:
                await direct.call_tool("create_workbook", {"path": "book.xlsx"})
            async with connect(tmp_path, temporal_address, "--wait", "12") as client:
                proxy.add(cue := Fault(Action.HOLD_REPLY, marker="Takings"))
                asking = asyncio.create_task(told(client, "sheet", month="May", title="Takings"))
                await proxy.struck(cue)
                await server.kill()
                assert (await asking)["status"] in ("unknown", "waiting")
        async with Child(command, log) as server:
            await server.ready(port)
            async with connect(tmp_path, temporal_address) as client:
                await settled(client, await told(client, "sheet", month="May", title="Income"))
                assert "Takings" in await text(client, "describe_workbook", path="book.xlsx")
                hidden = await told(client, "delete_sheet", path="book.xlsx", sheet="Sheet1")
                assert "is not a tool" in hidden["message"]
    with zipfile.ZipFile(tmp_path / "book.xlsx") as book:
        listed = book.read("xl/workbook.xml").decode()
    assert re.findall(r'<sheet [^>]*?name="(\w+)', listed) == ["Sheet1", "Takings"]


async def test_a_draft_guards_a_tool_after_four_edited_lines(
    tmp_path, temporal_address, path, repo
):
    onceward("init", "--mcp", "--", "mcp-server-git", cwd=tmp_path, env={"PATH": path})
    drafted = (file := tmp_path / "onceward.toml").read_text()
    [effect] = re.findall(r"# \[effects.git_commit\]\n(?:# .*\n)+", drafted)
    edited = effect.replace("# ", "").replace("fields = { ", 'fields = { ticket = "string", ')
    file.write_text(drafted.replace(effect, edited.replace("[]", '["ticket"]')))
    changes = difflib.ndiff(drafted.splitlines(), file.read_text().splitlines())
    assert sum(line.startswith("+") for line in changes) == 4

    asked = {"ticket": "T-1", "repo_path": str(repo), "message": "Mend the file"}
    async with connect(tmp_path, temporal_address, PATH=path) as client:
        assert {"git_commit", "git_status", "git_log"} <= (served := await names(client))
        assert "git_reset" not in served
        await settled(client, await told(client, "git_commit", **asked))
        assert (await told(client, "git_commit", **asked))["status"] == "already_done"
        assert (await told(client, "git_commit", **asked | {"message": "Fix"}))["differing"]
    assert git(repo, "log", "--format=%s").splitlines() == ["Mend the file", "Begin"]
