"""Serving a listening socket, on a few threads that sleep until a client comes.

One thread accepts, and a pool serves. There is no lock: the semaphore `_free` counts how many more
clients may be accepted. Any thread may close the server.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from functools import partial
from typing import Callable

from .._runtime.host import undone_in_children
from .._runtime.threads import Pool, join, spawn_loop

_PAUSE = 0.25


class Server:
    """`serve(client)` runs for up to `size` clients at once. The rest wait in the backlog."""

    def __init__(
        self,
        name: str,
        listener: socket.socket,
        serve: Callable[[socket.socket], object],
        size: int,
    ) -> None:
        self._listener, self._serve = listener, serve
        self._pool, self._free = Pool(name, size), threading.Semaphore(size)
        self._closed, self._open = threading.Event(), contextlib.ExitStack()
        self._open.enter_context(undone_in_children(listener.close))
        self._thread = spawn_loop(name, self._accept)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes accept() on Linux,
        self._open.close()  # as closing does elsewhere
        join(self._thread, 2)
        self._pool.join(2)

    def _accept(self) -> None:
        while not self._closed.is_set():
            if not self._free.acquire(timeout=_PAUSE):
                continue
            try:
                client, _ = self._listener.accept()
                self._pool.submit(partial(self._serve_one, client))
            except OSError:
                self._free.release()
                self._closed.wait(_PAUSE)  # out of descriptors, accept() would fail in a tight loop

    def _serve_one(self, client: socket.socket) -> None:
        try:
            with client, contextlib.suppress(OSError):
                self._serve(client)
        finally:
            self._free.release()
