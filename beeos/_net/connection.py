"""One WebSocket connection that never blocks, used by one thread.

websocket-client does the handshake and the framing. The connection under it comes from the HTTP
adapter, so proxy, CA and client certificate are HTTP's by construction.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
from typing import Any, Iterator

import websocket
from websocket import ABNF

from .._runtime.host import steady
from .._runtime.threads import WatchedEvent
from ..errors import ApiError, LimitError, NetworkError, ProtocolError
from ..wire._routes import split_url
from .adapter import frame_reader, under
from .exchange import Exchange
from .http import Http

_WOULD_BLOCK = (BlockingIOError, socket.timeout, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_MAX_HANDSHAKE = 65_536
_KERNEL_BACKLOG = 65_536


class _NeedMore(Exception):
    """No more bytes for now. The library's frame reader resumes where it stopped."""


class Decoder:
    """Bytes in; whole messages and control frames out, as an opcode and its data."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._next_frame = frame_reader(self._take)  # UTF-8 is checked below
        self._data, self._at = b"", 0
        self._opcode, self._fragments = 0, bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[int, Any]]:
        self._data, self._at = data, 0
        try:
            while True:
                frame = self._next_frame()
                opcode, payload = frame.opcode, frame.data
                is_control = opcode >= ABNF.OPCODE_CLOSE
                is_whole = frame.fin and opcode != ABNF.OPCODE_CONT and not self._opcode
                if not (is_control or is_whole):
                    opcode, payload = self._assemble(opcode, payload, bool(frame.fin))
                if opcode:
                    yield opcode, payload.decode() if opcode == ABNF.OPCODE_TEXT else payload
        except _NeedMore:
            return
        except (websocket.WebSocketException, UnicodeDecodeError) as error:
            raise ProtocolError(f"a malformed WebSocket frame ({type(error).__name__})") from None

    def _assemble(self, opcode: int, payload: Any, last: bool) -> tuple[int, bytes]:
        """Add a fragment. Only a message's first has an opcode. Gives 0 until it is whole."""
        if bool(opcode) == bool(self._opcode):
            raise ProtocolError("WebSocket fragments are out of order")
        self._opcode = self._opcode or opcode
        self._fragments += payload
        if not last:
            return 0, b""
        whole = self._opcode, bytes(self._fragments)
        self._opcode, self._fragments = 0, bytearray()
        return whole

    def _take(self, count: int, frame_length: int) -> bytes:
        # The length is known before its payload is asked for, so nothing large is ever read.
        if frame_length + len(self._fragments) > self._limit:
            raise LimitError(f"a message is over the limit of {self._limit} bytes")
        chunk = self._data[self._at : self._at + count]
        if not chunk:
            raise _NeedMore
        self._at += len(chunk)
        return chunk


class Connection:
    def __init__(self, sock: socket.socket, limit: int) -> None:
        sock.setblocking(False)
        # Else the kernel queues megabytes, which nothing can overtake. Not every system has this.
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_BACKLOG)
        self.socket = sock
        self.unsent = bytearray()
        self.heard_at = self.wrote_at = steady()
        self.close_code: int | None = None
        self._decoder = Decoder(limit)

    def send(self, message: str | bytes) -> None:
        self._frame(message, ABNF.OPCODE_TEXT if isinstance(message, str) else ABNF.OPCODE_BINARY)

    def ping(self) -> None:
        self._frame(b"", ABNF.OPCODE_PING)

    def send_close(self) -> None:
        self._frame((1000).to_bytes(2, "big"), ABNF.OPCODE_CLOSE)

    def flush(self) -> None:
        try:
            while self.unsent and (count := self.socket.send(self.unsent)):  # gevent's may give 0
                del self.unsent[:count]
                self.wrote_at = steady()
        except _WOULD_BLOCK:
            pass
        except OSError:
            self.unsent.clear()  # the next read says why: a close code may still be waiting

    def read(self) -> Iterator[str | bytes]:
        """The messages that have come. Raises NetworkError at the connection's end."""
        try:
            data = self.socket.recv(262_144)  # more than a TLS record, so none is left half read
        except _WOULD_BLOCK:
            return
        except OSError as error:
            raise NetworkError(f"the connection broke: {error}", transient=True) from None
        if not data:
            raise NetworkError("the connection was dropped", transient=True)
        self.heard_at = steady()
        for opcode, payload in self._decoder.feed(data):
            if opcode == ABNF.OPCODE_PING:
                self._frame(payload, ABNF.OPCODE_PONG)
            elif opcode == ABNF.OPCODE_CLOSE:
                self.close_code = int.from_bytes(payload[:2], "big") or 1005
                self._frame(payload[:2], ABNF.OPCODE_CLOSE)
                self.flush()
                said = f"{self.close_code} {payload[2:].decode(errors='replace')!r}"
                raise NetworkError(f"closed with {said}", code=str(self.close_code), transient=True)
            elif opcode != ABNF.OPCODE_PONG:
                yield payload

    def _frame(self, data: str | bytes, opcode: int) -> None:
        if not self.unsent:
            self.wrote_at = steady()
        self.unsent += ABNF.create_frame(data, opcode).format()


class _Handshaking:
    """The socket as the library's handshake sees it: under the exchange, and bounded."""

    def __init__(self, sock: socket.socket, exchange: Exchange) -> None:
        self._sock, self._exchange, self._room = sock, exchange, _MAX_HANDSHAKE
        self.gettimeout, self.close = sock.gettimeout, sock.close

    def send(self, data: bytes) -> int:
        self._sock.settimeout(self._exchange.left())
        self._sock.sendall(data)
        return len(data)

    def recv(self, count: int) -> bytes:
        self._sock.settimeout(self._exchange.left())
        data = self._sock.recv(min(count, self._room))
        self._room -= len(data)
        return data


def dial(
    http: Http, url: str, headers: dict[str, str], stop: WatchedEvent, limit: int
) -> Connection:
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() not in ("ws", "wss") or not rest.isprintable() or " " in rest:
        raise ProtocolError("a socket's URL must be wss:// or ws://, with no spaces")
    origin, target = split_url(f"{scheme.lower().replace('ws', 'http')}://{rest}")
    endpoint = http.endpoint(origin)
    exchange = Exchange(min(http.timeout, 15), http.closing, stop)

    def connect() -> Connection:
        with contextlib.ExitStack() as undo:
            sock = endpoint.open_socket(undo)
            exchange.watch(sock)
            _upgrade(_Handshaking(sock, exchange), f"ws{origin[4:]}{target}", headers)
            connection = Connection(sock, limit)
            undo.pop_all()
            return connection

    try:
        connection: Connection = under(exchange, "dialling", connect)
        return connection
    finally:
        exchange.finish()


def _upgrade(sock: _Handshaking, url: str, headers: dict[str, str]) -> None:
    client: Any = websocket.WebSocket()
    try:
        client.connect(url, socket=sock, header=headers, suppress_origin=True, redirect_limit=0)
        status = client.getstatus()
    except websocket.WebSocketBadStatusException as error:
        status = error.status_code  # its text quotes the whole answer, so that is left behind
    except websocket.WebSocketException as error:
        status = client.getstatus()
        if not status:
            raise ConnectionError(type(error).__name__) from None
    if status != 101:
        raise ApiError(f"the upgrade was answered with {status}", status=status, transient=True)
