"""A LangGraph agent, with text, thinking, tools, memory and Stop.

Run `pip install langgraph langchain-deepseek`, and set OPENAI_BASE_URL, OPENAI_MODEL and
OPENAI_API_KEY. Then:

    harness-runner chat examples/langgraph_bot.py:answer

It shows the output of every model that the graph calls. The memory comes from Cloud, so compile the
graph without a checkpointer, or each turn would add the history again.
"""

import asyncio
import os
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_deepseek import ChatDeepSeek
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import SecretStr

from beeos import Prompt


async def timer(seconds: float) -> str:
    """Wait for this many seconds."""
    await asyncio.sleep(seconds)
    return "Time is up."


# This class suits any OpenAI-compatible endpoint and keeps its thinking, which ChatOpenAI drops.
model = ChatDeepSeek(
    model=os.environ["OPENAI_MODEL"],
    base_url=os.environ["OPENAI_BASE_URL"],
    api_key=SecretStr(os.environ["OPENAI_API_KEY"]),
).bind_tools([timer])


async def call_model(state: MessagesState) -> MessagesState:
    return {"messages": [await model.ainvoke(state["messages"])]}


graph = StateGraph(MessagesState)
graph.add_node("model", call_model)
graph.add_node("tools", ToolNode([timer]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
agent = graph.compile()


async def answer(prompt: Prompt) -> None:
    state: Any = {"messages": await asyncio.to_thread(prompt.messages, 20)}
    reply, tools = prompt.reply, {}
    async for event in agent.astream(state, stream_mode=["messages", "values"], version="v2"):
        if event["type"] == "values":  # a step has ended, so its tool calls are whole
            for call in getattr(event["data"]["messages"][-1], "tool_calls", ()):
                tools[call["id"]] = reply.tool(call["name"], call["args"])
        elif event["type"] == "messages":
            message, _ = event["data"]
            if isinstance(message, ToolMessage):
                failed = message.status == "error"
                tools[message.tool_call_id].result(message.content, is_error=failed)
            elif isinstance(message, AIMessage):
                for block in message.content_blocks:
                    if block["type"] == "text":
                        reply.write(block["text"])
                    elif block["type"] == "reasoning":
                        reply.think(block.get("reasoning", ""))
