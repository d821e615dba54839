"""What passes between the agent, its model and its tools. Histories store these: only add."""

from dataclasses import dataclass, field
from typing import Any

DECIDE = "onceward.agent.decide"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, as the model wrote it."""


@dataclass(frozen=True)
class Decision:
    """Tool calls to make or, if there are none, the final answer."""

    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Prompt:
    """In the shapes of the OpenAI chat API."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
