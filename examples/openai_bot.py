"""A bot on any OpenAI-compatible streaming endpoint, with history and a tool.

Set OPENAI_BASE_URL, OPENAI_MODEL and, if the endpoint wants one, OPENAI_API_KEY. Then:

    harness-runner chat examples/openai_bot.py:answer
"""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict, deque
from typing import Any, Iterator

import requests

from beeos import Prompt
from beeos.wire import Part

TOOLS = {"clock": lambda: time.strftime("%H:%M UTC", time.gmtime())}
OFFER = [{"type": "function", "function": {"name": "clock", "description": "The time now"}}]
MAX_HISTORY, MAX_ROUNDS = 20, 5


def answer(prompt: Prompt) -> Iterator[str | Part]:
    messages = [*history(prompt), {"role": "user", "content": prompt.text}]
    for _ in range(MAX_ROUNDS):
        said = ""
        calls: dict[int, dict[str, Any]] = defaultdict(dict)
        for delta in complete(messages):
            text = delta.get("content") or ""
            said += text
            yield text  # once the prompt is cancelled, this does not return
            for piece in delta.get("tool_calls") or ():
                gather(calls[piece["index"]], piece)
        if not calls:
            return
        messages.append({"role": "assistant", "content": said, "tool_calls": list(calls.values())})
        for call in calls.values():
            name, arguments = call["function"]["name"], call["function"]["arguments"] or "{}"
            yield {"type": "tool_use", "id": call["id"], "name": name, "arguments": arguments}
            result = TOOLS[name](**json.loads(arguments))
            yield {"type": "tool_result", "tool_use_id": call["id"], "content": result}
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    prompt.reply.complete("tool_use")


def history(prompt: Prompt) -> deque[dict[str, Any]]:
    """The last messages before this prompt. Later ones may be queued behind it already."""
    turns: deque[dict[str, Any]] = deque(maxlen=MAX_HISTORY)
    for row in prompt.chat.messages(prompt.conversation_id):
        if row["id"] == prompt.params["taskRequestMessageId"]:
            break
        if row.get("body"):
            role = "assistant" if row.get("type") == "agent_reply" else "user"
            turns.append({"role": role, "content": row["body"]})
    return turns


def complete(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    url = os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions"
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}
    body = {"model": os.environ["OPENAI_MODEL"], "messages": messages, "tools": OFFER}
    with requests.post(
        url, json={**body, "stream": True}, headers=headers, stream=True, timeout=60
    ) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield from (choice["delta"] for choice in json.loads(line[5:])["choices"])


def gather(call: dict[str, Any], piece: dict[str, Any]) -> None:
    """A tool call streams in pieces."""
    call.update(type="function", id=piece.get("id") or call.get("id"))
    function = call.setdefault("function", {"name": "", "arguments": ""})
    for field in function:
        function[field] += piece.get("function", {}).get(field) or ""
