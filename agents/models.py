"""The agent's model is anything with a `decide` method."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import httpx
from temporalio import activity
from temporalio.exceptions import ApplicationError

from onceward.activities.waiting import heartbeating
from onceward.agents.conversation import DECIDE, Decision, Prompt, ToolCall
from onceward.core import values
from onceward.destinations.tls import trusting


class Model(Protocol):
    async def decide(self, prompt: Prompt) -> Decision: ...


class ModelActivities:
    """Register `ModelActivities(model).decide` beside `AgentWorkflow`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @activity.defn(name=DECIDE)
    async def decide(self, prompt: Prompt) -> Decision:
        async with heartbeating():
            return await self._model.decide(prompt)


class ScriptedModel:
    """No model at all: for each user's prompt, a fixed list of decisions. For tests and demos."""

    def __init__(self, scripts: Mapping[str, Sequence[Decision]]) -> None:
        self._scripts = scripts

    async def decide(self, prompt: Prompt) -> Decision:
        asked = next(each["content"] for each in prompt.messages if each["role"] == "user")
        step = sum(each["role"] == "assistant" for each in prompt.messages)
        script = self._scripts[asked]
        # Past its end, it repeats the last thing that it was told.
        return script[step] if step < len(script) else Decision(prompt.messages[-1]["content"])


class OpenAIModel:
    """Any endpoint that speaks the OpenAI chat API. The key stays in the worker."""

    def __init__(self, base_url: str, model: str, api_key: str | None = None) -> None:
        self._url, self._model = f"{base_url.rstrip('/')}/chat/completions", model
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}

    async def decide(self, prompt: Prompt) -> Decision:
        body = {"model": self._model, "messages": prompt.messages}
        try:
            async with httpx.AsyncClient(
                headers=self._headers, timeout=300, verify=trusting()
            ) as http:
                tools = {"tools": prompt.tools} if prompt.tools else {}
                reply = await http.post(self._url, json={**body, **tools})
        except httpx.HTTPError as error:
            raise ApplicationError(f"the model's endpoint failed: {type(error).__name__}") from None
        if not reply.is_success:  # The body is left out, since it may quote the key.
            final = reply.is_client_error and reply.status_code not in (408, 409, 429)
            message = f"the model's endpoint answered HTTP {reply.status_code}"
            raise ApplicationError(message, non_retryable=final)
        said = reply.json()["choices"][0]["message"]
        calls = []
        for number, call in enumerate(said.get("tool_calls") or []):
            name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
            text = arguments if isinstance(arguments, str) else values.dumps(arguments)
            calls.append(ToolCall(call.get("id") or f"call_{number}", name, text))
        return Decision(said.get("content") or "", calls)
