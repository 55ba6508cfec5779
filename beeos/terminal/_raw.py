"""The one terminal for input that is not in frames, for as long as one lease lasts.

The `pty-input` thread posts input. The terminal's own callback thread starts the process and types
into it. Any thread may end it. There is no lock: `_pty` is set only by the callback thread.
"""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING

from .._runtime.callback_queue import CallbackQueue
from .._runtime.face import core_of
from ._client import Client

if TYPE_CHECKING:
    from ._pty import Pty

log = logging.getLogger("beeos.terminal")


class RawTerminal:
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
