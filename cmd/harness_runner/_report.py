"""`harness-runner doctor --report`: serve a person's test messages, and note what Cloud took."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import re
import signal
import threading
import time
import uuid
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from beeos import BeeOSError, Harness, Prompt, Request, __version__, _command
from beeos.errors import ApiError, ConfigError, ProtocolError, StateError
from beeos.wire import Message

_PATIENCE = 600.0
_TASK_PATIENCE = 10.0
_OWN_MESSAGE = "This is a test message from doctor --report."
_THOUGHT: Any = {"type": "thinking", "text": "A test thought.", "state": "done"}
_OPEN = ("submitted", "working")  # a task's states
_STEPS = """\
This takes the instance's lease, and answers every prompt or request with a test reply.
It also sends the agent one message, and greets the connectors without calling any tool.
Do not run it while your agent is live on another machine. In a chat with the agent:
  1. Send any message, and wait for the reply.
  2. Send another, and press Stop while the reply is counting.
  3. Send a message with a small file attached.
It ends after all three, at Ctrl-C, or after ten minutes."""


def main(args: argparse.Namespace) -> int:
    settings = _command.settings.resolve(_command.settings.from_environment(args.flags))
    if _command.holder(settings.state_dir) is not None:
        raise StateError(f"a harness is running on {settings.state_dir}; stop it before a report")
    path = Path(_command.expand(args.report))
    try:
        path.touch()
        has_earlier_report = path.stat().st_size > 0
    except OSError as error:
        raise ConfigError(f"--report {path} cannot be written: {error.strerror}") from None
    agents = [{"capabilities": {"image": True}}] if settings.agent_name else []
    harness, findings = Harness.from_env(**args.flags, agents=agents), Findings()
    trial = _Trial(findings)
    harness.on_prompt(trial.answer)
    if settings.realtime is not False:
        harness.on_request(trial.serve)
    harness.on("session/clear")(lambda call: None)
    _command.observe(harness, findings.observe, trial.hear)
    print(_STEPS, flush=True)
    for number in _command.stop_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), harness:
            deadline = time.monotonic() + _PATIENCE
            while not trial.over.wait(0.2) and time.monotonic() < deadline:
                if not _command.is_running(harness):
                    raise harness.error or KeyboardInterrupt
    finally:
        if findings.has_any or not has_earlier_report:
            path.write_text(findings.text(), "utf-8")
            print(f"wrote {path}. It holds no credential, id or chat text.")
        else:
            print(f"Cloud confirmed and refused nothing, so {path} is left as it was.")
    return 0


class _Trial:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._to_do = {"prompt", "Stop", "attachment"}
        self.over = threading.Event()

    def answer(self, prompt: Prompt) -> Iterator[str]:
        if _command.grant_of(prompt):  # and it passed the check, or we would not be here
            self._findings.note("grant on a delivery", True)
        if prompt.text == _OWN_MESSAGE:  # which has come as a prompt
            yield "This is the test reply."
        elif prompt.attachments:
            _try_each(prompt, self._try_attachment, self._try_agents_files, self._try_upload)
            yield "Thank you. The attachment is noted."
            self._done("attachment")
        elif "prompt" in self._to_do:
            prompt.progress("testing", 1, 1)
            _try_each(prompt, self._try_history, self._try_v2, self._try_agent)
            _try_each(prompt, self._try_a2a, self._try_mcp, self._try_streaming)
            self._done("prompt")
        else:
            prompt.reply.write("Press Stop now: ")
            with contextlib.suppress(BeeOSError):
                for count in range(1, 120):
                    if prompt.cancelled.wait(1):
                        break
                    prompt.reply.write(f"{count} ")
            self._done("Stop")

    def serve(self, request: Request) -> str:
        self._findings.note("requests from other agents", True, shape(request.content))
        return "This is the test reply."

    def hear(self, row: Message) -> None:
        if row.get("type") == "chat_cancel":
            content: Any = row.get("content")
            named = "reply_to" in row or "target_message_id" in shape(content, 1)
            self._findings.note("Stop as a chat_cancel row", named, shape(row))

    def _try_history(self, prompt: Prompt) -> None:
        page = prompt.chat.history(prompt.conversation_id, limit=1)
        if page["has_more"]:
            # `latest_offset` may be only the page's own, so it takes two pages to tell.
            cursor = page.get("next_cursor")
            following = prompt.chat.history(prompt.conversation_id, cursor=cursor, limit=1)
            offsets = [
                int(row.get("offset", 0)) for row in (*page["messages"], *following["messages"])
            ]
            if len(set(offsets)) > 1:
                order = "newest first" if offsets[0] > offsets[-1] else "oldest first"
                self._findings.note("order of pages", True, order)
        rows = prompt.chat.messages(prompt.conversation_id, page_size=100)
        own = [row for row in rows if row["id"] == prompt.params["taskRequestMessageId"]]
        self._findings.note("prompt's own row", bool(own), shape(own))

    def _try_v2(self, prompt: Prompt) -> None:
        prompt.chat.history_v2(prompt.conversation_id, limit=1)

    def _try_streaming(self, prompt: Prompt) -> None:
        prompt.reply.write("This is the test reply. Now send another message, and press Stop.")
        prompt.reply.flush()
        prompt.reply.add_part(_THOUGHT)
        prompt.reply.flush()
        row = prompt.chat.get(prompt.conversation_id, prompt.reply.id)
        parts, own_id = row.get("parts", []), prompt.params["taskRequestMessageId"]
        self._findings.note("reply names its prompt", row.get("reply_to") == own_id)
        self._findings.note("parts come back by value", _THOUGHT in parts, shape(parts))

    def _try_agent(self, prompt: Prompt) -> None:
        if prompt.agent.id:
            found = shape(prompt.gateway.agents.get(prompt.agent.id), 2)
            self._findings.note("agent's resource_version", "resource_version:" in found, found)

    def _try_a2a(self, prompt: Prompt) -> None:
        """The agent writes to itself, so that nobody else is troubled."""
        if not prompt.agent.id:
            return
        a2a, deadline = prompt.gateway.a2a, time.monotonic() + _TASK_PATIENCE
        params = _command.send_params(_OWN_MESSAGE, str(uuid.uuid4()))
        sent = a2a.rpc(prompt.agent.id, "message/send", params, timeout=_TASK_PATIENCE)
        if is_passing(sent["status"]):
            return
        task = _command.read_task(found := sent["rpc"].get("result"))
        self._findings.note("A2A message/send", bool(task.state), shape(sent["rpc"], 4))
        while task.state in _OPEN and time.monotonic() < deadline:
            prompt.cancelled.wait(0.2)
            task = _command.read_task(found := a2a.get_task(task.id))
        if task.state not in ("", *_OPEN):
            version = "1.0" if "TASK_STATE_" in json.dumps(found) else "0.3"
            self._findings.note("A2A task", bool(task.text), f"A2A {version}: {shape(found, 4)}")

    def _try_mcp(self, prompt: Prompt) -> None:
        client = {"name": "harness-runner", "version": __version__}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        greeting = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        headers: dict[str, str] = {}
        send = partial(prompt.gateway.connectors.stream, headers=headers, timeout=_TASK_PATIENCE)
        with self._refusal_of("MCP initialize"), send(greeting) as answer:
            is_stream = "event-stream" in answer.headers.get("Content-Type", "")
            kind = "a stream" if is_stream else "JSON"
            self._findings.note("MCP initialize", b'"protocolVersion"' in answer.read(), kind)
            if session := answer.headers.get("Mcp-Session-Id"):
                headers["Mcp-Session-Id"] = session
        with self._refusal_of("MCP notification"), send(notice) as answer:
            self._findings.note("MCP notification", not answer.read(), str(answer.status))

    @contextlib.contextmanager
    def _refusal_of(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ApiError, ProtocolError) as error:
            if not is_passing(error.status or 200):
                self._findings.note(name, False, str(error.status or "not as assumed"))
            raise

    def _try_attachment(self, prompt: Prompt) -> None:
        with self._refusal_of("attachment as its link states"):
            prompt.attachments[0].read()
            self._findings.note("attachment as its link states", True)

    def _try_agents_files(self, prompt: Prompt) -> None:
        prompt.gateway.files.resolve(str(prompt.attachments[0]["blobRef"]))

    def _try_upload(self, prompt: Prompt) -> None:
        sent = prompt.gateway.files.upload(io.BytesIO(b"A test file.\n"), file_name="test.txt")
        prompt.reply.add_part({"type": "file", "url": sent["uri"], "mime_type": "text/plain"})
        prompt.reply.flush()

    def _done(self, step: str) -> None:
        print(f"done: the {step}", flush=True)
        self._to_do.discard(step)
        if not self._to_do:
            self.over.set()


def _try_each(prompt: Prompt, *steps: Callable[[Prompt], None]) -> None:
    for step in steps:
        with contextlib.suppress(BeeOSError):  # the findings have the refusal
            step(prompt)


# What is learnt of each assumed shape. It keeps names, and never values.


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

    @property
    def has_any(self) -> bool:
        return any(verdict != "not seen" for verdict in self._verdicts.values())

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
