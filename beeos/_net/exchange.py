"""One request and its answer, with a total deadline and a socket that another thread can cut.

urllib3's timeouts start again with every byte, and closing a socket does not wake its reader. So
our connections shorten the timeout before each read, and tell the exchange which socket they use,
which it shuts down at a stop. Only a name lookup can be ended by neither the deadline nor a stop.

The thread that makes the request calls everything but `_cut`, which runs on whichever thread sets
a stop event. There is no lock: `_cut` only sets a flag and shuts the socket down.
"""

from __future__ import annotations

import contextlib
import io
import socket
import sys
from typing import Any

from .._runtime.host import steady
from .._runtime.threads import WatchedEvent

if sys.platform == "win32":
    from .._runtime import windows

_CONNECT_TIMEOUT = 10.0
_SLACK = 0.1  # seconds by which a deadline may be overrun


class Exchange:
    """Setting any of `stops` cuts it, until `finish`."""

    def __init__(self, timeout: float, *stops: WatchedEvent) -> None:
        self.timeout, self.deadline = timeout, steady() + timeout
        self._stops = stops
        self._socket: Any = None
        self._spare: socket.socket | None = None
        self.stopped = False
        for stop in stops:
            stop.watchers.add(self._cut)
            if stop.is_set():
                self.stopped = True

    def left(self) -> float:
        if self.stopped:
            raise ConnectionAbortedError("interrupted")
        left = self.deadline - steady()
        if left <= 0:
            raise socket.timeout("timed out")
        return left

    def limit(self, sock: socket.socket) -> None:
        """Keep the next wait within the deadline. Setting a timeout costs a thread switch."""
        left, sock = self.left(), getattr(sock, "socket", sock)
        if not 0 <= (sock.gettimeout() or 0) - left < _SLACK:
            sock.settimeout(left)

    def watch(self, sock: Any) -> None:
        self._socket = getattr(sock, "socket", sock)  # pyOpenSSL, and TLS inside TLS, wrap it
        self.left()

    def finish(self) -> None:
        for stop in self._stops:
            stop.watchers.discard(self._cut)
        self._forget_socket()

    def connect(self, host: str, port: int, options: Any, source: Any) -> socket.socket:
        host = host.strip("[]")  # urllib3 keeps them around the IPv6 address of a proxy
        failure = OSError(f"{host} has no address")
        for family, kind, _, _, address in socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM):
            self._forget_socket()
            try:
                with contextlib.ExitStack() as on_failure:
                    sock = on_failure.enter_context(socket.socket(family, kind))
                    self._spare = sock.dup()  # a TLS handshake takes the original away
                    self.watch(self._spare)
                    for option in options or ():
                        sock.setsockopt(*option)
                    if source:
                        sock.bind(source)
                    sock.settimeout(min(self.left(), _CONNECT_TIMEOUT))
                    sock.connect(address)
                    sock.settimeout(self.left())
                    on_failure.pop_all()
                    return sock
            except OSError as error:
                failure = error
        raise failure

    def _cut(self) -> None:
        self.stopped, sock = True, self._socket
        if sock is None:
            return
        with contextlib.suppress(OSError, TypeError):
            # Not SSLSocket.shutdown, which drops its TLS state under the reader's feet.
            socket.socket.shutdown(sock, socket.SHUT_RDWR)
        if sys.platform == "win32":
            windows.wake_waiters(sock)

    def _forget_socket(self) -> None:
        self._socket = None
        if self._spare:
            self._spare.close()


class TimedReader(io.RawIOBase):
    """A socket's reading side, within an exchange's deadline."""

    def __init__(self, sock: socket.socket, exchange: Exchange) -> None:
        self._sock, self._exchange = sock, exchange
        self._file = sock.makefile("rb", buffering=0)  # keeps the socket open while we read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._exchange.limit(self._sock)
        return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)
