"""A command, served to whoever Cloud admits to the terminal.

The `pty-input` thread takes input from the socket and posts it to its terminal, which acts on it on
a thread of its own. The socket's callback thread starts the raw terminal. The socket's own thread
ends them all, so that no slow listener keeps them past the lease. Any thread may stop the shell.

`_lock` guards the raw terminal and the table of the others. Nothing waits while it is held.
`_ending` is taken before it.
"""

from __future__ import annotations

import threading
import uuid
from typing import Sequence

from .._net.socket_loop import PATIENCE
from .._runtime.clock import steady
from .._runtime.face import core_of
from .._runtime.platforms import require_posix
from .._runtime.threads import join, spawn_loop
from ..process import split_command
from ..wire import _terminal
from ..wire._types import ConnectionState
from ._client import Client
from ._raw import RawTerminal
from ._terminal import Refusal, Terminal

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
                if frame := _terminal.read(data):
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

    def _route(self, frame: _terminal.Frame, connection: int) -> None:
        terminal_id = frame.terminal_id
        if not terminal_id and frame.kind == "open":
            terminal_id = str(uuid.uuid4())
        with self._lock:
            if not self._live:
                return
            if not (self._heard_frames or self._heard_raw):
                self._raw.close()
            self._heard_frames = True
            terminal = self._terminal(terminal_id)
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
