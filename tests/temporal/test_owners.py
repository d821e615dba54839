"""Whoever asked for an open effect may go away. Somebody must then own it, or be told."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.api.workflowservice.v1 import PauseWorkflowExecutionRequest
from temporalio.client import Client

from onceward import Effect, Identity, effect_id, try_perform
from onceward.core.model.callers import Caller, Signature
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.protocol.operator_actions import Verb
from onceward.local.processes import Child, free_port
from onceward.local.programs import program
from onceward.operations.operator import Operator
from onceward.testing import MemoryDestination
from onceward.worker import workflow_calls
from tests.support.site import site
from tests.support.waiting import eventually

ANA = Signature("ana", "checked")


class Payout(Effect, name="payout", approval=True):
    key: Identity[str]


class Tip(Effect, name="tip"):
    key: Identity[str]


@workflow.defn
class Pay:
    @workflow.run
    async def run(self, large: bool, wait: float) -> str:
        effect = (Payout if large else Tip)(key="1")
        return (await try_perform(effect, scope="s", wait=timedelta(seconds=wait))).kind


@pytest.fixture
async def scene(temporal_address, sqlite_url):
    memory = MemoryDestination()
    routes = {Payout: memory, Tip: memory}
    async with site(temporal_address, sqlite_url, routes, [Pay], reconcile="1s") as user:
        ledger = user.plugin.engine.ledger
        yield user, memory, Operator(ledger, lambda: asyncio.sleep(0, user.client), user.queue)


async def needing(operator, effect, attention):
    async def reached():
        found = await operator.ledger.history(effect_id(effect, scope="s"))
        return found and found.record.attention == attention and found.record

    return await eventually(reached)


async def test_an_approval_sends_what_its_caller_gave_up_on(scene):
    user, memory, operator = scene
    assert await user.run(Pay, True, 0) == "pending"
    record = await needing(operator, Payout(key="1"), "approval")
    await operator.act(Verb.APPROVE, record.effect_id, ANA, record.version)
    assert await eventually(lambda: memory.effects) == [Payout(key="1")]


async def test_a_terminated_workflows_effect_is_listed_and_can_be_sent(scene):
    user, memory, operator = scene
    await operator.place(ControlKind.PAUSE, Target.ALL, "", ANA)
    handle = await user.start(Pay, False, 600)
    await needing(operator, Tip(key="1"), None)
    await handle.terminate()
    await operator.lift(ControlKind.PAUSE, Target.ALL, "", ANA)
    record = await needing(operator, Tip(key="1"), "unowned")
    assert memory.effects == []
    await operator.act(Verb.APPROVE, record.effect_id, ANA, record.version)
    assert await eventually(lambda: memory.effects) == [Tip(key="1")]


async def test_a_caller_outside_any_workflow_is_not_waited_for(scene):
    user, memory, operator = scene
    await operator.place(ControlKind.PAUSE, Target.ALL, "", ANA)
    standalone = Caller("run.1", activity="tip")
    await user.plugin.engine.perform(intent_of(Tip(key="1"), "s"), standalone)
    await needing(operator, Tip(key="1"), "unowned")
    await operator.lift(ControlKind.PAUSE, Target.ALL, "", ANA)
    await user.plugin.engine.perform(intent_of(Tip(key="1"), "s"), standalone, retried=True)
    assert memory.effects == [Tip(key="1")]


async def test_a_paused_workflow_is_not_gone(tmp_path):
    port = free_port()
    pausable = "--dynamic-config-value=frontend.WorkflowPauseEnabled=true"
    command = [await program("temporal", "temporalio-cli"), "server", "start-dev", "--headless"]
    command += ["--ip=127.0.0.1", f"--port={port}", pausable]
    async with Child(command, tmp_path / "temporal.log") as server:
        await server.ready("Server:")
        client = await Client.connect(f"127.0.0.1:{port}")
        await client.start_workflow("any", id="paused", task_queue="nobody")
        await (await client.start_workflow("any", id="ended", task_queue="nobody")).terminate()
        await client.workflow_service.pause_workflow_execution(
            PauseWorkflowExecutionRequest(
                namespace="default", workflow_id="paused", identity="ana", request_id="1"
            )
        )
        assert await workflow_calls.gone(client, ["paused", "ended", "never"]) == {"ended", "never"}
