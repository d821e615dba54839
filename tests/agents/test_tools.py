import json
from decimal import Decimal

import pytest
from aiohttp import web
from temporalio.client import WorkflowFailureError

from onceward import Effect, Identity, Wording, effect_id, execute_effect
from onceward.agents import (
    AgentWorkflow,
    Decision,
    ModelActivities,
    OpenAIModel,
    ScriptedModel,
    Task,
    ToolCall,
    effect_tool,
    export_journal,
    fold_journal,
)
from onceward.local.processes import free_port
from onceward.testing import MemoryDestination


class Refund(Effect, name="refund.create"):
    """Refund an order."""

    order_id: Identity[str]
    amount: Decimal
    note: Wording[str] = ""


TOOL = effect_tool(Refund, scope="acme/prod", bind={"order_id": "ORD-1"})


def agent(onceward_env, model, payments):
    activities = [ModelActivities(model).decide]
    return onceward_env({Refund: payments}, workflows=[AgentWorkflow], activities=activities)


def test_the_model_sees_neither_the_scope_nor_a_bound_field():
    assert list(TOOL.parameters["properties"]) == ["amount", "note", "rationale"]
    assert TOOL.parameters["required"] == ["amount"]
    shown = json.dumps([TOOL.name, TOOL.description, TOOL.parameters])
    assert [word for word in ("ORD-1", "acme", "order_id") if word in shown] == []


async def test_a_model_cannot_get_round_a_refusal(onceward_env):
    theirs = Refund(order_id="ORD-2", amount=1)
    calls = [
        (TOOL.name, '{"amount": 180.10, "rationale": "damaged"}', "done"),
        (TOOL.name, '{"amount": "180.1", "note": "once more"}', "already_done"),
        (TOOL.name, '{"amount": 200}', "conflict"),
        (TOOL.name, '{"amount": 200, "order_id": "ORD-1b"}', "invalid"),
        (TOOL.name, '{"amount": 200, "scope": "other"}', "invalid"),
        (TOOL.name, '{"amount": "lots"}', "invalid"),
        (TOOL.name, '{"amount": ', "invalid"),
        ("approve", "{}", "invalid"),
        (
            "effect_status",
            json.dumps({"effect_id": effect_id(theirs, scope="acme/prod")}),
            "invalid",
        ),
    ]
    heard = []

    class Listening(ScriptedModel):
        async def decide(self, prompt):
            heard[:] = [json.loads(m["content"]) for m in prompt.messages if m["role"] == "tool"]
            return await super().decide(prompt)

    script = [Decision(calls=[ToolCall(f"c{n}", *call[:2])]) for n, call in enumerate(calls)]
    payments = MemoryDestination()
    async with agent(onceward_env, Listening({"go": script}), payments) as env:
        await execute_effect(env.client, theirs, scope="acme/prod", task_queue=env.task_queue)
        run = await env.start(AgentWorkflow.run, Task("go", [TOOL]))
        answer = await run.result()
        lines = (await export_journal(env.client, run.id)).splitlines()
        history = await env.plugin.engine.ledger.history(heard[0]["effect_id"])
    assert [told["status"] for told in heard] == [call[2] for call in calls]
    assert payments.effects == [theirs, Refund(order_id="ORD-1", amount="180.10")]
    assert (history.record.sender.rationale, history.record.sender.call_id) == ("damaged", "c0")
    state = fold_journal(map(json.loads, lines))
    assert (state.decisions, state.answer, state.waiting_on) == (len(calls) + 1, answer, None)


async def test_an_openai_compatible_endpoint(onceward_env):
    """Against an imitation of the endpoint."""

    async def complete(request):
        if request.headers["Authorization"] != "Bearer right-key":
            return web.Response(status=401, text=request.headers["Authorization"])
        body = await request.json()
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"amount": "5"}'}
        said = {"content": None, "tool_calls": [{"id": "call_1", "function": function}]}
        if body["messages"][-1].get("tool_call_id") == "call_1":
            said = {"content": json.loads(body["messages"][-1]["content"])["status"]}
        return web.json_response({"choices": [{"message": said}]})

    app, port, payments = web.Application(), free_port(), MemoryDestination()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    url = f"http://127.0.0.1:{port}/v1"
    async with agent(onceward_env, OpenAIModel(url, "any", "right-key"), payments) as env:
        assert await env.run(AgentWorkflow.run, Task("Refund it.", [TOOL])) == "done"
    async with agent(onceward_env, OpenAIModel(url, "any", "wrong-key"), payments) as env:
        run = await env.start(AgentWorkflow.run, Task("Refund it.", [TOOL]))
        with pytest.raises(WorkflowFailureError):
            await run.result()
        stored = (await run.fetch_history()).to_json()
    await runner.cleanup()
    assert ("HTTP 401" in stored, "wrong-key" in stored) == (True, False)
    assert len(payments.effects) == 1
