"""A pydantic-ai agent, with text, thinking, tools, memory and Stop.

Run `pip install 'pydantic-ai-slim[openai]'`, and set OPENAI_BASE_URL, OPENAI_MODEL and
OPENAI_API_KEY. Then:

    harness-runner chat examples/pydantic_ai_bot.py:answer

Give your agent `instructions`, because it leaves out a `system_prompt` once there is a history.
"""

import asyncio
import os

import pydantic_ai as ai

from beeos import Prompt

agent = ai.Agent(f"openai-chat:{os.environ['OPENAI_MODEL']}", instructions="Be brief.")


@agent.tool_plain
async def timer(seconds: float) -> str:
    """Wait for this many seconds."""
    await asyncio.sleep(seconds)
    return "Time is up."


PARTS, DELTAS = (ai.TextPart, ai.ThinkingPart), (ai.TextPartDelta, ai.ThinkingPartDelta)


async def answer(prompt: Prompt) -> None:
    *earlier, latest = await asyncio.to_thread(prompt.messages, 20)
    history = [
        ai.ModelRequest([ai.UserPromptPart(turn["content"])])
        if turn["role"] == "user"
        else ai.ModelResponse([ai.TextPart(turn["content"])])
        for turn in earlier
    ]
    reply, tools = prompt.reply, {}
    show = {"text": reply.write, "thinking": reply.think}
    async with agent.run_stream_events(latest["content"], message_history=history) as events:
        async for event in events:
            if isinstance(event, ai.FunctionToolCallEvent):
                tools[event.tool_call_id] = reply.tool(event.part.tool_name, event.part.args)
            elif isinstance(event, ai.FunctionToolResultEvent):
                failed = event.part.outcome != "success"
                tools[event.tool_call_id].result(event.part.content, is_error=failed)
            elif isinstance(event, ai.PartStartEvent) and isinstance(event.part, PARTS):
                show[event.part.part_kind](event.part.content)  # the part's first piece
            elif isinstance(event, ai.PartDeltaEvent) and isinstance(event.delta, DELTAS):
                show[event.delta.part_delta_kind](event.delta.content_delta or "")
