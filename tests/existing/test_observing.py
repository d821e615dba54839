"""Spans, log lines, results, and callers in other languages."""

import asyncio
import json
import logging
import traceback
import uuid
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.contrib.opentelemetry import TracingInterceptor

from onceward import Effect, FunctionDestination, Identity, current, execute_effect, once
from onceward.core.model.outcomes import unreachable
from onceward.core.model.timeline import describe
from onceward.core.values import capped_result
from onceward.destinations.function import _identify
from onceward.local.programs import program
from onceward.testing import MemoryDestination
from onceward.workflows.errors import error_of
from tests.docs.test_examples import blocks
from tests.existing.flows import Call
from tests.support.waiting import eventually


class Order(Effect, name="order.create"):
    order_id: Identity[str]
    amount: Decimal


@workflow.defn(sandboxed=False)
class Pay:
    @workflow.run
    async def run(self, local: bool) -> str:
        call = workflow.execute_local_activity if local else workflow.execute_activity
        return await call("pay", "A", start_to_close_timeout=timedelta(seconds=40))


@pytest.mark.parametrize("local", [False, True])
async def test_an_activity_that_waits_logs_no_traceback(onceward_env, caplog, local):
    caplog.set_level(logging.DEBUG, "temporalio.activity")

    @activity.defn
    @once("pay", identity=["order"], scope="s", probe=None)
    async def pay(order: str) -> str:
        raise ConnectionResetError

    def failures():
        return [it for it in caplog.records if "Completing activity as failed" in it.getMessage()]

    async with onceward_env(workflows=[Pay], activities=[pay]) as env:
        waiting = asyncio.create_task(env.run(Pay.run, local))
        await eventually(failures)
        waiting.cancel()
        assert {it.levelno for it in failures()} == {logging.DEBUG}


def test_a_traceback_names_an_error_once():
    error = error_of(unreachable("0" * 64))
    assert "".join(traceback.format_exception(error)).count("EffectUnknown") == 1


async def test_spans_and_log_lines(onceward_env, temporal_address, monkeypatch, caplog):
    provider, exported, secret = TracerProvider(), InMemorySpanExporter(), "sk_" + "live"
    provider.add_span_processor(SimpleSpanProcessor(exported))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    tracer = provider.get_tracer("test")
    caplog.set_level(logging.INFO, "onceward.settled")

    @activity.defn
    @once("pay", identity=["order"], scope="s", probe=lambda order: ["re_1"])
    def pay(order: str) -> str:
        return getattr(order, secret)

    client = await Client.connect(temporal_address, interceptors=[TracingInterceptor(tracer)])
    async with onceward_env(workflows=[Call], activities=[pay], client=client) as env:
        with tracer.start_as_current_span("checkout") as caller:
            await env.run(Call.run, "pay", ["A"])
        spans = [it for it in exported.get_finished_spans() if it.name.startswith("onceward.")]
        await env.run(Call.run, "pay", ["A"])
        effect = spans[0].attributes["onceward.effect_id"]
        history = await env.plugin.engine.ledger.history(effect)
    assert [(it.name[9:], it.attributes["onceward.outcome"]) for it in spans] == [
        ("claim", "claim"),
        ("send", "unknown"),
        ("claim", "probe"),
        ("probe", "PRESENT"),
        ("claim", "committed"),
    ]
    assert {(it.context.trace_id, it.attributes["onceward.effect_type"]) for it in spans} == {
        (caller.context.trace_id, "pay")
    }
    assert f"trace {caller.context.trace_id:032x}" in str([*map(describe, history.entries)])
    assert [it.getMessage() for it in caplog.records if it.name == "onceward.settled"] == [
        f"pay order=A in s: committed as re_1, effect {effect[:12]}"
    ]
    assert "the send raised AttributeError" in caplog.text
    assert f'File "{__file__}"' in caplog.text
    assert secret not in caplog.text + "".join(it.to_json() for it in spans)


class Made:
    def __init__(self, **fields):
        vars(self).update(fields)


async def test_a_sync_send_heartbeats_and_its_object_is_kept(onceward_env):
    def send(order, reference):
        activity.heartbeat()
        assert (current().reference, current().scope) == (reference, "s")
        return Made(id="o_1", amount=order.amount, api_key="k", Token="t", _raw="r")

    order = Order(order_id="1", amount=Decimal("180.00"))
    async with onceward_env({Order: FunctionDestination("shop", send, probe=None)}) as env:
        told = await execute_effect(
            env.client, order, scope="s", task_queue=env.task_queue, until_parked=True
        )
    assert told.receipt.result == {"id": "o_1", "amount": "180.00"}


@dataclass
class Large:
    id: str = "o_1"
    rest: object = field(default_factory=lambda: "x" * 5000)
    client: str = "Kim"


def test_a_large_or_tangled_result_keeps_its_id_and_short_fields():
    tangle = [Made() for _ in range(30)]
    for each in tangle:
        each.others = [*tangle]
    for made in (Large(), Large(rest=tangle)):
        id_, result = _identify(made)
        assert capped_result(result) == {"id": id_, "client": "Kim", "truncated": True}


async def test_the_documented_json_through_temporals_command(onceward_env, temporal_address):
    [asked, answer], shop = blocks("docs/guides/service.md", "json"), MemoryDestination()
    async with onceward_env({Order: shop}) as env:

        async def execute():
            running = await asyncio.create_subprocess_exec(
                await program("temporal", "temporalio-cli"),
                *("workflow", "execute", "--address", temporal_address, "--output", "json"),
                *("--type", "onceward.Effect", "--task-queue", env.task_queue, "--input", asked),
                stdout=asyncio.subprocess.PIPE,
            )
            return json.loads((await running.communicate())[0])["result"]

        first, second = await execute(), await execute()
        good = json.loads(asked)
        for bad in ([], [[1]], [good | {"scop": "s"}], [good | {"fields": {"order_id": "2"}}]):
            with pytest.raises(WorkflowFailureError):
                await env.client.execute_workflow(
                    "onceward.Effect", args=bad, id=uuid.uuid4().hex, task_queue=env.task_queue
                )
    assert first.keys() == json.loads(answer).keys()
    assert (first["outcome"], second["outcome"]) == ("committed", "duplicate")
    assert first["result"] == second["result"] == {"id": "mem_1"}
    assert [str(it.amount) for it in shop.effects] == ["180.00"]
