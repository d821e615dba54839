"""A destination's words reach Temporal only in payloads, which the user's codec covers."""

import dataclasses
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.converter import DataConverter

from onceward import (
    Effect,
    EffectError,
    FunctionDestination,
    Identity,
    Progress,
    Rejected,
    execute_effect,
    once,
    perform,
    perform_many,
    withdraw,
)
from onceward.agents import (
    AgentWorkflow,
    Decision,
    ModelActivities,
    ScriptedModel,
    Task,
    ToolCall,
    effect_tool,
)
from onceward.core.model.effects import effect_id
from tests.existing.flows import Call
from tests.support.codec import Reversing
from tests.support.waiting import eventually

WORD = "quetzal"
ENCODED = dataclasses.replace(DataConverter.default, payload_codec=Reversing())
PROGRESS = Progress("status", succeeded=["paid"], failed=[f"{WORD} is closed"])


class Pay(Effect, name="pay"):
    """Pay an order."""

    order: Identity[str]


@workflow.defn(sandboxed=False)
class Paying:
    @workflow.run
    async def run(self, how: str) -> str:
        pay = Pay(order="later" if how == "until_final" else "refused")
        if how == "perform_many":
            return (await perform_many([pay], scope="s"))[0].message
        try:
            await perform(pay, scope="s", until_final=True, local=how == "local")
        except EffectError as error:
            if how != "withdraw":
                raise
            await withdraw(pay, scope="s")
            return error.outcome.message


@workflow.defn(sandboxed=False)
class Impatient:
    @workflow.run
    async def run(self) -> None:
        await perform(Pay(order="later"), scope="s", until_final=True, wait=timedelta(0))


@pytest.fixture
def made():
    return {"id": "p_1", "status": f"checking {WORD}"}


@pytest.fixture
async def env(onceward_env, made):
    async def send(pay, _):
        return Rejected(f"the card of {WORD} is stolen") if pay.order == "refused" else dict(made)

    async def probe(pay, _):
        return [dict(made)]

    @activity.defn
    @once("guarded", identity=["order"], scope="s", probe=lambda order: [], progress=PROGRESS)
    async def guarded(order: str) -> dict:
        return {"id": "p_2", "status": f"{WORD} is closed"}

    script = [Decision(calls=[ToolCall("1", "pay", '{"order": "refused"}')])]
    async with onceward_env(
        {Pay: FunctionDestination("bank", send, probe=probe, progress=PROGRESS)},
        workflows=[Paying, Impatient, AgentWorkflow, Call],
        activities=[ModelActivities(ScriptedModel({"pay": script})).decide, guarded],
        data_converter=ENCODED,
    ) as running:
        yield running


def assert_encoded(*stored):
    text = b"".join(each.SerializeToString() for each in stored)
    assert (WORD.encode() in text, WORD.encode()[::-1] in text) == (False, True)


async def failure_of(handle):
    with pytest.raises(WorkflowFailureError) as caught:
        await handle.result()
    assert_encoded(*(await handle.fetch_history()).events)
    return caught.value.cause


@pytest.mark.parametrize("how", ["perform", "local"])
async def test_a_refusal_is_in_the_failures_details(env, how):
    failure = await failure_of(await env.start(Paying.run, how))
    named, reason = failure.details
    assert (failure.type, named) == ("EffectFailed", effect_id(Pay(order="refused"), scope="s"))
    assert f"the card of {WORD} is stolen" in reason
    assert f"details, and in `onceward inspect {named[:12]}`" in failure.message


async def test_so_is_a_status_while_it_is_waited_for_and_when_it_fails(env, made):
    handle = await env.start(Paying.run, "until_final")

    async def waiting():
        pending = (await handle.describe()).raw_description.pending_activities
        return [it for it in pending if it.HasField("last_failure")]

    assert_encoded(*await eventually(waiting))
    assert (await failure_of(await env.start(Impatient.run))).type == "EffectPending"
    made["status"] = f"{WORD} is closed"
    assert made["status"] in (await failure_of(handle)).details[1]


async def test_so_is_what_a_guarded_activity_is_told_of_a_later_failure(env):
    await (await env.start(Call.run, "guarded", ["1"])).result()
    failure = await failure_of(await env.start(Call.run, "guarded", ["1"]))
    assert WORD in failure.cause.details[1]


@pytest.mark.parametrize("how", ["perform_many", "withdraw", "execute_effect", "agent"])
async def test_an_outcome_that_is_a_value_keeps_the_words(env, how):
    if how == "execute_effect":
        pay = Pay(order="refused")
        said = (await execute_effect(env.client, pay, scope="s", task_queue=env.task_queue)).message
        driver = (await env.plugin.engine.ledger.history(effect_id(pay, scope="s"))).record.sender
        handle = env.client.get_workflow_handle(driver.workflow_id)
    else:
        task = Task("pay", [effect_tool(Pay, scope="s", name="pay")])
        handle = await env.start(
            *(AgentWorkflow.run, task) if how == "agent" else (Paying.run, how)
        )
        said = await handle.result()
    assert WORD in said
    assert_encoded(*(await handle.fetch_history()).events)
