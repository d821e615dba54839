"""The Python that the docs show names only what exists, and runs."""

import ast
import asyncio
import inspect
import json
import re
import subprocess
import sys
import types
from decimal import Decimal

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

import onceward
from onceward.testing import MemoryDestination
from tests.docs.pages import FENCE, PAGES, TUTORIAL, blocks
from tests.support.command import ROOT

# A page may use any public name without importing it.
PUBLIC = "from onceward import *; from onceward.agents import *"
# What a page leaves to its reader, and this test does not supply.
NOT_SUPPLIED = {
    *("arguments", "call", "context", "database", "find_refunds", "ledger_url", "on_event"),
    *("CardClosed", "FunctionTool", "order_id", "plugin", "text", "tool", "ToolContext", "web"),
    *("codec", "paid_for", "return_order"),
}
# What it leaves to its reader, but uses only in a function that no block calls.
NOT_CALLED = {"Parcel", "provider", "SANDBOX_URL", "Transfer"}


class Refund(onceward.Effect, name="refund.create"):
    order_id: onceward.Identity[str]


class Charge(Refund, name="charge.create"):
    pass


class Shipment(Refund, name="shipment.create"):
    pass


@workflow.defn(sandboxed=False)
class RefundOrder:
    @workflow.run
    async def run(self, order_id: str) -> None:
        await onceward.perform(Refund(order_id=order_id), scope="acme/prod")


def supplied(address=None, client=None):
    """What a page leaves to its reader, and this test supplies."""
    ours = [Charge, Refund, RefundOrder, Shipment]
    libraries = [asyncio, Client, Decimal, json, Worker]
    return {each.__name__: each for each in [*ours, *libraries]} | {
        "activity": activity,
        "address": address,
        "api_key": "not-a-real-key",
        "Checkout": RefundOrder,
        "client": client,
        "customer": types.SimpleNamespace(order_ids=["ORD-1", "ORD-2"]),
        "order": types.SimpleNamespace(id="ORD-1"),
        "payments": MemoryDestination(),
        "workflow": workflow,
    }


def as_module(text):
    """The page with its prose blanked out, so that each line keeps its number."""
    lines = [PUBLIC] + [""] * text.count("\n")
    for fence in FENCE.finditer(text):
        if fence[1] == "python":
            first, code = text.count("\n", 0, fence.start(2)), fence[2].splitlines()
            # The tutorial's files import one another, and here they are one module.
            code = [re.sub(r"from (bank|refunds|shop) import .*", "pass", line) for line in code]
            lines[first : first + len(code)] = code
    return "\n".join(lines)


def missing_names(pages, folder):
    """The imports, names, attributes and arguments that mypy does not find."""
    files = [folder / ("page_" + re.sub(r"\W", "_", page) + ".py") for page in pages]
    for file, text in zip(files, pages.values(), strict=True):
        file.write_text(as_module(text), encoding="utf-8")
    command = [sys.executable, "-m", "mypy", *files]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert re.search(rf"\b{len(files)} source file", checked.stdout), checked
    readers = "|".join([*supplied(), *NOT_SUPPLIED, *NOT_CALLED])
    return [
        line
        for line in checked.stdout.splitlines()
        if re.search(r"page_.*\[(attr-defined|call-arg|import-.*|name-defined)\]$", line)
        and not re.search(rf'Name "({readers})" is not defined', line)
    ]


def test_every_name_and_argument_exists(tmp_path):
    assert missing_names(PAGES, tmp_path) == []


def test_a_missing_name_or_argument_is_noticed(tmp_path):
    wrong = [
        "from onceward import twice",
        "from onceward.nowhere import thing",
        "unwithdraw()",
        'Onceward("sqlite://", colour=1)',
        'OncewardClient("url").resubmit()',
        'OncewardClient("url").status("id", colour=1)',
    ]
    page = "Prose.\n```python\n" + "\n".join(wrong) + "\n```\n"
    found = missing_names({"page": page}, tmp_path)
    assert [int(line.split(":")[1]) for line in found] == [3, 4, 5, 6, 7, 8]


def runnable(code):
    """A block that names a server's address would send to it, so it has a test of its own."""
    names = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    free = {name.id for name in names} - assigned
    return not free & NOT_SUPPLIED and "127.0.0.1" not in code


async def run_blocks(codes, namespace):
    exec(PUBLIC, namespace)
    for code in codes:
        result = eval(compile(code, "docs", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(result):
            await result


RUNNABLE = {
    page: codes
    for page in PAGES
    if page != TUTORIAL and (codes := list(filter(runnable, blocks(page, "python"))))
}


@pytest.mark.parametrize("page", RUNNABLE)
async def test_the_blocks_run(page, temporal_address, onceward_env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in re.findall(r'os\.environ\["(\w+)"\]', PAGES[page]):
        monkeypatch.setenv(variable, "sk_test_not_a_real_one")
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_address)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    namespace = vars(module)
    namespace |= supplied(temporal_address, await Client.connect(temporal_address))
    await run_blocks(RUNNABLE[page], namespace)
    for name, value in namespace.items():
        if name.startswith("test_") and "onceward_env" in inspect.signature(value).parameters:
            await value(onceward_env)
