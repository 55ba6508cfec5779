"""The authenticated socket to the terminal bridge. Any thread may send or receive."""

from __future__ import annotations

import math
import uuid
from typing import TYPE_CHECKING, Callable

from .. import backoff, gateway, lease
from .._net import trace
from .._net.caller import Scope
from .._net.http import Transport
from .._net.socket_loop import Refused, Socket, SocketLoop
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.threads import call_each
from ..backoff import ONCE
from ..wire import _frames
from ..wire._json import utf8
from ..wire._types import ConnectionState, TerminalFrame

if TYPE_CHECKING:
    from .._net.connection import Connection


class Client(Socket["Loop"]):
    """With no `url`, the gateway is asked for the bridge of `region` before each dial."""

    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        *,
        url: str | None = None,
        region: str | None = None,
        auth_timeout: float = 10.0,
        reconnect: backoff.BackoffPolicy = backoff.RECONNECT,
    ) -> None:
        self._core = Loop(transport, leases, url, region, auth_timeout, reconnect)

    def send(self, data: str | bytes) -> None:
        """Queue output: text as a text frame, bytes as a binary one."""
        if isinstance(data, str):
            encoded = utf8(data)
            self._core.enqueue(encoded.decode(), len(encoded))
        else:
            copied = bytes(data)  # the caller may reuse a bytearray
            self._core.enqueue(copied, len(copied))

    def receive(self, timeout: float | None = None) -> bytes:
        """All the input that has come. Empty after `timeout`, or once the client is stopped."""
        return b"".join(data for _, data in self._core.take(timeout, math.inf))

    def send_frame(self, frame: TerminalFrame) -> None:
        """Queue one frame. Those of one terminal leave in order, and terminals take turns."""
        text = _frames.outbound_frame(frame)
        self._core.enqueue(text.decode(), len(text), lane=frame["terminalId"])

    def receive_frame(self, timeout: float | None = None) -> TerminalFrame | bytes | None:
        """The next frame, or bytes for raw input. None after `timeout`, or once it is stopped.

        It raises ProtocolError for a malformed frame, and LimitError where input was dropped
        because too much was left unread. Either way, the next call goes on after that.
        """
        for _, data in self._core.take(timeout):
            return _frames.inbound_frame(data)
        return None


class Loop(SocketLoop):
    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        url: str | None,
        region: str | None,
        auth_timeout: float,
        reconnect: backoff.BackoffPolicy,
    ) -> None:
        super().__init__("terminal", core_of(transport), core_of(leases), reconnect)
        self._transport, self._region = transport, region
        self._url, self._auth_timeout = url and _frames.terminal_url(url), auth_timeout
        self._connection_number = 0
        self._inbox.has_taker = True  # unlike a canvas, it has no use without its input
        # Told of a lost lease, a refusal or a stop on the socket's thread, ahead of any listener.
        self.end_watchers: list[Callable[[], object]] = []

    def send_on(self, connection_number: int, terminal_id: str, frame: str) -> None:
        """Queue a frame that is dropped unless it can leave on that very connection."""
        if connection_number == self._connection_number and self.state == "connected":
            self.enqueue((connection_number, frame), len(frame), lane=terminal_id)

    def _set_state(self, state: ConnectionState) -> None:
        super()._set_state(state)
        if state in ("disconnected", "failed"):
            call_each(self.end_watchers)

    def _write(self, connection: Connection, item: str | bytes | tuple[int, str]) -> None:
        if not isinstance(item, tuple):
            connection.send(item)
        elif item[0] == self._connection_number:
            connection.send(item[1])

    def _target(self) -> tuple[str, dict[str, str]]:
        bridge = gateway.Client(self._transport, Scope(None, self._lease_over, ONCE)).bridge
        return self._url or _frames.terminal_url(bridge.config(self._region)["url"]), {}

    def _greet(self, connection: Connection) -> None:
        key, now = self._http.key, self._http.clock.now()
        self._expect_by = steady() + self._auth_timeout
        held = self._leases.current()
        self._secret = held.credential
        connection.send(_frames.terminal_auth(key, held, now=now, nonce=str(uuid.uuid4())))

    def _receive(self, connection: Connection, message: str | bytes) -> None:
        if self.state == "connected":
            data = message.encode() if isinstance(message, str) else message
            if data:
                self._keep((self._connection_number, data), len(data))
        elif _frames.is_auth_ok(message):
            self._expect_by = math.inf
            self._connection_number += 1
            self._connected()
        else:
            said = trace.shown(message, [self._secret])[:300]
            raise Refused(f"the bridge refused the auth frame: {said}", code="auth_refused")
