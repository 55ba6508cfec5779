"""One service on one loopback port, on the standard library's HTTP server."""

from __future__ import annotations

import contextlib
import gzip
import selectors
import socket
import ssl
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from ._core import Answer, Request, cut, new_id
from ._faults import Fault
from ._router import Router

_MAX_BODY = 1 << 20


class Server:
    def __init__(self, service: str, router: Router, port: int, tls: ssl.SSLContext | None) -> None:
        self.service, self.router, self._tls = service, router, tls
        self._listener = socket.create_server(("127.0.0.1", port), backlog=512)
        self._address = self._listener.getsockname()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._address[1]}"
        self._connections: dict[threading.Thread, socket.socket] = {}
        self._thread = threading.Thread(target=self._accept, name="localcloud", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The router is already stopping."""
        socket.create_connection(self._address, 5).close()  # wakes accept()
        self._thread.join(5)
        self._listener.close()
        connections = self._connections.copy()
        for connection in connections.values():
            cut(connection)
        for thread in connections:
            thread.join(5)

    def _accept(self) -> None:
        while True:
            connection = self._listener.accept()[0]
            if self.router.stopping.is_set():
                connection.close()
                return
            with contextlib.suppress(OSError):  # the client may have gone already
                if self._tls:
                    connection = self._tls.wrap_socket(connection, True, False)
                thread = threading.Thread(target=self._serve, name="localcloud", daemon=True)
                self._connections[thread] = connection
                thread.start()

    def _serve(self) -> None:
        with self._connections[threading.current_thread()] as connection:
            with contextlib.suppress(OSError):
                _Handler(connection, self._address, self)  # type: ignore[arg-type]
            del self._connections[threading.current_thread()]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 600
    server: Any

    def _handle(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.server.service, self.command, self.path, headers, b"")
        request.query = dict(parse_qsl(self.path.partition("?")[2]))
        request.hung_up = self._hung_up
        length = (
            int(headers["content-length"]) if headers.get("content-length", "").isdecimal() else 0
        )
        if request.service == "storage":
            request.upload, self.close_connection = self.rfile, True  # type: ignore[assignment]
        else:
            request.body = self.rfile.read(length)
        if len(request.body) > _MAX_BODY:
            self._send(Answer(413, b"the body is over 1 MiB"), None)
            return
        answer, fault = self.server.router.serve(request)
        if answer is None or (fault and fault.truncate):
            self.close_connection = True
        if answer:
            self._send(answer, fault)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    def _send(self, answer: Answer, fault: Fault | None) -> None:
        if fault and fault.early_hints:
            self.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>; rel=preload\r\n\r\n")
        if fault and fault.gzip and answer.chunks is None:
            encoded = {**answer.headers, "Content-Encoding": "gzip"}
            answer = Answer(answer.status, gzip.compress(answer.body), encoded)
        headers = {
            "Date": formatdate(self.server.router.world.now(), usegmt=True),
            "X-Request-Id": new_id(),
            **({"Content-Length": len(answer.body)} if answer.chunks is None else {}),
            **({"Connection": "close"} if self.server.service == "storage" else {}),
            **answer.headers,
        }
        chunked = "Content-Length" not in headers
        headers.update({"Transfer-Encoding": "chunked"} if chunked else {})
        lines = [f"HTTP/1.1 {answer.status} -", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        head, body, chunks = "\r\n".join(lines).encode(), answer.body, answer.chunks or ()
        if fault and fault.truncate:
            body += next(iter(chunks), b"")
            self.wfile.write(head + body[: len(body) // 2])
        elif fault and fault.drip:
            for byte in head + body:
                self.wfile.write(bytes([byte]))
                self.server.router.stopping.wait(fault.drip)
        else:
            self.wfile.write(head + body)
            for chunk in chunks:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
            if chunked:
                self.wfile.write(b"0\r\n\r\n")

    def _hung_up(self) -> bool:
        """A client that is waiting for its answer sends nothing but the end of the stream."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            return bool(selector.select(0))

    def log_message(self, *_: Any) -> None:
        pass
