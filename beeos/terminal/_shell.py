"""A command, served to whoever Cloud admits to the terminal."""

from __future__ import annotations

import logging
import os
import threading
from typing import TYPE_CHECKING, Sequence

from .._process import split_command
from .._threads import join, spawn
from ..errors import ConfigError
from ..wire._types import ConnectionState
from ._client import Client

if TYPE_CHECKING:
    from ._pty import Pty

log = logging.getLogger("beeos.terminal")


class Shell:
    """Runs `command` on a pseudo-terminal, and starts and stops `client` with it.

    The command starts on connecting, and again at the next input if it has exited. It outlives
    a dropped socket, but not the lease.
    """

    def __init__(self, client: Client, command: str | Sequence[str]) -> None:
        if os.name != "posix":
            raise ConfigError("serving a terminal needs a POSIX system")
        self._client = client
        self._command = split_command(command) if isinstance(command, str) else list(command)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()  # guards the two below
        self._serving = False
        self._pty: Pty | None = None
        client.on_state(self._on_state)

    def start(self) -> None:
        """Connect in the background, and serve the command once connected."""
        if not self._serving:
            self._serving = True
            self._client.start()
            self._thread = spawn("pty-input", self._feed)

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

    def _on_state(self, state: ConnectionState) -> None:
        if state == "connected":
            self._running()
        elif state in ("disconnected", "failed"):
            self._end()

    def _feed(self) -> None:
        while data := self._client.receive():
            pty = self._running()
            if pty:
                pty.write(data)

    def _running(self) -> Pty | None:
        from ._pty import Pty  # its modules exist only on POSIX

        with self._lock:
            if self._pty and self._pty.over:
                self._pty.close()
                self._pty = None
            if (
                self._serving
                and not self._pty
                and self._client.state in ("connected", "reconnecting")
            ):
                try:
                    self._pty = Pty(self._command, self._client.send)
                except OSError as error:
                    log.error("the terminal's command cannot start: %s", error)
            return self._pty

    def _end(self) -> None:
        with self._lock:
            if self._pty:
                self._pty.close()
                self._pty = None
