"""A command, served to whoever Cloud admits to the terminal.

The `pty-input` thread takes input from the socket and posts it to its terminal, which acts on it on
a thread of its own. The socket's callback thread starts the raw terminal. The socket's own thread
ends them all, so that no slow listener keeps them past the lease. Any thread may stop the shell.

`_lock` guards the raw terminal and the table of the others. Nothing waits while it is held.
`_ending` is taken before it.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, Sequence, Tuple

from .._net.socket_loop import PATIENCE
from .._runtime import core_of
from .._runtime.host import require_posix, steady
from .._runtime.threads import CallbackQueue, join, spawn_loop
from ..errors import BeeOSError
from ..process import split_command
from ..wire import _frames
from ..wire._types import ConnectionState
from ._client import Client, Loop

if TYPE_CHECKING:
    from ._pty import Pty

log = logging.getLogger("beeos.terminal")

MAX_TERMINALS = 8
_ENDING_TIME = 5.0
_ABANDONED_AFTER = 3600.0  # seconds of silence, after which a terminal gives way to a new one


class Shell:
    """Runs `command` on pseudo-terminals, and starts and stops `client` with it.

    A caller that speaks frames gets one for each terminal that it opens, up to 8 at a time. Raw
    input shares one, which starts on connecting, and again at the next input if it has exited.
    They outlive a dropped socket, but not the lease or a refusal by the bridge.
    """

    def __init__(self, client: Client, command: str | Sequence[str]) -> None:
        require_posix()
        self._client, self._loop = client, core_of(client)
        self._command = split_command(command) if isinstance(command, str) else list(command)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._serving = self._heard_raw = self._heard_frames = False
        self._raw = RawTerminal(client, self._command)
        self._terminals: dict[str, Terminal] = {}
        self._ending = threading.Lock()  # held while they end, so that a stop waits for that
        client.on_state(self._on_state)
        self._loop.end_watchers.append(self._end)

    def start(self) -> None:
        """Connect in the background, and serve the command once connected."""
        if not self._serving:
            self._serving = True
            self._client.start()
            self._thread = spawn_loop("pty-input", self._feed)

    def stop(self) -> None:
        """Close the socket, and end the command with all its jobs."""
        self._serving = False
        self._client.stop()
        self._end()
        join(self._thread, 2)

    def __enter__(self) -> Shell:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def _live(self) -> bool:
        return self._serving and self._client.state in ("connected", "reconnecting")

    def _on_state(self, state: ConnectionState) -> None:
        if state == "connected":
            with self._lock:
                if self._live and (self._heard_raw or not self._heard_frames):
                    self._raw.start()

    def _feed(self) -> None:
        while messages := self._loop.take(None):
            for connection, data in messages:
                if frame := _frames.parse_terminal_frame(data):
                    self._route(frame, connection)
                else:
                    self._route_raw(data)

    def _route_raw(self, data: bytes) -> None:
        with self._lock:
            self._heard_raw = True
            is_alone = not any(each.running for each in self._terminals.values())
        if is_alone:  # so it may hold back the socket, and a long paste loses nothing
            self._raw.await_room(PATIENCE)
        with self._lock:
            if self._live:
                self._raw.post(data)

    def _route(self, frame: _frames.Frame, connection: int) -> None:
        with self._lock:
            if not self._live:
                return
            if not (self._heard_frames or self._heard_raw):
                self._raw.close()
            self._heard_frames = True
            terminal = self._terminal(frame.terminal_id)
            refusal = self._make_room(terminal) if frame.kind == "open" else None
            terminal.post(frame, connection, refusal)

    def _terminal(self, terminal_id: str) -> Terminal:
        """Even one that is not open has its own sequence, for the errors that it is sent."""
        if terminal_id not in self._terminals:
            ended = [name for name, each in self._terminals.items() if not each.running]
            for name in ended[:-MAX_TERMINALS]:
                forgotten = self._terminals.pop(name)
                forgotten.close()
                forgotten.join(0)  # its thread ends when it has done its work
            self._terminals[terminal_id] = Terminal(self._loop, terminal_id, self._command)
        return self._terminals[terminal_id]

    def _make_room(self, terminal: Terminal) -> Refusal | None:
        """Gives the reason if this terminal may not open."""
        if terminal.running:
            return "already_open", "resume this terminal instead"
        running = [each for each in self._terminals.values() if each.running]
        if len(running) >= MAX_TERMINALS:
            idlest = min(running, key=lambda each: each.heard_at)
            if steady() - idlest.heard_at < _ABANDONED_AFTER:
                return "too_many", f"{MAX_TERMINALS} terminals are open"
            idlest.close()
        return None

    def _end(self) -> None:
        with self._ending:
            with self._lock:
                ending: list[Terminal | RawTerminal] = [*self._terminals.values(), self._raw]
                self._terminals, self._raw = {}, RawTerminal(self._client, self._command)
            for each in ending:
                each.end()
            deadline = steady() + _ENDING_TIME
            for each in ending:
                each.join(deadline - steady())


MAX_REPLAY = 1 << 20  # characters
_OVERHEAD = 32  # counted for each frame that is kept, so that tiny ones are bounded too

Refusal = Tuple[str, str]  # an error's code and message


class Terminal:
    """One that speaks frames: its process, its sequence, and the output kept for a resume.

    Its frames leave only on the connection that its caller last spoke on. After a reconnect, new
    output would otherwise arrive ahead of the output that the broken connection lost.

    The `pty-input` thread posts the caller's frames, and never waits. The terminal's own callback
    thread obeys them in order, and its `pty` thread brings output. `_lock` guards the sequence, the
    connection and the kept frames. It is held while a frame is queued on the socket, which keeps
    the frames in order.
    """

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

    def post(self, frame: _frames.Frame, connection: int, refusal: Refusal | None) -> None:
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

    def _obey(self, frame: _frames.Frame, connection: int, refusal: Refusal | None) -> None:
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
        frame = _frames.terminal_frame(kind, self._client_id, self._id, sequence, **fields)
        self._loop.send_on(self._connection, self._id, frame)


class RawTerminal:
    """The one terminal for input that is not in frames, for as long as one lease lasts.

    The `pty-input` thread posts input. The terminal's own callback thread starts the process and
    types into it. Any thread may end it. There is no lock: `_pty` is set only by the callback
    thread.
    """

    def __init__(self, client: Client, command: list[str]) -> None:
        self._client, self._command = client, command
        self._pty: Pty | None = None
        self._room = threading.Event()
        self._inbox = CallbackQueue("pty", on_room=self._room.set)
        self._dropping = self._ended = False

    def start(self) -> None:
        self._inbox.post([self._start_process])

    def await_room(self, timeout: float) -> None:
        """Wait for the process to read, unless it was waited for in vain the last time."""
        self._room.clear()
        if self._inbox.full and not (self._dropping or self._ended):
            self._room.wait(timeout)

    def post(self, data: bytes) -> None:
        was_dropping, self._dropping = self._dropping, self._inbox.full
        if not self._dropping:
            self._inbox.post([self._type], data, size=len(data))
        elif not was_dropping:
            log.error("the terminal's command is not reading; dropping raw input until it does")

    def close(self) -> None:
        """Begin to end its process. Later input starts another."""
        self._inbox.post([self._close_process])

    def end(self) -> None:
        """Close it for good, and type nothing that still waits."""
        self._ended = True
        self._close_process()  # here, since the callback thread may be waiting for it to read
        self._room.set()

    def join(self, timeout: float) -> None:
        self._inbox.join(timeout)

    def _type(self, data: bytes) -> None:
        self._start_process()
        if self._pty:
            self._pty.write(data, wait=True)

    def _start_process(self) -> None:
        from ._pty import Pty  # its modules exist only on POSIX

        if self._ended or (self._pty and not self._pty.over):
            return
        self._close_process()
        try:
            self._pty = Pty(self._command, (80, 24), self._on_output, lambda code: None)
        except OSError as error:
            log.error("the terminal's command cannot start: %s", error)
        if self._ended:  # while it was starting
            self._close_process()

    def _close_process(self) -> None:
        if self._pty:
            self._pty.close()

    def _on_output(self, text: str) -> None:
        core_of(self._client).await_short_queue()
        self._client.send(text)
