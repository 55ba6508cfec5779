"""TLS inside the TLS of an https:// proxy, as a socket that need not block.

urllib3 makes the connection, but its wrapper loses bytes when a write would block. So this takes
over the wrapper's TLS state. One thread uses it at a time.
"""

from __future__ import annotations

import contextlib
import ssl
from typing import Any

_RECORD = 16_384


class NestedTlsSocket:
    def __init__(self, wrapper: Any) -> None:
        self.socket, self._tls = wrapper.socket, wrapper.sslobj
        self._incoming, self._outgoing = wrapper.incoming, wrapper.outgoing
        self._unsent = b""  # encrypted
        self._taken = 0  # how many of the caller's bytes those stand for

    def __getattr__(self, name: str) -> Any:
        return getattr(self.socket, name)

    def send(self, data: bytes) -> int:
        """After a write that would block, call again with the same bytes first."""
        if not self._unsent:
            self._taken = self._tls.write(data[:_RECORD])
            self._unsent = self._outgoing.read()
        while self._unsent:
            count = self.socket.send(self._unsent)
            if not count:
                raise BlockingIOError
            self._unsent = self._unsent[count:]
        return self._taken

    def sendall(self, data: bytes) -> None:
        while data:
            data = data[self.send(data) :]

    def recv(self, count: int) -> bytes:
        """Reads every whole record that has come, since no selector would tell of those left."""
        data = b""
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                while len(data) < count and (piece := self._tls.read(count - len(data))):
                    data += piece
                return data
            if data:
                return data
            encrypted = self.socket.recv(_RECORD)
            if not encrypted:
                return b""
            self._incoming.write(encrypted)
