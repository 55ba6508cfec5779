"""A bot on any OpenAI-compatible endpoint, with history, images, reasoning, a tool and Stop.

Run `pip install openai`, and set OPENAI_BASE_URL, OPENAI_MODEL and, if the endpoint wants one,
OPENAI_API_KEY. Then:

    harness-runner chat examples/openai_bot.py:answer
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import socket
import time
from typing import Any, Generator, Iterator

import openai

from beeos import OperationError, Prompt
from beeos.chat import Attachment

TOOLS = {"clock": lambda: time.strftime("%H:%M UTC", time.gmtime())}
OFFER: Any = [{"type": "function", "function": {"name": "clock", "description": "The time now"}}]
MAX_HISTORY, MAX_ROUNDS = 20, 5


def answer(prompt: Prompt) -> Iterator[str]:
    messages = [message(t.role, t.text, t.attachments) for t in prompt.history(MAX_HISTORY)]
    messages.append(message("user", prompt.text, prompt.attachments))
    with openai.OpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "none", timeout=60) as client:
        for _ in range(MAX_ROUNDS):
            said, calls, reason = yield from complete(client, prompt, messages)
            if reason in ("length", "content_filter"):
                prompt.reply.complete("max_tokens" if reason == "length" else "content_filter")
                return
            if not calls:
                return
            messages.append({"role": "assistant", "content": said, "tool_calls": calls})
            for call in calls:
                name, arguments = call["function"]["name"], call["function"]["arguments"] or "{}"
                with prompt.reply.tool(name, arguments) as tool:
                    tool.result(result := TOOLS[name](**json.loads(arguments)))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    prompt.reply.complete("tool_use")


def message(role: str, text: str, files: list[Attachment]) -> dict[str, Any]:
    images = [
        {"type": "image_url", "image_url": {"url": data_url(file)}}
        for file in files
        if role == "user" and file.mime_type.startswith("image/")
    ]
    return {"role": role, "content": [{"type": "text", "text": text}, *images] if images else text}


def data_url(file: Attachment) -> str:
    return f"data:{file.mime_type};base64,{base64.b64encode(file.read()).decode()}"


def complete(
    client: openai.OpenAI, prompt: Prompt, messages: Any
) -> Generator[str, None, tuple[str, list[Any], str]]:
    """Yield one answer's text. Return it with its tool calls and the reason that it ended."""
    model = prompt.model or os.environ["OPENAI_MODEL"]
    said, reason = "", None
    calls: dict[int, Any] = {}
    with client.chat.completions.create(
        model=model, messages=messages, tools=OFFER, stream=True
    ) as stream:
        prompt.on_cancel(lambda: hang_up(stream))
        for choice in (choice for chunk in stream for choice in chunk.choices or ()):
            reason = choice.finish_reason or reason
            delta = choice.delta.model_dump() if choice.delta else {}
            prompt.reply.think(delta.get("reasoning_content") or delta.get("reasoning") or "")
            said += delta.get("content") or ""
            yield delta.get("content") or ""
            for piece in delta.get("tool_calls") or ():  # a tool call streams in pieces too
                call = calls.setdefault(piece["index"], {"function": {"name": "", "arguments": ""}})
                call.update(type="function", id=piece["id"] or call.get("id"))
                for field in call["function"]:
                    call["function"][field] += (piece["function"] or {}).get(field) or ""
    if reason is None:
        raise OperationError("RUNTIME_EXECUTION_FAILED", "the model's answer was cut short")
    return said, list(calls.values()), reason


def hang_up(stream: openai.Stream[Any]) -> None:
    """`stream.close()` would not wake a read that is stalled, but ending its socket does."""
    with contextlib.suppress(OSError):
        connection = stream.response.extensions["network_stream"].get_extra_info("socket")
        connection.shutdown(socket.SHUT_RDWR)
