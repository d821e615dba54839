"""The OpenAI Agents SDK under its Temporal integration, where a tool runs in workflow code."""

import asyncio
import json

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from agents.tool_context import ToolContext
    from openai_agent import Scripted
    from shop import Refund, running
    from temporalio.openai_agents import OpenAIAgentsPlugin
    from temporalio.openai_agents.testing import TestModelProvider

    from agents import Agent, FunctionTool, Runner, set_trace_processors
    from onceward.agents import EffectTool, StatusTool, effect_tool, status_tool


def as_tool(tool: EffectTool | StatusTool) -> FunctionTool:
    async def invoke(context: ToolContext, arguments: str) -> str:
        return json.dumps(await tool.perform(arguments, call_id=context.tool_call_id))

    return FunctionTool(tool.name, tool.description, tool.parameters, invoke)


@workflow.defn
class Support:
    @workflow.run
    async def run(self, order_id: str) -> str:
        refund = effect_tool(Refund, scope="acme/prod", bind={"order_id": order_id}, strict=True)
        agent = Agent("support", tools=[as_tool(refund), as_tool(status_tool(refund))])
        return (await Runner.run(agent, "My order arrived damaged.")).final_output


async def main() -> None:
    set_trace_processors([])  # By default the SDK exports traces to OpenAI.
    plugin = OpenAIAgentsPlugin(model_provider=TestModelProvider(Scripted()))
    async with running([plugin], [Support]) as (client, queue):
        print(await client.execute_workflow(Support.run, "ORD-3300", id=queue, task_queue=queue))


if __name__ == "__main__":
    asyncio.run(main())
