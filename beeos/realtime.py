"""Realtime chat notifications. They only notify: deliveries and history are the truth."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import TYPE_CHECKING, Callable

from . import backoff, chat, lease
from ._net import socket_loop, trace
from ._net.caller import ONCE
from ._net.clock import steady
from ._net.socket_loop import Refused, Socket
from ._net.transport import Transport
from ._threads import Listener
from .errors import NetworkError
from .wire import _centrifugo
from .wire._frames import is_final_close
from .wire._redact import scrub
from .wire._time import unix_seconds
from .wire._types import Message

if TYPE_CHECKING:
    from ._net.link import Link

__all__ = ["Client"]

_REMEMBERED_IDS, _REMEMBERED_FOR = 2_048, 300.0


class Client(Socket):
    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        *,
        reconnect: backoff.BackoffPolicy = backoff.RECONNECT,
    ) -> None:
        super().__init__("realtime", transport, leases, reconnect)
        self._chat = chat.Client(transport, leases)
        self._protocol = _centrifugo.Protocol()
        self._seen: OrderedDict[str, float] = OrderedDict()
        self._message_listeners: list[Callable[..., object]] = []
        self._gap_listeners: list[Callable[..., object]] = []
        # The harness takes cancels here, ahead of any slow listener.
        self._intercept: Callable[[Message], bool] = lambda message: False
        self._silence = math.inf

    def on_message(self, listener: Listener) -> Listener:
        """Call `listener(message)` once for each new message."""
        self._message_listeners.append(listener)
        return listener

    def on_gap(self, listener: Listener) -> Listener:
        """Call `listener()` after a reconnect that may have missed messages: read the history."""
        self._gap_listeners.append(listener)
        return listener

    def _target(self) -> tuple[str, dict[str, str]]:
        token = self._chat._under(self._leases, self._over, ONCE).realtime_token()
        self._secret = token["token"]
        if "expires_at" in token:
            self._renew_within(unix_seconds(token["expires_at"]) - self._transport._clock.now())
        return token["centrifugo_url"], {}

    def _greet(self, link: Link) -> None:
        self._expect_by = steady() + socket_loop.PATIENCE
        link.send(self._protocol.connect(self._secret))

    def _receive(self, link: Link, message: str | bytes) -> None:
        trace.frame("realtime", message)
        for event in self._protocol.read(message):
            if isinstance(event, _centrifugo.Published):
                if self._is_new(event.message["id"]) and not self._intercept(event.message):
                    self._inbox.add(self._message_listeners, len(message), event.message)
            elif isinstance(event, _centrifugo.Ping):
                if event.wants_pong:
                    link.send(_centrifugo.PONG)
            elif isinstance(event, _centrifugo.Connected):
                self._on_connected(event)
            else:
                reason = scrub(f"Centrifugo said {event.reason}", [self._secret])[:300]
                link.close_code = event.code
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
            self._inbox.add(self._gap_listeners, 0)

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
