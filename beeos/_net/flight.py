"""One exchange on the network, with a total deadline and a socket that can be cut.

urllib3's timeouts start again with every byte, and closing a socket does not wake its reader.
So our connections shorten the timeout before each read and show their socket to the flight.
That takes no thread. A name lookup is the one step that neither can end.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import io
import logging
import socket
import threading
from typing import Any

from urllib3.connection import HTTPConnection

from .clock import steady

_CONNECT_TIMEOUT = 10.0
_SLACK = 0.1  # seconds by which a deadline may be overrun
_local = threading.local()


class Flight:
    """`with flight:` puts this thread's connections under it. Any thread may `cut` it."""

    def __init__(self, timeout: float, stop: threading.Event) -> None:
        self.deadline = steady() + timeout
        self.stop = stop
        self.was_cut = False
        self._socket: Any = None
        self._spare: socket.socket | None = None

    def __enter__(self) -> Flight:
        self._outer, _local.flight = getattr(_local, "flight", None), self
        return self

    def __exit__(self, *_: object) -> None:
        _local.flight = self._outer

    def left(self) -> float:
        if self.was_cut or self.stop.is_set():
            raise ConnectionAbortedError("interrupted")
        left = self.deadline - steady()
        if left <= 0:
            raise socket.timeout("timed out")
        return left

    def limit(self, sock: socket.socket) -> None:
        """Keep the next wait within the deadline. Setting a timeout costs a thread switch."""
        left = self.left()
        if not 0 <= (sock.gettimeout() or 0) - left < _SLACK:
            sock.settimeout(left)

    def watch(self, sock: Any) -> None:
        self._socket = getattr(sock, "socket", sock)  # TLS inside TLS wraps the real one
        self.left()

    def cut(self) -> None:
        self.was_cut = True
        with contextlib.suppress(OSError, TypeError):
            # Not SSLSocket.shutdown, which drops its TLS state under the reader's feet.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def land(self) -> None:
        self._socket = None
        if self._spare:
            self._spare.close()

    def connect(self, host: str, port: int, options: Any) -> socket.socket:
        failure = OSError(f"{host} has no address")
        for family, kind, _, _, address in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM):
            self.land()
            try:
                with contextlib.ExitStack() as on_failure:
                    sock = on_failure.enter_context(socket.socket(family, kind))
                    self._spare = sock.dup()  # a TLS handshake takes the original away
                    self.watch(self._spare)
                    for option in options or ():
                        sock.setsockopt(*option)
                    sock.settimeout(min(self.left(), _CONNECT_TIMEOUT))
                    sock.connect(address)
                    sock.settimeout(self.left())
                    on_failure.pop_all()
                    return sock
            except OSError as error:
                failure = error
        raise failure


class _TimedReader(io.RawIOBase):
    def __init__(self, sock: socket.socket, flight: Flight) -> None:
        self._sock, self._flight = sock, flight
        self._file = sock.makefile("rb", buffering=0)  # keeps the socket open while we read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._flight.limit(self._sock)
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        reader: Any = _TimedReader(sock, _local.flight)
        super().__init__(reader, *args, **kwargs)


class _Connection(HTTPConnection):
    response_class = _TimedResponse
    _gathered: list[bytes] | None = None

    def _new_conn(self) -> socket.socket:
        flight: Flight = _local.flight
        return flight.connect(self._dns_host, self.port, self.socket_options)

    def request(self, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> None:
        """Head and body leave in one write, and so in one packet."""
        gathered = self._gathered = [] if isinstance(body, bytes) else None
        try:
            super().request(method, url, body, *args, **kwargs)
        finally:
            self._gathered = None
        if gathered:
            self.send(b"".join(gathered))

    def send(self, data: Any) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
            return
        if self.sock is None:
            self.connect()
        assert self.sock is not None
        _local.flight.watch(self.sock)
        _local.flight.limit(self.sock)
        super().send(data)


@functools.lru_cache(maxsize=None)
def under_flights(kind: type[Any]) -> type[Any]:
    """A connection class that does what `kind` does (TLS, SOCKS), under the thread's flight."""
    if issubclass(kind, _Connection):
        return kind
    return _Connection if kind is HTTPConnection else type(kind.__name__, (kind, _Connection), {})


def _not_in_flight(record: logging.LogRecord) -> bool:
    return getattr(_local, "flight", None) is None


# urllib3 logs whole URLs, presigned ones too. This silences it for our requests alone.
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(_not_in_flight)
