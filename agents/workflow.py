"""A small durable agent. Temporal journals each decision and each tool result."""

import json
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

from onceward.agents import results
from onceward.agents.conversation import DECIDE, Decision, Prompt, ToolCall
from onceward.agents.tools import ActivityTool, EffectTool, status_tool
from onceward.core import values
from onceward.core.errors import InvalidEffect
from onceward.workflows.waiting import HEARTBEAT_TIMEOUT


@dataclass(frozen=True)
class Task:
    prompt: str
    effects: list[EffectTool] = field(default_factory=list)
    tools: list[ActivityTool] = field(default_factory=list)
    instructions: str = ""
    max_steps: int = 20
    """Each step stores the conversation so far, so history grows with the square of this."""
    tool_timeout: float = 60


@workflow.defn(name="onceward.Agent")
class AgentWorkflow:
    def __init__(self) -> None:
        self._current: ToolCall | None = None

    @workflow.query
    def waiting_for(self) -> ToolCall | None:
        """The tool call in progress, such as one that waits for approval."""
        return self._current

    @workflow.run
    async def run(self, task: Task) -> str:
        messages: list[dict[str, Any]] = [{"role": "user", "content": task.prompt}]
        if task.instructions:
            messages.insert(0, {"role": "system", "content": task.instructions})
        for _ in range(task.max_steps):
            decision: Decision = await workflow.execute_activity(
                DECIDE,
                Prompt(messages, _offered(task)),
                result_type=Decision,
                start_to_close_timeout=timedelta(minutes=10),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
            )
            if not decision.calls:
                return decision.text
            text, calls = decision.text or None, [_asked(call) for call in decision.calls]
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            for call in decision.calls:
                self._current = call
                content = json.dumps(await _use(task, call))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
            self._current = None
        raise ApplicationError(f"no answer after {task.max_steps} steps", non_retryable=True)


async def _use(task: Task, call: ToolCall) -> object:
    for effect in task.effects:
        if effect.name == call.name:
            return await effect.perform(call.arguments, call_id=call.id[:200])
    for tool in task.tools:
        if tool.name == call.name:
            return await _run_activity(tool, call, timedelta(seconds=task.tool_timeout))
    try:
        if call.name != results.STATUS_TOOL or not task.effects:
            raise InvalidEffect(call.name, "is not a tool")
        asked = values.parse_input("arguments", call.arguments)
        return await status_tool(task.effects).perform(asked if isinstance(asked, dict) else {})
    except InvalidEffect as error:
        return results.invalid(error)


async def _run_activity(tool: ActivityTool, call: ToolCall, timeout: timedelta) -> object:
    try:
        return await workflow.execute_activity(
            tool.activity,
            call,
            start_to_close_timeout=timeout,
            retry_policy=RetryPolicy(maximum_attempts=tool.attempts),
        )
    except ActivityError as error:
        if is_cancelled_exception(error):
            raise
        return {"error": str(error.cause or error)}


def _offered(task: Task) -> list[dict[str, Any]]:
    known: list[EffectTool | ActivityTool] = [*task.effects, *task.tools]
    tools = [(each.name, each.description, each.parameters) for each in known]
    if task.effects:
        tools.append((results.STATUS_TOOL, results.STATUS_DESCRIPTION, results.STATUS_PARAMETERS))
    return [
        {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
        for name, text, schema in tools
    ]


def _asked(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
