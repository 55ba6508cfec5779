"""What `doctor --report` learns of each assumed shape. It keeps names, and never values."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import Any

# The shapes that a call shows: by its operation id, and by what the request must hold.
_CALLS = {
    "registration": ("runtimeRegister", ""),
    "connection status in a heartbeat": ("runtimeHeartbeat", '"msConnectionStatus":'),
    "agent sync": ("agentSync", ""),
    "realtime token": ("runtimeRealtimeTokenCreate", ""),
    "grant key set": ("GET", ""),
    "runs/start": ("runtimeConversationRunStart", ""),
    "runs/finish": ("runtimeConversationRunFinish", ""),
    "started payload": ("runtimeOperationMessageAppend", "runtime_operation_started"),
    "progress payload": ("runtimeOperationMessageAppend", "runtime_operation_progress"),
    "success payload": ("runtimeOperationMessageAppend", '"result":'),
    "failure payload": ("runtimeOperationMessageAppend", '"effectState":'),
    "text patch": ("runtimeConversationMessagePatch", '"body_append":'),
    "thinking part": ("runtimeConversationMessagePatch", '"type":"thinking"'),
    "file part": ("runtimeConversationMessagePatch", '"type":"file"'),
    "ending patch": ("runtimeConversationMessagePatch", '"stop_reason":"end_turn"'),
    "cancelled ending": ("runtimeConversationMessagePatch", '"stop_reason":"user_stop"'),
    "history page": ("runtimeConversationMessagesList", ""),
    "v2 routes under the lease": ("conversationMessagesList", ""),
    "attachment by the operation's route": ("runtimeInputFilesResolve", ""),
    "attachment among the agent's files": ("agentFileResolve", ""),
    "acknowledgement": ("runtimeDeliveriesAck", ""),
    "history boundary": ("runtimeHistoryBoundary", ""),
}
# The shapes that are judged otherwise.
_OTHERS = (
    "delivery record", "prompt params", "grant on a delivery", "prompt's own row", "order of pages",
    "reply names its prompt", "parts come back by value", "attachment as its link states",
    "agent's resource_version", "A2A message/send", "A2A task", "MCP initialize",
    "MCP notification", "Stop as a chat_cancel row", "Stop as session/cancel",
    "conversation by context", "requests from other agents",
)  # fmt: skip
# Those that a report cannot bring about, or not without harm, each with the reason.
_UNTRIED = {
    "output file read back": "the bodies that send an output are unpublished",
    "U+0000 is refused": "it would provoke an error in Cloud's database",
    "unknown connection status is refused": "it would cost the lease",
    "sync under a new lease": "the lease would have to run out",
    "recovery under a later lease": "the lease would have to run out",
    "reply ended as agent_lost": "a reply would have to be abandoned",
    "run calls are safe to repeat": "a second one might displace the run",
    "If-Match": "it would change the agent",
    "key's fingerprint": "compare the one from `doctor` with the one that Cloud shows",
    "patch refusals": "they come only with a fault",
    "terminal frames": "it would open a shell",
    "canvas frames": "it needs a second party",
}
_NAME = re.compile(r"[A-Za-z_.]{1,48}")  # a field's name or an error's code, but no id


class Findings:
    def __init__(self) -> None:
        self._verdicts = dict.fromkeys([*_CALLS, *_OTHERS], "not seen")
        self._notes: dict[str, dict[str, None]] = defaultdict(dict)

    def note(self, name: str, confirmed: bool, evidence: str = "") -> None:
        """One refusal outweighs any number of confirmations."""
        if self._verdicts[name] != "refused":
            self._verdicts[name] = "confirmed" if confirmed else "refused"
        if evidence and len(self._notes[name]) < 3:
            self._notes[name][evidence] = None

    def observe(self, operation: str, sent: object, status: int, got: bytes | None) -> None:
        try:
            answer = json.loads(got or b"")
        except (ValueError, RecursionError):
            answer = None
        if operation == "runtimeDeliveriesRead" and isinstance(answer, dict):
            for delivery in answer.get("deliveries") or ():
                self._observe_delivery(delivery)
        rolled = operation == "runtimeRegister" and status == 409
        for name, (prefix, marker) in () if is_passing(status) or rolled else _CALLS.items():
            if operation.startswith(prefix) and marker in str(sent):
                taken = status < 300 and (status == 204 or isinstance(answer, dict))
                self.note(name, taken, f"{status} {shape(answer) if taken else _code(answer)}")

    def text(self) -> str:
        lines = ["What Cloud said of each wire shape that beeos assumes.", ""]
        for name, verdict in self._verdicts.items():
            lines += [f"{verdict:9}  {name}", *(f"{'':13}{note}" for note in self._notes[name])]
        for name, why in _UNTRIED.items():
            lines += [f"{'untried':9}  {name}", f"{'':13}{why}"]
        return "\n".join(lines) + "\n"

    def _observe_delivery(self, delivery: Any) -> None:
        message = delivery.get("message") if isinstance(delivery, dict) else None
        record = message.get("payload", message) if isinstance(message, dict) else None
        if not (isinstance(record, dict) and "operationId" in record):
            self.note("delivery record", False, shape(message))
            return
        self.note("delivery record", True, shape(record, 1))
        request = record["request"] if isinstance(record.get("request"), dict) else record
        params = request["params"] if isinstance(request.get("params"), dict) else {}
        if request.get("method") == "session/prompt":
            named = {"conversationId", "replyMessageId", "taskRequestMessageId"} <= params.keys()
            self.note("prompt params", named, shape(params))
        elif request.get("method") == "session/cancel":
            self.note("Stop as session/cancel", True, shape(params))
        if str(request.get("method")).startswith("session/") and "conversationId" not in params:
            command = shape(record.get("command"))
            self.note("conversation by context", "runtimeConversationUid" in command, command)


def is_passing(status: int) -> bool:
    """Such an answer says nothing of a shape."""
    return status in (401, 408, 425, 429) or status >= 500


def shape(value: Any, depth: int = 3) -> str:
    """Names and types, without the values."""
    if isinstance(value, list):
        return f"[{' | '.join(sorted({shape(item, depth) for item in value[:20]})[:3])}]"
    if not isinstance(value, dict):
        return {str: "text", bool: "boolean", type(None): "null"}.get(type(value), "number")
    if not depth:
        return "{...}"
    names = [name for name in value if _NAME.fullmatch(name)][:40]
    return "{" + ", ".join(f"{name}: {shape(value[name], depth - 1)}" for name in names) + "}"


def _code(answer: Any) -> str:
    error = answer.get("error", answer) if isinstance(answer, dict) else None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return code if _NAME.fullmatch(code) else "(no code)"
