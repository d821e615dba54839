"""Real LangGraph with a scripted model, killed between a tool's effect and its checkpoint."""

import asyncio
import signal
import sys
from pathlib import Path

import pytest

from onceward.local.processes import Child
from onceward.testing.proxy import Action, Fault, FaultProxy
from tests.support.service import KINDS, TOKEN, serving

EXAMPLE = Path(__file__).parents[2] / "examples" / "langgraph_refund.py"
ORDER = "ORD-3300"


async def killed_and_resumed(folder, reference, proxy, *route):
    """What the second process printed."""
    command = [sys.executable, EXAMPLE, ORDER, "--checkpoints", folder / "graph.db", *route]
    env = {"ONCEWARD_TOKEN": TOKEN}
    proxy.add(held := Fault(Action.HOLD_REPLY))
    async with Child(command, folder / "first.log", env) as first:
        cues = [asyncio.create_task(cue) for cue in (proxy.struck(held), first.exited())]
        await asyncio.wait(cues, return_when=asyncio.FIRST_COMPLETED)
        for cue in cues:
            cue.cancel()
        assert await first.kill() == -signal.SIGKILL, first.output()
    assert len(await reference.committed(order_id=ORDER)) == 1
    async with Child(command, folder / "second.log", env) as second:
        assert await second.exited() == 0, second.output()
    assert "resuming at: tools" in second.output()
    return second.output()


@pytest.mark.slow
async def test_langgraph_alone_refunds_twice(tmp_path, reference, proxy):
    url = f"{proxy.url}/c2/refunds"
    assert "refund: done" in await killed_and_resumed(tmp_path, reference, proxy, "--provider", url)
    one, other = await reference.committed(order_id=ORDER)
    assert one.key == other.key


@pytest.mark.slow
async def test_with_onceward_it_refunds_once(tmp_path, reference, temporal_address, monkeypatch):
    monkeypatch.setitem(KINDS, "refund.create", KINDS["probed"])
    async with (
        serving(tmp_path, reference, temporal_address) as service,
        FaultProxy(service.url) as proxy,
    ):
        said = await killed_and_resumed(tmp_path, reference, proxy, "--onceward", proxy.url)
        assert len(proxy.sends()) == 3
        assert await service.made(ORDER) == 1
    assert "refund: already_done, already_done, already_done" in said
