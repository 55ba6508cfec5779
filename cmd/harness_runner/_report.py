"""`harness-runner doctor --report`: serve a person's test messages, and note what Cloud took."""

from __future__ import annotations

import argparse
import contextlib
import io
import signal
import threading
import time
from pathlib import Path
from typing import Any, Iterator

from beeos import BeeOSError, Harness, Prompt, _command
from beeos.errors import ConfigError, StateError
from beeos.wire import Message

from ._shapes import Findings, shape

_PATIENCE = 600.0
_STEPS = """\
This takes the instance's lease, and answers every prompt that comes with a test reply.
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
        if prompt.attachments:
            with contextlib.suppress(BeeOSError):
                self._try_files(prompt)
            yield "Thank you. The attachment is noted."
            self._done("attachment")
        elif "prompt" in self._to_do:
            prompt.progress("testing", 1, 1)
            for step in (self._try_history, self._try_v2, self._try_streaming):
                with contextlib.suppress(BeeOSError):
                    step(prompt)
            self._done("prompt")
        else:
            prompt.reply.write("Press Stop now: ")
            with contextlib.suppress(BeeOSError):
                for count in range(1, 120):
                    if prompt.cancelled.wait(1):
                        break
                    prompt.reply.write(f"{count} ")
            self._done("Stop")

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
        prompt.reply.add_part({"type": "thinking", "text": "A test thought.", "state": "done"})
        prompt.reply.flush()

    def _try_files(self, prompt: Prompt) -> None:
        prompt.gateway.files.download(str(prompt.attachments[0]["blobRef"]), io.BytesIO())
        sent = prompt.gateway.files.upload(io.BytesIO(b"A test file.\n"), file_name="test.txt")
        prompt.reply.add_part({"type": "file", "url": sent["uri"], "mime_type": "text/plain"})
        prompt.reply.flush()

    def _done(self, step: str) -> None:
        print(f"done: the {step}", flush=True)
        self._to_do.discard(step)
        if not self._to_do:
            self.over.set()
