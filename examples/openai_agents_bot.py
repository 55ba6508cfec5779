"""An openai-agents agent, with text, thinking, tools, memory and Stop.

Run `pip install openai-agents`, and set OPENAI_BASE_URL, OPENAI_MODEL and OPENAI_API_KEY. Then:

    harness-runner chat examples/openai_agents_bot.py:answer

It changes two of the library's defaults, so copy those lines too. It uploads no traces to OpenAI,
and it shows a tool's exception as a failure and not as an ordinary result.
"""

import asyncio
import logging
import os
from typing import Any

import agents
import openai
from openai.types.responses import ResponseReasoningSummaryTextDeltaEvent as SummaryDelta
from openai.types.responses import ResponseReasoningTextDeltaEvent as ReasoningDelta

from beeos import Prompt

agents.set_tracing_disabled(True)  # or it uploads each conversation to OpenAI, whatever the model
FAILED = "The tool failed."


def report_failure(context: object, error: Exception) -> str:
    """The library would pass the exception's own words on, as if they were a result."""
    logging.getLogger(__name__).error("a tool failed", exc_info=error)
    return FAILED


@agents.function_tool(failure_error_function=report_failure)
async def timer(seconds: float) -> str:
    """Wait for this many seconds."""
    await asyncio.sleep(seconds)
    return "Time is up."


model = agents.OpenAIChatCompletionsModel(os.environ["OPENAI_MODEL"], openai.AsyncOpenAI())
agent = agents.Agent("Assistant", instructions="Be brief.", model=model, tools=[timer])


async def answer(prompt: Prompt) -> None:
    messages: Any = await asyncio.to_thread(prompt.messages, 20)
    reply, tools = prompt.reply, {}
    run = agents.Runner.run_streamed(agent, messages)
    try:
        async for event in run.stream_events():
            if event.type == "raw_response_event":
                if event.data.type == "response.output_text.delta":
                    reply.write(event.data.delta)
                elif isinstance(event.data, (SummaryDelta, ReasoningDelta)):
                    reply.think(event.data.delta)
            elif event.type == "run_item_stream_event":
                item = event.item
                if item.type == "tool_call_item":
                    arguments = getattr(item.raw_item, "arguments", None)  # hosted tools have none
                    tools[item.call_id] = reply.tool(item.tool_name or "tool", arguments)
                elif item.type == "tool_call_output_item":
                    tools[item.call_id].result(item.output, is_error=item.output == FAILED)
    finally:
        run.cancel()  # the run is a task of its own, which would outlive a failed handler
