"""Agent-to-agent tasks. Each has the A2A protocol's shape, and a flat `state` and `result`."""

from __future__ import annotations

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
