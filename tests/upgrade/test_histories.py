"""Workflows that an earlier release started must carry on under this one."""

import json

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from onceward import Onceward
from onceward.activities.routes import Routes
from onceward.agents import AgentWorkflow
from onceward.agents.conversation import DECIDE, Prompt
from onceward.core import messages, values
from tests.upgrade.declared import Refunding, RefundingMany, fixtures, routes

PATHS = sorted(fixtures().glob("*/histories/*.json"))
NOWHERE = "http://127.0.0.1"  # Nothing is sent here.

every_history = pytest.mark.parametrize("path", PATHS, ids=lambda p: f"{p.parts[-3]}-{p.stem}")


def load(path):
    stored = json.loads(path.read_text(encoding="utf-8"))
    return WorkflowHistory.from_json(stored.pop("workflowId"), stored)


def attributes(history, kind):
    field = f"{kind}_event_attributes"
    return [getattr(event, field) for event in history.events if event.HasField(field)]


def test_the_histories_cover_every_workflow_and_a_wake():
    histories = [load(path) for path in PATHS]
    started = [each for h in histories for each in attributes(h, "workflow_execution_started")]
    signals = [each for h in histories for each in attributes(h, "workflow_execution_signaled")]
    assert {each.workflow_type.name for each in started} >= {
        "Refunding",
        "onceward.Agent",
        messages.EFFECT_WORKFLOW,
        messages.ACCEPTED_WORKFLOW,
        messages.RECONCILE_WORKFLOW,
    }
    assert {each.signal_name for each in signals} == {messages.WAKE}


def test_every_workflow_was_also_recorded_in_mid_wait():
    pending = {}
    for path in fixtures().glob("format-1/histories/*-waiting.json"):
        history = load(path)
        [started] = attributes(history, "workflow_execution_started")
        scheduled = attributes(history, "activity_task_scheduled")
        completed = attributes(history, "activity_task_completed")
        pending[started.workflow_type.name] = len(scheduled) - len(completed)
    assert pending == {
        "Refunding": 1,
        "RefundingMany": 2,
        "onceward.Accepted": 1,
        "onceward.Agent": 1,
        "onceward.Effect": 1,
        "onceward.Reconcile": 1,
    }


@every_history
async def test_it_replays(path, sqlite_url):
    plugin = Onceward(sqlite_url, routes(NOWHERE))
    flows = [Refunding, RefundingMany, AgentWorkflow]
    await Replayer(workflows=flows, plugins=[plugin]).replay_workflow(load(path))


@every_history
def test_its_activity_inputs_still_decode(path):
    # A replay never looks at these, but a pending activity is retried with them.
    scheduled = attributes(load(path), "activity_task_scheduled")
    assert scheduled
    for activity in scheduled:
        name = activity.activity_type.name
        arguments = [json.loads(payload.data) for payload in activity.input.payloads]
        if name in (messages.PERFORM, messages.CHECK):
            known = Routes(routes(NOWHERE))
            requests = messages.unpack(*arguments, messages.Perform).requests
            assert requests
            for request in requests:
                fields = values.loads(request.payload)
                assert known.intent(request.effect_type, request.scope, fields)
        elif name == messages.RESUME:
            [ticket] = messages.unpack(*arguments, messages.Resume).tickets
            assert (len(ticket.effect_id), ticket.effect_type) == (64, "refund.create")
        elif name == DECIDE:
            assert Prompt(**arguments[0]).messages
        else:
            assert (name, arguments) == (messages.RECONCILE, [])
