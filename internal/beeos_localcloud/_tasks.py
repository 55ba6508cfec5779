"""Agent-to-agent tasks. Each is kept as A2A 0.3 spells it, with a flat `state` and `result`."""

from __future__ import annotations

from typing import Any

from ._core import Json, new_id

_FAILURES = {"agent_reply_error": "failed", "agent.refuse": "rejected", "agent_busy": "rejected"}
_REPLY_ENDINGS = {"failed": "failed", "refused": "rejected", "cancelled": "canceled"}


def submitted(agent_id: str, params: object, request: Json) -> Json:
    return {
        "kind": "task",
        "id": new_id(),
        "contextId": request["conversation_id"],
        "status": {"state": "submitted"},
        "artifacts": [],
        "agentId": agent_id,
        "state": "submitted",
        "input": params,
    }


def end(task: Json, state: str, text: str) -> None:
    """`text` is the answer, or the reason why there is none."""
    parts = [{"kind": "text", "text": text}]
    if state == "completed":
        artifact = {"artifactId": new_id(), "parts": parts}
        task.update(state=state, status={"state": state}, artifacts=[artifact])
    else:
        message = {"kind": "message", "messageId": new_id(), "role": "agent", "parts": parts}
        task.update(state="failed", status={"state": state, "message": message}, artifacts=[])


def settle(task: Json, replies: list[Json]) -> None:
    """End the task by the first row that is a whole answer or a failure."""
    for row in replies:
        content = row["content"] if isinstance(row.get("content"), dict) else {}
        if row["type"] in _FAILURES:
            state = _FAILURES[row["type"]]
        elif row["type"] == "agent_reply" and row["state"] != "streaming":
            usual = "failed" if content.get("error") else "completed"
            state = _REPLY_ENDINGS.get(row["state"], usual)
        else:
            continue
        reason = content.get("error") or content.get("message") or content.get("reason") or ""
        end(task, state, row["body"] if state == "completed" else str(reason))
        task["result"] = row["body"]
        return


def in_version_1(task: Json) -> Json:
    """As A2A 1.0 spells it: nothing has a `kind`, and states and roles are in capitals."""

    def spelt(value: Any) -> Any:
        if isinstance(value, list):
            return [spelt(item) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {name: spelt(item) for name, item in value.items() if name != "kind"}
        for name, prefix in (("state", "TASK_STATE_"), ("role", "ROLE_")):
            if name in fields:
                fields[name] = prefix + fields[name].upper().replace("-", "_")
        return fields

    own = {name: value for name, value in task.items() if name not in ("kind", "agentId", "input")}
    return {**own, "status": spelt(task["status"]), "artifacts": spelt(task["artifacts"])}
