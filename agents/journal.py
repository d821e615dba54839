"""An agent's journal, read from Temporal's history. The run's state is its fold."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from temporalio.api.common.v1 import Payloads
from temporalio.client import Client

from onceward.agents.conversation import DECIDE

Line = dict[str, Any]


@dataclass
class RunState:
    decisions: int = 0
    results: list[Any] = field(default_factory=list)
    waiting_on: str | None = None
    """The activity of a tool call that has begun and has no result yet."""
    answer: str | None = None


async def read_journal(client: Client, workflow_id: str) -> list[Line]:
    """Lines of kind `task`, `decision`, `tool_call`, `tool_result` and `answer`, in order."""

    async def value(payloads: Payloads) -> Any:
        return next(iter(await client.data_converter.decode(payloads.payloads)), None)

    lines: list[Line] = []
    decisions = set()
    async for event in client.get_workflow_handle(workflow_id).fetch_history_events():
        which = event.WhichOneof("attributes") or ""
        facts, line = getattr(event, which), {}
        match which.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                line = {"kind": "task", "prompt": (await value(facts.input))["prompt"]}
            case "activity_task_scheduled" if facts.activity_type.name == DECIDE:
                decisions.add(event.event_id)
            case "activity_task_scheduled":
                name = facts.activity_type.name
                line = {"kind": "tool_call", "activity": name, "input": await value(facts.input)}
            case "activity_task_completed" if facts.scheduled_event_id in decisions:
                line = {"kind": "decision", **await value(facts.result)}
            case "activity_task_completed":
                line = {"kind": "tool_result", "result": await value(facts.result)}
            case "activity_task_failed" | "activity_task_timed_out":
                if facts.scheduled_event_id not in decisions:
                    line = {"kind": "tool_result", "result": {"error": facts.failure.message}}
            case "workflow_execution_completed":
                line = {"kind": "answer", "text": await value(facts.result)}
        if line:
            lines.append({"event": event.event_id, "at": event.event_time.ToJsonString(), **line})
    return lines


async def export_journal(client: Client, workflow_id: str) -> str:
    """The journal as JSON Lines."""
    return "".join(f"{json.dumps(line)}\n" for line in await read_journal(client, workflow_id))


def fold_journal(lines: Iterable[Line]) -> RunState:
    state = RunState()
    for line in lines:
        match line["kind"]:
            case "decision":
                state.decisions += 1
            case "tool_call":
                state.waiting_on = line["activity"]
            case "tool_result":
                state.waiting_on = None
                state.results.append(line["result"])
            case "answer":
                state.answer = line["text"]
    return state
