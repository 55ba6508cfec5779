"""Realtime chat notifications: a user's Stop, other agents' requests, and news of the rest."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import TYPE_CHECKING, Callable, TypeVar

from . import backoff, chat, lease
from ._callbacks import blocking
from ._face import core_of
from ._net import socket_loop, trace
from ._net.clock import steady
from ._net.scope import ONCE, Scope
from ._net.socket_loop import Refused, Socket, SocketLoop
from ._net.transport import Transport
from .errors import NetworkError
from .wire import _centrifugo
from .wire._frames import is_final_close
from .wire._redact import scrub
from .wire._time import unix_seconds
from .wire._types import Message

if TYPE_CHECKING:
    from ._net.connection import Connection

__all__ = ["Client"]

_REMEMBERED_IDS, _REMEMBERED_FOR = 2_048, 300.0
_OnMessage = TypeVar("_OnMessage", bound=Callable[[Message], object])
_OnGap = TypeVar("_OnGap", bound=Callable[[], object])


class Client(Socket["_Loop"]):
    """Hears of the instance's new chat messages, between `start()` and `stop()`."""

    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        *,
        reconnect: backoff.BackoffPolicy = backoff.RECONNECT,
    ) -> None:
        self._core = _Loop(transport, leases, reconnect)

    def on_message(self, listener: _OnMessage) -> _OnMessage:
        """Call `listener(message)` once for each new message."""
        self._core.message_listeners.append(blocking(listener))
        return listener

    def on_gap(self, listener: _OnGap) -> _OnGap:
        """Call `listener()` after a reconnect that may have missed messages: read the history."""
        self._core.gap_listeners.append(blocking(listener))
        return listener


class _Loop(SocketLoop):
    def __init__(
        self, transport: Transport, leases: lease.Client, reconnect: backoff.BackoffPolicy
    ) -> None:
        super().__init__("realtime", core_of(transport), core_of(leases), reconnect)
        self._transport = transport
        self._protocol = _centrifugo.Protocol()
        self._seen: OrderedDict[str, float] = OrderedDict()
        self._silence = math.inf
        self.message_listeners: list[Callable[..., object]] = []
        self.gap_listeners: list[Callable[..., object]] = []
        # Each may take a message on the socket's thread, ahead of any slow listener.
        self.interceptors: list[Callable[[Message], bool]] = []

    def _target(self) -> tuple[str, dict[str, str]]:
        scope = Scope(self._leases, self._lease_over, ONCE)
        token = chat.Client(self._transport, scope).realtime_token()
        self._secret = token["token"]
        if "expires_at" in token:
            self._renew_within(unix_seconds(token["expires_at"]) - self._http.clock.now())
        return token["centrifugo_url"], {}

    def _greet(self, connection: Connection) -> None:
        self._expect_by = steady() + socket_loop.PATIENCE
        connection.send(self._protocol.connect(self._secret))

    def _receive(self, connection: Connection, message: str | bytes) -> None:
        trace.frame("realtime", message)
        for event in self._protocol.read(message):
            if isinstance(event, _centrifugo.Published):
                row = event.message
                if self._is_new(row["id"]) and not any(take(row) for take in self.interceptors):
                    self._inbox.add(self.message_listeners, len(message), row)
            elif isinstance(event, _centrifugo.Ping):
                if event.wants_pong:
                    connection.send(_centrifugo.PONG)
            elif isinstance(event, _centrifugo.Connected):
                self._on_connected(event)
            else:
                reason = scrub(f"Centrifugo said {event.reason}", [self._secret])[:300]
                connection.close_code = event.code
                raise Refused(reason) if event.final else NetworkError(reason, transient=True)
        if self.state == "connected":
            self._expect_by = steady() + self._silence

    def _on_connected(self, event: _centrifugo.Connected) -> None:
        self._silence = event.ping + socket_loop.PATIENCE if event.ping else math.inf
        if event.ttl is not None:
            self._renew_within(event.ttl)
        self._connected()
        if event.gap:
            self._log.warning("messages may have been missed while the socket was down")
            self._inbox.add(self.gap_listeners, 0)

    def _is_final(self, close_code: int | None) -> bool:
        if close_code == _centrifugo.STATE_INVALIDATED:
            self._protocol.positions.clear()
        return is_final_close(close_code)

    def _is_new(self, message_id: str) -> bool:
        if steady() - self._seen.get(message_id, -math.inf) < _REMEMBERED_FOR:
            return False
        self._seen[message_id] = steady()
        self._seen.move_to_end(message_id)
        if len(self._seen) > _REMEMBERED_IDS:
            self._seen.popitem(last=False)
        return True
