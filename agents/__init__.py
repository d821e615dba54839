"""Effects as tools for language models, and a small durable agent."""

from onceward.agents.conversation import Decision, ToolCall
from onceward.agents.factory import effect_tool
from onceward.agents.journal import export_journal, fold_journal, read_journal
from onceward.agents.models import Model, ModelActivities, OpenAIModel, ScriptedModel
from onceward.agents.tools import ActivityTool, EffectTool, StatusTool, status_tool
from onceward.agents.workflow import AgentWorkflow, Task

__all__ = [
    "ActivityTool",
    "AgentWorkflow",
    "Decision",
    "EffectTool",
    "Model",
    "ModelActivities",
    "OpenAIModel",
    "ScriptedModel",
    "StatusTool",
    "Task",
    "ToolCall",
    "effect_tool",
    "export_journal",
    "fold_journal",
    "read_journal",
    "status_tool",
]
