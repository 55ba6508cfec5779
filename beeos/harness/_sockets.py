"""The socket clients of one harness, which a session opens and stops together.

The terminal's and the canvas's are made on first use, by any thread and at any time. The lock
guards the clients and `_stopped`, and is never held while a client stops.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any, TypeVar

from .._net.socket_loop import SocketLoop
from .._runtime.face import Face, core_of

_NAMES = ("realtime", "terminal", "canvas")
_Client = TypeVar("_Client", bound=Face[SocketLoop])


class Sockets:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clients: dict[str, Any] = {}
        self._stopped = False

    def adopt(self, client: _Client) -> _Client:
        """Give the client to use: this one, unless another thread brought its own first."""
        with self._lock:
            chosen: _Client = self._clients.setdefault(core_of(client).name, client)
            too_late = self._stopped and chosen is client
        if too_late:
            core_of(client).stop()  # as if it had been there when the others were stopped
        return chosen

    def reopen(self) -> None:
        with self._lock:
            self._stopped = False
        for loop in self._loops():
            loop.reopen()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        with contextlib.ExitStack() as stops:  # each stops, even if another raises
            for loop in self._loops():
                stops.callback(loop.stop)

    def connected(self) -> dict[str, bool]:
        up = {loop.name for loop in self._loops() if loop.state == "connected"}
        return {name: name in up for name in _NAMES}

    def _loops(self) -> list[SocketLoop]:
        # Without the lock, which `stats()` in a signal handler or a forked child could wait on.
        return [core_of(client) for client in self._clients.copy().values()]
