"""Each way of calling a tool, the status tool, and what a model is told in an outage."""

import asyncio
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from pydantic import AfterValidator
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter
from temporalio.service import RetryConfig, RPCError
from temporalio.worker import Replayer

from onceward import (
    AsyncOncewardClient,
    Effect,
    Identity,
    OncewardClient,
    ServiceError,
    Wording,
    effect_id,
)
from onceward.agents import EffectTool, effect_tool, factory, status_tool
from onceward.local.processes import free_port
from onceward.local.temporal import dev_server
from onceward.testing import Cue, MemoryDestination


class Refund(Effect, name="refund.create"):
    order_id: Identity[Annotated[str, AfterValidator(str.upper)]]
    amount: Decimal
    note: Wording[str] = ""


class Large(Effect, name="refund.large", approval=True):
    order_id: Identity[str]


def tool_for(order_id="ord-77"):
    return effect_tool(Refund, scope="s", bind={"order_id": order_id}, choices={"amount": [5]})


@activity.defn
async def use(tool: EffectTool) -> list[dict]:
    told = [await tool.perform({"amount": 5}, call_id=call) for call in ("one", "two")]
    if activity.info().attempt == 1:
        raise RuntimeError("the worker died before it reported")
    return [*told, await status_tool(tool).perform({"effect_id": told[0]["effect_id"]})]


@workflow.defn(sandboxed=False)
class Support:
    @workflow.run
    async def run(self, tool: EffectTool) -> list[dict]:
        told = await workflow.execute_activity(
            use,
            tool,
            start_to_close_timeout=timedelta(minutes=1),
            retry_policy=RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2),
        )
        told += [await tool.perform({"amount": amount, "note": "again"}) for amount in ("5.0", 6)]
        return [*told, await status_tool(tool).perform({"effect_id": told[0]["effect_id"]})]


@pytest.mark.parametrize("converter", [DataConverter.default, pydantic_data_converter])
async def test_in_an_activity_and_in_a_workflow(onceward_env, converter):
    payments = MemoryDestination()
    payments.cue(Cue.LOSE_REPLY)
    async with onceward_env(
        {Refund: payments}, workflows=[Support], activities=[use], data_converter=converter
    ) as env:
        told = [each["status"] for each in await env.run(Support.run, tool_for())]
    assert told == ["done", *["already_done"] * 3, "invalid", "already_done"]
    assert len(payments.effects) == 1


async def test_the_status_tool_finds_its_own_effect_and_no_other(onceward_env):
    async with onceward_env({Refund: MemoryDestination()}) as env:
        done = await tool_for().acall(env.client, {"amount": 5}, env.task_queue)
        asked = {"effect_id": done["effect_id"]}
        own = await status_tool(tool_for()).acall(env.client, asked, env.task_queue)
        other = await status_tool(tool_for("ord-78")).acall(env.client, asked, env.task_queue)
    assert (own["status"], other["status"]) == ("already_done", "invalid")


async def test_a_call_that_outlasts_its_wait_names_the_status_tool(onceward_env):
    tool, payments = effect_tool(Large, scope="s"), MemoryDestination()
    async with onceward_env({Large: payments}) as env:
        told = await tool.acall(env.client, {"order_id": "A"}, env.task_queue, wait=3)
    assert (told["status"], payments.effects) == ("waiting", [])
    assert told["effect_id"] == effect_id(Large(order_id="A"), scope="s")
    assert status_tool(tool).name in told["next"]


async def test_a_service_that_is_down_is_a_result():
    url, tool = f"http://127.0.0.1:{free_port()}", tool_for()
    for each, arguments in ((tool, {"amount": 5}), (status_tool(tool), {"effect_id": "0" * 64})):
        with OncewardClient(url, "token") as client:
            told = await asyncio.to_thread(each.call, client, arguments)
        async with AsyncOncewardClient(url, "token") as client:
            assert await each.acall(client, arguments) == told
        assert (told["status"], "is safe" in told["message"]) == ("unknown", True)


async def test_the_sync_call_works_in_a_thread_that_runs_an_event_loop():
    with OncewardClient(f"http://127.0.0.1:{free_port()}", "token") as client:
        assert tool_for().call(client, {"amount": 5})["status"] == "unknown"
        assert status_tool(tool_for()).call(client, {"effect_id": "0" * 8})["status"] == "invalid"


async def test_arguments_past_the_limit_are_invalid_before_any_request():
    async with AsyncOncewardClient(f"http://127.0.0.1:{free_port()}", "token") as client:
        told = await tool_for().acall(client, {"amount": 5, "note": "x" * 300_000})
    assert (told["status"], "256 KiB" in told["message"]) == ("invalid", True)


async def test_a_wrong_token_or_namespace_is_for_the_host(temporal_address):
    async def refuse(_):
        return web.json_response({"message": "an imitation of a refusal"}, status=401)

    app = web.Application()
    app.router.add_post("/v1/effects", refuse)
    async with Server(app) as server, AsyncOncewardClient(str(server.make_url("")), "t") as client:
        with pytest.raises(ServiceError):
            await tool_for().acall(client, {"amount": 5})
    with pytest.raises(RPCError):
        await tool_for().acall(
            await Client.connect(temporal_address, namespace="no"), {"amount": 5}
        )


@workflow.defn(sandboxed=False)
class Careless:
    @workflow.run
    async def run(self) -> str:
        bad = effect_tool(Refund, scope="s", bind={"order_id": "A", "amount": "lots"})
        await bad.perform({})
        told = await effect_tool(Refund, scope="s").perform({"order_id": "A\u200b", "amount": 5})
        return told["status"]


async def test_a_run_from_before_the_checks_replays(onceward_env, monkeypatch):
    """The history is made with the checks off, in imitation of a release that lacks them."""
    async with onceward_env({Refund: MemoryDestination()}, workflows=[Careless]) as env:
        with monkeypatch.context() as older:
            older.setattr(factory, "_fixed", lambda *_: {})
            older.setattr(EffectTool, "_problem", lambda *_: None)
            run = await env.start(Careless.run)
            assert await run.result() == "done"
        history = await run.fetch_history()
    await Replayer(workflows=[Careless], plugins=[env.plugin]).replay_workflow(history)


async def test_temporal_being_down_is_a_result(tmp_path):
    async with dev_server(tmp_path) as address:
        client = await Client.connect(address, retry_config=RetryConfig(max_retries=1))
    told = await tool_for().acall(client, {"amount": 5})
    assert (told["status"], "is safe" in told["message"]) == ("unknown", True)
