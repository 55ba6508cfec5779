"""The agent under test. It notes each start in a file, and signs what it writes with its epoch."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Any, Iterator
from unittest import mock

from beeos import BeeOSError, Call, Harness, Prompt, backoff

_starts = os.open(os.environ["CHAOS_STARTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
harness = Harness.from_env(fenced_retry=backoff.BackoffPolicy(math.inf, 20, 200, 2))


def _begin(call: Call) -> str:
    os.write(_starts, f"{call.operation_id}\n".encode())
    return harness.lease.current().runtime_epoch


def _recall(prompt: Prompt) -> Any:
    return [[turn.role, turn.text[:60]] for turn in prompt.history(6)]


def _return_file(prompt: Prompt) -> Any:
    prompt.reply.attach(prompt.attachments[0].read()[::-1], name="back")


_EXTRAS = {"history": _recall, "file": _return_file}


@harness.on_prompt
def answer(prompt: Prompt) -> Iterator[str]:
    epoch = _begin(prompt)
    pieces, pause, size, extra, _ = prompt.text.split()
    if extra != "plain":
        with prompt.reply.tool(extra) as tool:
            prompt.reply.think(prompt.text)
            tool.result(_EXTRAS[extra](prompt))
    for number in range(int(pieces)):
        yield f"<{epoch}:{number}é🐝>" + "." * int(size)
        time.sleep(float(pause))  # like old code, it never looks at `cancelled`
    if float(pause):
        with contextlib.suppress(BeeOSError):
            harness.chat.send(prompt.conversation_id, f"<{epoch}:aside>", type="aside")


@harness.on("cron/run")
@harness.on("models/list", idempotent=True)
def echo(call: Call) -> Any:
    _begin(call)
    time.sleep(call.params["pause"])
    return call.params


# These break the SDK on purpose, to show that the checker notices.
_WITHOUT = os.environ.get("CHAOS_WITHOUT")
if _WITHOUT == "journal":
    from beeos.journal._store import Journal

    mock.patch.multiple(Journal, find=lambda *_: None, begin=lambda *_, **__: True).start()
elif _WITHOUT == "fence":
    from beeos._net.scope import Pinned
    from beeos.delivery._intake import Intake

    _lose = Intake._lose
    mock.patch.object(Pinned, "current", lambda self: self._source.current()).start()
    mock.patch.object(Intake, "_lose", lambda self, _: _lose(self, lambda ticket: False)).start()
