"""Declaring agents, and asking another one. These shapes are assumed."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple

from ._json import as_object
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
    agents = _objects(as_object(discovered).get("agents"))
    return {_string(agent.get("id")) for agent in agents if agent.get("name") == name} - {""}


def task(result: Any) -> Task:
    """Reads an A2A task, a flat `{state, result}`, or a message that is the answer itself."""
    fields = as_object(result)
    status = as_object(fields.get("status"))
    state = _string(status.get("state")) or _string(fields.get("state"))
    if not state and "parts" in fields:
        return Task("", "completed", _text(fields))
    said, flat = _text(as_object(status.get("message"))), _string(fields.get("result"))
    if state in FAILURES:
        text = said or _string(fields.get("error")) or flat
    else:
        artifacts = filter(None, map(_text, _objects(fields.get("artifacts"))))
        text = "\n".join(artifacts) or said or flat
    return Task(_string(fields.get("id")), state, text)


def _text(holder: JsonObject) -> str:
    return "".join(_string(part.get("text")) for part in _objects(holder.get("parts")))


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _objects(value: Any) -> list[JsonObject]:
    return [as_object(each) for each in value] if isinstance(value, list) else []
