"""One terminal that speaks frames: its process, its sequence, and the output kept for a resume.

It is attached to the connection that its caller last spoke on, and nothing of it leaves on another.
Otherwise what follows a drop would overtake what the drop lost.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from .._net.clock import steady
from ..errors import BeeOSError
from ..wire import _terminal
from ._client import Loop

if TYPE_CHECKING:
    from ._pty import Pty

MAX_REPLAY = 1 << 20  # characters
_OVERHEAD = 32  # counted for each frame that is kept, so that tiny ones are bounded too


class Terminal:
    def __init__(self, loop: Loop, terminal_id: str) -> None:
        self._loop, self._id = loop, terminal_id
        self.pty: Pty | None = None
        self.heard_at = steady()
        self._lock = threading.RLock()  # guards all below, and keeps frames in order
        self._client_id, self._connection, self._sequence = "", 0, 0
        self._kept: deque[tuple[int, str, dict[str, Any]]] = deque()  # sequence, kind and fields
        self._kept_size = 0
        self._dropped_up_to = 0  # the sequence of the newest output that is no longer kept

    @property
    def running(self) -> bool:
        return self.pty is not None and not self.pty.over

    def attach(self, client_id: str, connection: int, *, resuming: bool) -> None:
        with self._lock:
            moved, self._connection = connection != self._connection, connection
            self._client_id, self.heard_at = client_id or self._client_id, steady()
            # A caller that does not resume never left, and drops by their sequence those it has.
            for frame in self._kept if moved and not resuming else ():
                with contextlib.suppress(BeeOSError):
                    self._send(*frame)

    def open(self, command: list[str], size: tuple[int, int]) -> None:
        from ._pty import Pty  # its modules exist only on POSIX

        with self._lock:
            self._kept.clear()
            self._kept_size = self._dropped_up_to = 0
            self.pty = Pty(command, size, self._on_output, self._on_exit)
            self.say("opened", resumed=False, columns=size[0], rows=size[1])

    def resume(self, last_seen: int) -> None:
        """What was missed gets new sequences: the caller drops all that is not above `opened`."""
        with self._lock:
            missed = [(kind, fields) for number, kind, fields in self._kept if number > last_seen]
            if missed and self._dropped_up_to > last_seen and missed[0][0] == "output":
                missed[0][1]["truncated"] = True
            self._kept.clear()
            self._kept_size = self._dropped_up_to = 0
            self._sequence = max(self._sequence, min(last_seen, 2**63))
            self.say("opened", resumed=True)
            for kind, fields in missed:
                with contextlib.suppress(BeeOSError):
                    self._send_and_keep(kind, fields)

    def say(self, kind: str, **fields: Any) -> None:
        """Send a frame that is not kept for a resume."""
        with self._lock, contextlib.suppress(BeeOSError):
            self._sequence += 1
            self._send(self._sequence, kind, fields)

    def _on_output(self, text: str) -> None:
        self._send_and_keep("output", {"data": text, "encoding": "utf8"})

    def _on_exit(self, code: int | None) -> None:
        with contextlib.suppress(BeeOSError):
            self._send_and_keep("exit", {"exitCode": 128 - code if code and code < 0 else code})

    def _send_and_keep(self, kind: str, fields: dict[str, Any]) -> None:
        with self._lock:
            self._send(self._sequence + 1, kind, fields)
            self._sequence += 1
            self._kept.append((self._sequence, kind, fields))
            self._kept_size += len(fields.get("data", "")) + _OVERHEAD
            while self._kept_size > MAX_REPLAY:
                self._dropped_up_to, _, oldest = self._kept.popleft()
                self._kept_size -= len(oldest.get("data", "")) + _OVERHEAD

    def _send(self, sequence: int, kind: str, fields: dict[str, Any]) -> None:
        frame = _terminal.write(kind, self._client_id, self._id, sequence, **fields)
        self._loop.send_on(self._connection, frame)
