"""A command, served to whoever Cloud admits to the terminal."""

from __future__ import annotations

import logging
import os
import threading
import uuid
from typing import TYPE_CHECKING, Sequence

from .._face import core_of
from .._net.clock import steady
from .._threads import join, spawn_loop
from ..errors import ConfigError
from ..process import split_command
from ..wire import _terminal
from ..wire._types import ConnectionState
from ._client import Client
from ._terminal import Terminal

if TYPE_CHECKING:
    from ._pty import Pty

log = logging.getLogger("beeos.terminal")

MAX_TERMINALS = 8
_ABANDONED_AFTER = 3600.0  # seconds of silence, after which a terminal gives way to a new one


class Shell:
    """Runs `command` on pseudo-terminals, and starts and stops `client` with it.

    A caller that speaks frames gets one for each terminal that it opens, up to 8 at a time. Raw
    input shares one, which starts on connecting, and again at the next input if it has exited.
    They outlive a dropped socket, but not the lease.
    """

    def __init__(self, client: Client, command: str | Sequence[str]) -> None:
        if os.name != "posix":
            raise ConfigError("serving a terminal needs a POSIX system")
        self._client, self._loop = client, core_of(client)
        self._command = split_command(command) if isinstance(command, str) else list(command)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # guards all below
        self._serving = self._heard_raw = self._heard_frames = False
        self._pty: Pty | None = None  # for raw input
        self._terminals: dict[str, Terminal] = {}
        client.on_state(self._on_state)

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
            self._raw_pty()
        elif state in ("disconnected", "failed"):
            self._end()

    def _feed(self) -> None:
        while messages := self._loop.take(None):
            for connection, data in messages:
                if frame := _terminal.read(data):
                    with self._lock:
                        if self._live:
                            self._obey(frame, connection)
                else:
                    self._heard_raw = True
                    if pty := self._raw_pty():
                        pty.write(data, wait=True)

    def _raw_pty(self) -> Pty | None:
        from ._pty import Pty  # its modules exist only on POSIX

        with self._lock:
            if self._pty and self._pty.over:
                self._end_raw()
            if self._live and not self._pty and (self._heard_raw or not self._heard_frames):
                try:
                    self._pty = Pty(self._command, (80, 24), self._client.send, lambda code: None)
                except OSError as error:
                    log.error("the terminal's command cannot start: %s", error)
            return self._pty

    def _obey(self, frame: _terminal.Frame, connection: int) -> None:
        self._heard_frames = True
        if not self._heard_raw:
            self._end_raw()
        terminal = self._terminal(frame.terminal_id or str(uuid.uuid4()) * (frame.kind == "open"))
        terminal.attach(frame.client_id, connection, resuming=frame.kind in ("open", "resume"))
        if frame.kind == "malformed":
            terminal.say("error", code="invalid_frame", message=frame.problem)
        elif frame.kind == "open" and frame.size:
            self._open(terminal, frame.size)
        elif terminal.pty is None:
            terminal.say("error", code="unknown_terminal", message="no such terminal is open")
        elif frame.kind == "resume":
            terminal.resume(frame.last_seen)
        elif frame.kind == "ping":
            terminal.say("pong")
        elif frame.kind == "close":
            terminal.pty.close()
        elif frame.size:
            terminal.pty.resize(frame.size)
        elif not terminal.pty.write(frame.data, wait=False):
            terminal.say("error", code="input_dropped", message="the process is not reading")

    def _terminal(self, terminal_id: str) -> Terminal:
        """Even one that is not open has its own sequence, for the errors that it is sent."""
        if terminal_id not in self._terminals:
            ended = [name for name, each in self._terminals.items() if not each.running]
            for name in ended[:-MAX_TERMINALS]:
                del self._terminals[name]
            self._terminals[terminal_id] = Terminal(self._loop, terminal_id)
        return self._terminals[terminal_id]

    def _open(self, terminal: Terminal, size: tuple[int, int]) -> None:
        running = [each for each in self._terminals.values() if each.running]
        idlest = min(running, key=lambda each: each.heard_at, default=terminal)
        full = len(running) >= MAX_TERMINALS
        if terminal.running:
            terminal.say("error", code="already_open", message="resume this terminal instead")
        elif full and steady() - idlest.heard_at < _ABANDONED_AFTER:
            terminal.say("error", code="too_many", message=f"{MAX_TERMINALS} terminals are open")
        else:
            if ending := (idlest if full else terminal).pty:
                ending.close()
            try:
                terminal.open(self._command, size)
            except OSError as error:
                log.error("the terminal's command cannot start: %s", error)
                terminal.say("error", code="cannot_start", message="the command cannot start")

    def _end_raw(self) -> None:
        if self._pty:
            self._pty.close()
            self._pty = None

    def _end(self) -> None:
        with self._lock:
            self._end_raw()
            while self._terminals:
                if pty := self._terminals.popitem()[1].pty:
                    pty.close()
