"""A bot on any OpenAI-compatible endpoint, with history, images, reasoning, a tool and Stop.

Run `pip install openai`, and set OPENAI_BASE_URL, OPENAI_MODEL and, if the endpoint wants one,
OPENAI_API_KEY. Then:

    harness-runner chat examples/openai_bot.py:answer

The handler is async, so Stop cancels its request to the model at any point.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import contextvars
import json
import logging
import os
import time
import uuid
from dataclasses import dataclass
from typing import Any, Callable

import openai

from beeos import BeeOSError, OperationError, Prompt
from beeos.chat import Attachment, Reply

TOOLS = {"clock": lambda: time.strftime("%H:%M UTC", time.gmtime())}
OFFER: Any = [{"type": "function", "function": {"name": "clock", "description": "The time now"}}]
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
REFUSALS = (400, 413, 415, 422, 500)  # how servers say that they cannot take some content
MAX_HISTORY, MAX_ROUNDS, BRIEF = 20, 5, 2000


@dataclass
class ToolCall:
    index: int | None
    id: str | None
    name: str = ""
    arguments: str = ""


async def answer(prompt: Prompt) -> None:
    versions = await in_thread(conversations, prompt)
    steps: list[Any] = []  # this turn's tool calls and their results
    key = os.environ.get("OPENAI_API_KEY") or "none"
    async with openai.AsyncOpenAI(api_key=key, timeout=60) as client:
        for _ in range(MAX_ROUNDS):
            stream = await start(client, prompt, versions, steps)
            said, calls, reason = await relay(stream, prompt.reply)
            if reason in ("length", "content_filter"):
                ending = "max_tokens" if reason == "length" else reason
                await in_thread(prompt.reply.complete, ending)
                return
            if not calls:
                return
            steps += await in_thread(use_tools, prompt.reply, said, calls)
    await in_thread(prompt.reply.complete, "tool_use")


def conversations(prompt: Prompt) -> list[list[Any]]:
    """The conversation in full, in brief, and as this prompt alone.

    A turn that the model refuses stays in the history, and must not fail the later ones.
    """
    *earlier, last = prompt.messages(MAX_HISTORY)
    [own] = prompt.messages(0)
    now = images(prompt.attachments)
    recent = [turn for turn in prompt.history(MAX_HISTORY) if turn.role == "user"]
    # Only files that Cloud holds: a link to a host that is down would stall every later turn.
    before = images([file for turn in recent for file in turn.attachments if is_held(file)])
    full = [*earlier, with_images(last, now)]
    full[0] = with_images(earlier[0], before) if earlier else with_images(last, before + now)
    brief = [ending_of(message, BRIEF) for message in earlier]
    brief.append(with_images(ending_of(last, len(own["content"]) + BRIEF), now))
    versions = [full, brief, [with_images(own, now)]]
    if len(own["content"]) > len(prompt.text) + BRIEF:  # its files may be what is too much
        versions.append([with_images(ending_of(own, len(prompt.text) + BRIEF), now)])
    return [each for place, each in enumerate(versions) if each not in versions[:place]]


def ending_of(message: Any, length: int) -> Any:
    return {**message, "content": message["content"].rstrip()[-length:]}


def with_images(message: Any, parts: list[Any]) -> Any:
    text = {"type": "text", "text": message["content"]}
    return {**message, "content": [text, *parts]} if parts else message


def is_held(file: Attachment) -> bool:
    return not any(str(value).lower().startswith(("http:", "https:")) for value in file.values())


def images(files: list[Attachment]) -> list[Any]:
    parts = []
    for file in files:
        with contextlib.suppress(BeeOSError):  # it may be gone, or too large
            if file.mime_type in IMAGES:
                url = f"data:{file.mime_type};base64,{base64.b64encode(file.read()).decode()}"
                parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


async def start(client: Any, prompt: Prompt, versions: list[list[Any]], steps: list[Any]) -> Any:
    """Ask the model, and drop each version of the conversation that it refuses."""
    model = prompt.model or os.environ["OPENAI_MODEL"]
    while True:
        try:
            return await client.chat.completions.create(
                model=model, messages=versions[0] + steps, tools=OFFER, stream=True
            )
        except openai.APIStatusError as error:
            del versions[0]
            if error.status_code not in REFUSALS or not versions:
                raise
            logging.getLogger(__name__).warning(
                "the model answered %d; asking with less history", error.status_code
            )


async def relay(stream: Any, reply: Reply) -> tuple[str, list[ToolCall], str]:
    """Show one answer. Return its text, its tool calls and the reason that it ended."""
    said, reason = "", None
    calls: list[ToolCall] = []
    async with stream:
        async for chunk in stream:
            for choice in chunk.choices or ():
                reason = choice.finish_reason or reason
                delta = choice.delta.model_dump() if choice.delta else {}
                reply.think(delta.get("reasoning_content") or delta.get("reasoning") or "")
                reply.write(text := delta.get("content") or "")
                said += text
                for piece in delta.get("tool_calls") or ():
                    add_piece(calls, piece)
    if reason is None:
        raise OperationError("RUNTIME_EXECUTION_FAILED", "the model's answer was cut short")
    return said, calls, reason


def add_piece(calls: list[ToolCall], piece: Any) -> None:
    """A tool call streams in pieces. Servers may leave out or repeat its index, id and name."""
    index, id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
    name, arguments = function.get("name") or "", function.get("arguments") or ""
    there = [call for call in calls if index in (None, call.index)]
    known = [call for call in there if id and call.id == id]
    begins_another = name and there and (id or is_json(there[-1].arguments))
    if known or (there and not begins_another):
        call = (known or there)[-1]
    else:
        calls.append(call := ToolCall(index, id))
    if name != call.name:
        call.name += name
    call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


def use_tools(reply: Reply, said: str, calls: list[ToolCall]) -> list[Any]:
    """Run the calls, and give the messages that tell the model of them."""
    asked: dict[str, Any] = {}
    results = []
    for call in calls:
        id = call.id if call.id and call.id not in asked else uuid.uuid4().hex[:9]
        name, arguments = call.name or "unnamed", call.arguments.strip() or "{}"
        try:
            with reply.tool(name, arguments) as tool:
                tool.result(result := TOOLS[name](**(json.loads(arguments) or {})))
        except Exception as error:  # the model may do better in the next round
            result = f"The call failed with {type(error).__name__}. Check its name and arguments."
        function = {"name": name, "arguments": arguments if is_json(arguments) else "{}"}
        asked[id] = {"id": id, "type": "function", "function": function}
        results.append({"role": "tool", "tool_call_id": id, "content": result})
    return [
        {"role": "assistant", "content": said or None, "tool_calls": [*asked.values()]},
        *results,
    ]


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


async def in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """From Python 3.9 on, this is `asyncio.to_thread`."""
    run = contextvars.copy_context().run
    return await asyncio.get_running_loop().run_in_executor(None, run, function, *arguments)
