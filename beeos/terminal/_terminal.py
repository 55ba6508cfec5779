"""One terminal that speaks frames: its process, its sequence, and the output kept for a resume.

Its frames leave only on the connection that its caller last spoke on. After a reconnect, new output
would otherwise arrive ahead of the output that the broken connection lost.

The `pty-input` thread posts the caller's frames, and never waits. The terminal's own callback
thread obeys them in order, and its `pty` thread brings output. `_lock` guards the sequence, the
connection and the kept frames. It is held while a frame is queued on the socket, which keeps the
frames in order.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, Tuple

from .._runtime.callback_queue import CallbackQueue
from .._runtime.clock import steady
from ..errors import BeeOSError
from ..wire import _terminal
from ._client import Loop

if TYPE_CHECKING:
    from ._pty import Pty

log = logging.getLogger("beeos.terminal")

MAX_REPLAY = 1 << 20  # characters
_OVERHEAD = 32  # counted for each frame that is kept, so that tiny ones are bounded too

Refusal = Tuple[str, str]  # an error's code and message


class Terminal:
    def __init__(self, loop: Loop, terminal_id: str, command: list[str]) -> None:
        self._loop, self._id, self._command = loop, terminal_id, command
        self._pty: Pty | None = None
        self._inbox = CallbackQueue("pty")
        self._wanted = False  # its last open was posted, and no close since
        self._opens_posted = self._opens_tried = 0
        self._overflowed = self._ended = False
        self.heard_at = steady()
        self._lock = threading.RLock()
        self._client_id, self._connection, self._sequence = "", 0, 0
        self._kept: deque[tuple[int, str, dict[str, Any]]] = deque()  # sequence, kind and fields
        self._kept_size = 0
        self._dropped_up_to = 0  # the sequence of the newest output that is no longer kept

    @property
    def running(self) -> bool:
        """Whether it will have a process once the frames that were posted are obeyed."""
        if self._opens_tried < self._opens_posted:
            return self._wanted
        return self._wanted and self._pty is not None and not self._pty.over

    def post(self, frame: _terminal.Frame, connection: int, refusal: Refusal | None) -> None:
        """Have a frame obeyed, or answered with a refusal."""
        self.heard_at = steady()
        if self._inbox.full and not (frame.kind == "close" and self._wanted):
            self._overflowed = True
            return
        if frame.kind == "open" and not refusal:
            self._wanted = True
            self._opens_posted += 1
        elif frame.kind == "close":
            self._wanted = False
        self._inbox.post([self._obey], frame, connection, refusal, size=len(frame.data))

    def close(self) -> None:
        """Begin to end its process."""
        self._wanted = False
        if self._opens_posted:
            self._inbox.post([self._close_process])

    def end(self) -> None:
        """Close it for good, and obey nothing that still waits."""
        self._ended = True
        self.close()

    def join(self, timeout: float) -> None:
        self._inbox.join(timeout)

    def _obey(self, frame: _terminal.Frame, connection: int, refusal: Refusal | None) -> None:
        if self._ended:
            return
        self._attach(frame.client_id, connection, resuming=frame.kind in ("open", "resume"))
        if self._overflowed:
            self._overflowed = False
            self._refuse("input_dropped", "too many frames are waiting")
        if refusal:
            self._refuse(*refusal)
        elif frame.kind == "malformed":
            self._refuse("invalid_frame", frame.problem)
        elif frame.kind == "open" and frame.size:
            self._open(frame.size)
        elif self._pty is None:
            self._refuse("unknown_terminal", "no such terminal is open")
        elif frame.kind == "resume":
            self._resume(frame.last_seen)
        elif frame.kind == "ping":
            self._say("pong")
        elif frame.kind == "close":
            self._pty.close()
        elif frame.size:
            self._pty.resize(frame.size)
        elif not self._pty.write(frame.data, wait=False):
            self._refuse("input_dropped", "the process is not reading")

    def _close_process(self) -> None:
        if self._pty:
            self._pty.close()

    def _attach(self, client_id: str, connection: int, *, resuming: bool) -> None:
        with self._lock:
            moved, self._connection = connection != self._connection, connection
            self._client_id = client_id or self._client_id
            if moved and not resuming:
                # Only our side reconnected, so the caller will not ask for what it missed.
                # Send all that is kept: it drops the frames whose sequence it has seen.
                for frame in self._kept:
                    with contextlib.suppress(BeeOSError):
                        self._send(*frame)

    def _open(self, size: tuple[int, int]) -> None:
        from ._pty import Pty  # its modules exist only on POSIX

        try:
            self._close_process()
            with self._lock:
                self._kept.clear()
                self._kept_size = self._dropped_up_to = 0
                self._pty = Pty(self._command, size, self._on_output, self._on_exit)
                self._say("opened", resumed=False, columns=size[0], rows=size[1])
        except OSError as error:
            log.error("the terminal's command cannot start: %s", error)
            self._refuse("cannot_start", "the command cannot start")
        finally:
            self._opens_tried += 1

    def _resume(self, last_seen: int) -> None:
        """Send again what came after `last_seen`.

        It gets new sequence numbers, because the caller drops any below that of `opened`.
        """
        with self._lock:
            missed = [(kind, fields) for number, kind, fields in self._kept if number > last_seen]
            if missed and self._dropped_up_to > last_seen and missed[0][0] == "output":
                missed[0][1]["truncated"] = True
            self._kept.clear()
            self._kept_size = self._dropped_up_to = 0
            self._sequence = max(self._sequence, min(last_seen, 2**63))
            self._say("opened", resumed=True)
            for kind, fields in missed:
                with contextlib.suppress(BeeOSError):
                    self._send_and_keep(kind, fields)

    def _refuse(self, code: str, message: str) -> None:
        self._say("error", code=code, message=message)

    def _say(self, kind: str, **fields: Any) -> None:
        """Send a frame that is not kept for a resume."""
        with self._lock, contextlib.suppress(BeeOSError):
            self._sequence += 1
            self._send(self._sequence, kind, fields)

    def _on_output(self, text: str) -> None:
        self._loop.await_short_queue(self._id)
        self._send_and_keep("output", {"data": text, "encoding": "utf8"})

    def _on_exit(self, code: int | None) -> None:
        if code is not None and code < 0:
            code = 128 - code  # ended by a signal, which shells report as 128 plus its number
        with contextlib.suppress(BeeOSError):
            self._send_and_keep("exit", {"exitCode": code})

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
        self._loop.send_on(self._connection, self._id, frame)
