"""Declaring agents, asking another one, and calling a connector. These shapes are assumed."""

from __future__ import annotations

import itertools
import re
from typing import Any, Iterable, Mapping, NamedTuple

from ..errors import LimitError, ProtocolError
from ._json import as_object, decode
from ._turns import first_text, objects
from ._types import JsonObject

# The flag that tells Cloud's callers of a method, or of all the methods of one kind.
_FLAGS = {
    "session/prompt": "streaming",
    "models/list": "modelsList",
    "session/set_model": "modelsSet",
    "skills/list": "skillsList",
    "skills/install": "skillsInstall",
    "skills/update": "skillsUpdate",
    "skills/uninstall": "skillsUninstall",
    "cron": "cron",
    "mcp": "mcp",
    "canvas": "canvas",
}


def sync_body(
    agents: Iterable[Mapping[str, Any]], methods: Iterable[str], *, a2a: bool, terminal: bool
) -> JsonObject:
    """Each agent's own fields win over the five that are always sent."""
    able = {"streaming": False, "a2a": a2a, "terminal": terminal, "modelsList": False}
    for method in sorted(methods):
        flag = _FLAGS.get(method) or _FLAGS.get(method.partition("/")[0])
        if flag:
            able[flag] = True
    usual = {"name": "", "description": "", "version": "1.0.0", "capabilities": {}, "skills": []}
    return {
        "agents": [
            {**usual, **agent, "capabilities": {**able, **agent.get("capabilities", {})}}
            for agent in agents
        ]
    }


# Asking another agent: the message, and the assumed shapes of what comes back.


# The states that waiting does not lead out of, apart from "completed", with each one's error code.
FAILURES = {
    "failed": "task_failed",
    "rejected": "task_rejected",
    "canceled": "task_cancelled",
    "cancelled": "task_cancelled",
    "input-required": "task_needs_input",
    "auth-required": "task_needs_input",
}


class Task(NamedTuple):
    id: str
    state: str
    text: str  # the answer, or the reason for a failure


def send_params(text: str, message_id: str) -> JsonObject:
    parts = [{"kind": "text", "text": text}]
    return {"message": {"kind": "message", "messageId": message_id, "role": "user", "parts": parts}}


def ids_named(name: str, discovered: Any) -> set[str]:
    agents = objects(as_object(discovered).get("agents"))
    return {first_text(agent.get("id")) for agent in agents if agent.get("name") == name} - {""}


def task(result: Any) -> Task:
    """Reads a task of A2A 0.3 or 1.0, a flat `{state, result}`, or a message that is the answer."""
    fields = as_object(result)
    if not fields.keys() & {"status", "state"}:  # 1.0 wraps what a send gives
        fields = as_object(fields.get("task")) or as_object(fields.get("message")) or fields
    status = as_object(fields.get("status"))
    state = _word(first_text(status.get("state"), fields.get("state")), "TASK_STATE_")
    if not state and "parts" in fields and not _is_users(fields):
        return Task("", "completed", _text(fields))
    said = _text(as_object(status.get("message")))
    if state in FAILURES:
        text = first_text(said, fields.get("error"), fields.get("result"))
    else:
        artifacts = "\n".join(filter(None, map(_text, objects(fields.get("artifacts")))))
        history = map(_text, reversed(objects(fields.get("history"))))
        text = first_text(artifacts, said, fields.get("result"), *history)
    return Task(first_text(fields.get("id")), state, text)


def _word(text: str, prefix: str) -> str:
    """As 0.3 spells it. 1.0 has TASK_STATE_INPUT_REQUIRED for "input-required"."""
    return text.replace(prefix, "").lower().replace("_", "-")


def _is_users(message: JsonObject) -> bool:
    return _word(first_text(message.get("role")), "ROLE_") == "user"


def _text(holder: JsonObject) -> str:
    """Of an artifact, or of a message unless that is our own."""
    parts = [] if _is_users(holder) else objects(holder.get("parts"))
    return "".join(first_text(part.get("text")) for part in parts)


def response_among(chunks: Iterable[bytes], limit: int) -> JsonObject:
    """The JSON-RPC response in MCP's event stream, which may hold more and need not end."""
    unread = bytearray()
    for chunk in itertools.chain(chunks, [b"\n\n"]):
        unread += chunk
        if len(unread) > limit:
            raise LimitError(f"a connector's event is over {limit >> 20} MiB")
        if not re.search(rb"[\r\n]", chunk):  # or a long line would be searched again and again
            continue
        *events, rest = re.split(rb"\r\n\r\n|\n\n|\r\r", unread)
        unread[:] = rest
        for event in events:
            data = b"".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
            message = as_object(decode(data)) if data.strip() else {}
            if "result" in message or "error" in message:
                return message
    raise ProtocolError("the connector's stream ended with no response")
