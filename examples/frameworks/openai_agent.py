"""An agent of the OpenAI Agents SDK asks twice for a refund whose reply is lost. It pays once."""

import asyncio
import json
from typing import Any

from agents.tool_context import ToolContext
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)
from shop import Refund, next_move, running
from temporalio.client import Client

from agents import Agent, FunctionTool, Model, ModelResponse, Runner, Usage, set_trace_processors
from onceward.agents import EffectTool, StatusTool, effect_tool, status_tool


def as_tool(tool: EffectTool | StatusTool, client: Client, task_queue: str) -> FunctionTool:
    async def invoke(context: ToolContext, arguments: str) -> str:
        result = await tool.acall(client, arguments, task_queue, call_id=context.tool_call_id)
        return json.dumps(result)

    return FunctionTool(tool.name, tool.description, tool.parameters, invoke)


class Scripted(Model):
    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> Any:
        outputs = [it["output"] for it in input if it.get("type") == "function_call_output"]
        match next_move([*map(json.loads, outputs)]):
            case name, arguments:
                item = ResponseFunctionToolCall(
                    type="function_call",
                    call_id=f"call_{len(outputs)}",
                    name=name,
                    arguments=json.dumps(arguments),
                )
            case text:
                said = ResponseOutputText(type="output_text", text=text, annotations=[])
                item = ResponseOutputMessage(
                    type="message", id="m", role="assistant", status="completed", content=[said]
                )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


async def main() -> None:
    set_trace_processors([])  # By default the SDK exports traces to OpenAI.
    refund = effect_tool(Refund, scope="acme/prod", bind={"order_id": "ORD-3300"}, strict=True)
    async with running() as (client, queue):
        tools = [as_tool(each, client, queue) for each in (refund, status_tool(refund))]
        agent = Agent("support", model=Scripted(), tools=tools)
        print((await Runner.run(agent, "My order arrived damaged.")).final_output)


if __name__ == "__main__":
    asyncio.run(main())
