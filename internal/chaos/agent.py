"""The agent under test. It notes each start in a file, and signs what it writes with its epoch."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Any, Iterator

from beeos import BeeOSError, Call, Harness, Prompt, backoff
from beeos._net.scope import Pinned
from beeos.delivery._intake import Intake
from beeos.journal._store import Journal

_starts = os.open(os.environ["CHAOS_STARTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
harness = Harness.from_env(fenced_retry=backoff.BackoffPolicy(math.inf, 20, 200, 2))


def _begin(call: Call) -> str:
    os.write(_starts, f"{call.operation_id}\n".encode())
    return str(call._scope.leases.ticket.lease.runtime_epoch)  # type: ignore[union-attr]


@harness.on_prompt
def answer(prompt: Prompt) -> Iterator[str]:
    epoch = _begin(prompt)
    pieces, pause = prompt.text.split()
    for number in range(int(pieces)):
        yield f"<{epoch}:{number}é🐝>"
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
_sabotage: list[tuple[type, str, Any]] = {  # type: ignore[assignment]
    "journal": [(Journal, "find", lambda *_: None), (Journal, "begin", lambda *_, **__: True)],
    "fence": [
        (Pinned, "current", lambda self: self._source.current()),
        (Intake, "_lose", lambda self, _, lose=Intake._lose: lose(self, lambda ticket: False)),
    ],
}.get(os.environ.get("CHAOS_WITHOUT", ""), [])
for _owner, _name, _replacement in _sabotage:
    setattr(_owner, _name, _replacement)
