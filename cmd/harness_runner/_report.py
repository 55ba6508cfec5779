"""`harness-runner doctor --report`: serve a person's test messages, and note what Cloud took."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import signal
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from beeos import BeeOSError, Harness, Prompt, Request, __version__, _command
from beeos.errors import ApiError, ConfigError, ProtocolError, StateError
from beeos.wire import Message

from ._shapes import Findings, is_passing, shape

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
        path.write_text(findings.text(), "utf-8")
        print(f"wrote {path}. It holds no credential, id or chat text.")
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
