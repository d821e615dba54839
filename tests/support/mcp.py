"""Onceward as an MCP client sees it, and one destination in front of an upstream."""

import json
import os
import sys
import time
from contextlib import asynccontextmanager

from mcp import Client, StdioServerParameters

from onceward.core.model.effects import intent_of
from onceward.destinations.base import Outbound
from onceward.service import config
from tests.support import imitation_mcp
from tests.support.command import ONCEWARD
from tests.support.service import fresh
from tests.support.waiting import eventually

IMITATION = json.dumps([sys.executable, "-I", imitation_mcp.__file__])
REFERENCE = "ow_0123456789abcdef0123456789abcdef"
FILE = """
[upstreams.notes]
{reach}
pass = {passed}

[effects.note]
destination = "note"
fields = {{ note = "string", how = "string?", says = "string?" }}
identity = ["note"]

[destinations.note]
kind = "mcp"
upstream = "notes"
tool = "{tool}"
arguments = {{ {arguments} }}
{more}
"""
ARGUMENTS = 'note = "{note} {reference}", how = "{how}", says = "{says}"'


def load(folder, more="", **changed):
    given = {"reach": f"command = {IMITATION}", "passed": ["read"], "tool": "add"} | changed
    (file := folder / "onceward.toml").write_text(
        FILE.format(**{"arguments": ARGUMENTS, "more": more} | given)
    )
    return config.load(file)


class Notes:
    def __init__(self, loaded):
        [(self.model, self.destination)] = loaded.routes.items()

    def outbound(self, within=30, **fields):
        intent = intent_of(self.model(**{"note": "a"} | fields), "acme")
        deadline = time.monotonic() + within
        return Outbound(intent.subject, REFERENCE, self.model, intent.payload, deadline)

    async def send(self, **fields):
        return await self.destination.send(self.outbound(**fields))

    async def probe(self, **fields):
        return await self.destination.probe(self.outbound(**fields))


@asynccontextmanager
async def opened(folder, more="", **changed):
    made = Notes(load(folder, more, **changed))
    try:
        yield made
    finally:
        await made.destination.close()


def connect(folder, address, *arguments, **env):
    """A new `onceward mcp` process. Those of one folder share a ledger and a task queue."""
    if not (queue := folder / "queue").exists():
        queue.write_text(fresh())
    env |= {"TEMPORAL_ADDRESS": address, "ONCEWARD_TASK_QUEUE": queue.read_text()}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")  # The SDK passes on few variables.
    arguments = [*ONCEWARD[1:], "mcp", "--scope", "acme", *arguments]
    return Client(StdioServerParameters(command=ONCEWARD[0], args=arguments, env=env, cwd=folder))


async def told(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).structured_content


async def text(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def names(client):
    return {tool.name for tool in (await client.list_tools()).tools}


async def settled(client, asked):
    async def done():
        found = await told(client, "effect_status", effect_id=asked["effect_id"])
        return found["status"] == "already_done"

    await eventually(done)
