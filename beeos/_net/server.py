"""A small HTTP server on one thread, which sleeps until a request comes."""

from __future__ import annotations

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

from .._threads import call_each, join, spawn
from .exchange import Exchange, TimedReader

_PATIENCE = 1.0  # for a whole request, so that one slow client cannot hold up the next for long


class Handler(BaseHTTPRequestHandler):
    timeout = _PATIENCE
    server: Any  # whatever was given to the `Server`

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = TimedReader(self.connection, Exchange(_PATIENCE)).makefile("rb")

    def answer(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_: Any) -> None:
        pass


class Server:
    def __init__(
        self, name: str, listener: socket.socket, handler: type[Handler], context: Any
    ) -> None:
        self._listener, self._handler, self._context = listener, handler, context
        self._closed = threading.Event()
        self._thread = spawn(name, self._accept)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes accept() on Linux,
        self._listener.close()  # as this does elsewhere
        join(self._thread, 2)

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                client, _ = self._listener.accept()
            except OSError:
                self._closed.wait(0.25)  # it fails at once for as long as no descriptor is left
            else:
                call_each([self._serve], client)

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            self._handler(client, ("", 0), self._context)
