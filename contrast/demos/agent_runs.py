"""The effect types, unprotected tools and worker that the agent demonstrations share."""

import json
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any

import httpx
from temporalio import activity
from temporalio.client import WorkflowHandle

from onceward import Effect, Identity, Onceward, Wording, agents
from onceward.agents import ActivityTool, AgentWorkflow, Decision, EffectTool, Task, ToolCall
from onceward.agents.journal import RunState
from onceward.contrast.reference import Profile
from onceward.contrast.shop import shop
from onceward.contrast.stage import Stage, killed
from onceward.core import values
from onceward.testing.proxy import FaultProxy

SCOPE = "acme/prod"
# Long enough for a worker to be killed in mid-send, and short enough to watch.
SEND_TIMEOUT = 6


class Refund(Effect, name="refund.create"):
    """Refund an order."""

    order_id: Identity[str]
    amount: Decimal


class KeyedRefund(Refund, name="refund.create.keyed"):
    pass


class BlindRefund(Refund, name="refund.create.blind"):
    pass


class LargeRefund(Refund, name="refund.create.large", approval=True):
    pass


class Post(Effect, name="post.publish"):
    """Publish an article."""

    article_id: Identity[str]
    channel: str
    text: Wording[str]


ROUTES: dict[type[Effect], tuple[Profile, str]] = {
    Refund: (Profile.C2, "refunds"),
    KeyedRefund: (Profile.C1, "refunds"),
    BlindRefund: (Profile.C3, "refunds"),
    LargeRefund: (Profile.C2, "large-refunds"),
    Post: (Profile.C1, "posts"),
}


def path_of(model: type[Effect]) -> str:
    profile, collection = ROUTES[model]
    return f"/{profile.lower()}/{collection}"


class Key(StrEnum):
    """What an unprotected tool sends as its idempotency key."""

    NONE = "none"
    ARGUMENTS = "hash of the arguments"
    POSITION = "workflow:step:tool"
    BUSINESS = "order:refund:amount"


class PlainTools:
    """Tools as they are written without Onceward. Each tool's name picks its path and key."""

    def __init__(self, base_url: str, settings: Mapping[str, Sequence[str]]) -> None:
        self._http = httpx.AsyncClient(base_url=base_url, timeout=SEND_TIMEOUT)
        self._settings = settings

    @activity.defn(name="read")
    async def read(self, call: ToolCall) -> Any:
        reply = await self._http.get("/c2/catalogue", params=json.loads(call.arguments))
        return reply.json()["data"]

    @activity.defn(name="write")
    async def write(self, call: ToolCall) -> Any:
        (path, naming), fields = self._settings[call.name], json.loads(call.arguments)
        key = {
            Key.NONE: "",
            Key.ARGUMENTS: values.digest(values.dumps(fields)),
            # The retry repeats the plan's one publishing step, so it keeps that step's number.
            Key.POSITION: f"{activity.info().workflow_id}:0:{call.name}",
            Key.BUSINESS: f"{fields.get('order_id')}:refund:{fields.get('amount')}",
        }[Key(naming)]
        headers = {"Idempotency-Key": key} if key else {}
        return (await self._http.post(path, json=fields, headers=headers)).json()


def agent_worker(
    ledger: str, base_url: str, scripts: Mapping[str, Any], plain: Mapping[str, Sequence[str]]
) -> Mapping[str, Any]:
    routes = {
        model: shop(base_url, profile, collection=collection, send_timeout=SEND_TIMEOUT)
        for model, (profile, collection) in ROUTES.items()
    }
    decisions = {
        prompt: [Decision(calls=[ToolCall(*each)]) for each in calls]
        for prompt, calls in scripts.items()
    }
    model = agents.ModelActivities(agents.ScriptedModel(decisions))
    tools = PlainTools(base_url, plain)
    return {
        "plugins": [Onceward(ledger, routes)],
        "workflows": [AgentWorkflow],
        "activities": [model.decide, tools.read, tools.write],
    }


LOOK_UP = ActivityTool("look_up_order", "Look up an order.", {"type": "object"}, "read")


class AgentRuns:
    """Scripted runs on one task queue, and the worker process that serves them."""

    def __init__(self, stage: Stage, proxy: FaultProxy) -> None:
        self.stage, self.proxy, self.queue = stage, proxy, stage.queue("agents")
        self._scripts: dict[str, list[tuple[str, str, str]]] = {}
        self._plain: dict[str, tuple[str, Key]] = {}

    def plain_tool(self, path: str, key: Key, attempts: int = 0) -> ActivityTool:
        name = f"write_{len(self._plain)}"
        self._plain[name] = (path, key)
        return ActivityTool(name, "Write it.", {"type": "object"}, "write", attempts)

    def task(
        self, prompt: str, *steps: tuple[ActivityTool | EffectTool | str, dict[str, str]]
    ) -> Task:
        """A task whose model makes these calls, and then repeats the last result."""
        self._scripts[prompt] = [
            (f"call_{uuid.uuid4().hex[:8]}", getattr(tool, "name", str(tool)), json.dumps(given))
            for tool, given in steps
        ]
        tools = {tool.name: tool for tool, _ in steps if not isinstance(tool, str)}.values()
        effects = [tool for tool in tools if isinstance(tool, EffectTool)]
        plain = [tool for tool in tools if isinstance(tool, ActivityTool)]
        return Task(prompt, effects, plain, tool_timeout=SEND_TIMEOUT + 1)

    async def start_worker(self) -> None:
        given = {"ledger": self.stage.ledger_url, "base_url": self.proxy.url}
        self._worker = await self.stage.start_worker(
            self.queue, agent_worker, scripts=self._scripts, plain=self._plain, **given
        )

    async def kill(self, arm: str, when: str) -> None:
        self.stage.say(arm, f"The worker is killed {when}", await killed(self._worker), "process")

    async def start(self, task: Task) -> WorkflowHandle[Any, str]:
        return await self.stage.client.start_workflow(
            AgentWorkflow.run, task, id=self.stage.queue("run"), task_queue=self.queue
        )

    async def told(self, run: WorkflowHandle[Any, str]) -> dict[str, Any]:
        """The last tool result that the model was given."""
        return dict(json.loads(await run.result()))

    async def state(self, run: WorkflowHandle[Any, str]) -> RunState:
        return agents.fold_journal(await agents.read_journal(self.stage.client, run.id))

    async def made(self, path: str, **fields: object) -> list[dict[str, Any]]:
        committed = await self.stage.reference.committed(**fields)
        return [each.item for each in committed if each.collection == path]
