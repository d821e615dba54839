"""The kit's help for tests of workflows: canned outcomes, and time that passes at once."""

import asyncio
import logging
import uuid
from functools import partial

import pytest
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

import onceward
from onceward import ConfigError, Effect, Identity, Receipt, once
from onceward.testing import CannedOutcomes, Cue, MemoryDestination
from onceward.testing.environment import environment
from onceward.worker.schedule import ReconcileScheduler
from tests.existing.flows import Call


class Charge(Effect, name="charge"):
    order: Identity[str]


@workflow.defn(sandboxed=False)
class Steps:
    @workflow.run
    async def run(self, steps: list[str]) -> list[str | None]:
        said = []
        for verb, order in map(str.split, steps):
            try:
                told = await getattr(onceward, verb)(Charge(order=order), scope="s")
                said.append(told and (getattr(told, "kind", None) or told.destination_id))
            except onceward.EffectError as error:
                said.append(error.type)
        return said


async def canned_run(address, told, steps):
    canned, queue = CannedOutcomes({Charge: told}), uuid.uuid4().hex
    client = await Client.connect(address)
    async with Worker(client, task_queue=queue, workflows=[Steps], plugins=[canned]):
        return await client.execute_workflow(Steps.run, steps, id=queue, task_queue=queue), canned


async def test_canned_outcomes(temporal_address):
    script = {
        "status A": None,
        "perform A": "ch_1",
        "withdraw A": "ch_1",
        "perform B": "EffectFailed",
        "perform C": "EffectUnknown",
        "withdraw C": "EffectUnknown",
        "try_perform D": "pending",
        "withdraw D": None,
        "perform D": "EffectDenied",
        "try_perform E": "duplicate",
        "status E": "duplicate",
    }
    told = [Receipt("e", "r", "ch_1", {}, False), "failed", "unknown", "pending", "duplicate"]
    said, canned = await canned_run(temporal_address, told, [*script])
    assert said == [*script.values()]
    assert [it.order for it in canned.effects] == [*"ABCDDE"]


async def test_a_misspelt_outcome_fails_at_once(temporal_address):
    with pytest.raises(ConfigError, match="comitted"):
        CannedOutcomes({Charge: ["failed", "comitted"]})
    with pytest.raises(WorkflowFailureError) as caught:
        await canned_run(temporal_address, lambda it: it.order, ["perform failed", "perform oops"])
    assert "'oops' is not" in caught.value.cause.cause.message


async def test_two_minutes_pass_at_once(onceward_env):
    memory, tries = MemoryDestination(settle_within="2m"), []
    memory.cue(Cue.DROP_REQUEST)
    guard = partial(once, identity=["order"], scope="s", not_sent=BlockingIOError)

    @activity.defn
    @guard("pay", probe=lambda order: [], settle_within="2m", sight_check=False)
    async def pay(order: str) -> int:
        tries.append(order)
        if len(tries) < 3:
            raise (BlockingIOError, TimeoutError)[len(tries) - 1]
        return activity.info().attempt

    async with (
        onceward_env(
            {Charge: memory}, workflows=[Steps, Call], activities=[pay], skip_time=True
        ) as env,
        asyncio.timeout(30),
    ):
        assert await env.run(Steps.run, ["perform A"]) == ["mem_1"]
        assert await env.run(Call.run, "pay", ["A"], 0) > 1
    assert (memory.attempts, len(memory.effects), len(tries)) == (2, 1, 3)


async def test_no_warning_where_there_are_no_schedules(temporal_address, monkeypatch, caplog):
    """An imitation of the time-skipping server's answers, in front of the dev server."""

    async def unimplemented(*_, **__):
        raise RPCError("unimplemented", RPCStatusCode.UNIMPLEMENTED, b"")

    client = await Client.connect(temporal_address)
    for call in ("create_schedule", "describe_schedule", "describe_task_queue"):
        monkeypatch.setattr(client.workflow_service, call, unimplemented)
    async with environment({Charge: MemoryDestination()}, workflows=[Steps], client=client) as env:
        said = await env.run(Steps.run, ["perform A"])
    assert said == ["mem_1"]
    # The kit's own worker keeps no Schedule, but a user's plugin would try to.
    await ReconcileScheduler(lambda: client, "queue", 1).keep_schedule(used=True)
    assert [it for it in caplog.records if it.levelno >= logging.WARNING] == []
