"""Realtime chat notifications: a user's Stop, other agents' requests, and news of the rest.

The `realtime` thread reads the socket, and alone uses the protocol's state and the remembered ids,
so they need no lock. Listeners run in order on a callback thread. The socket is read however far
behind they are, because a Stop must get through, so a message that finds their queue full is lost.

The channel may keep no history, so a new token's connection is brought up before the old one is
left. A `realtime-renewal` thread does that while the old one is read. It shares nothing until it
has ended.
"""

from __future__ import annotations

import contextlib
import logging
import math
import selectors
from collections import OrderedDict
from typing import TYPE_CHECKING, Callable, TypeVar

from . import backoff, chat, lease
from ._net import socket_loop, trace
from ._net.caller import Scope
from ._net.http import Transport
from ._net.queues import MAX_MESSAGE
from ._net.socket_loop import Refused, Socket, SocketLoop
from ._runtime import core_of
from ._runtime.host import steady
from ._runtime.threads import WatchedEvent, blocking, call_each, join, spawn
from .backoff import ONCE
from .errors import BeeOSError, NetworkError
from .wire import _centrifugo
from .wire._frames import is_final_close
from .wire._json import unix_seconds
from .wire._redact import scrub
from .wire._types import ConnectionState, Message, RealtimeToken

if TYPE_CHECKING:
    from ._net.connection import Connection

__all__ = ["Client"]

_REMEMBERED_IDS, _REMEMBERED_FOR = 2_048, 300.0
_REMEMBERED_IN_HANDOVER = 65_536  # both connections bring these
_OVERLAP = 0.5  # seconds for the server to write what it had queued for the old connection alone
_LAST_WORDS = 2.0  # seconds for the old connection to answer our close
_CLEAN_CLOSES = (1000, 1005)  # our code echoed, or none
_GLANCE = 0.05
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
        """Call `listener()` when a reconnect or a slow listener lost messages: read the history."""
        self._core.gap_listeners.append(blocking(listener))
        return listener


class _Successor:
    """A connection with a new token, made in the background and read up to its first answer."""

    def __init__(self, transport: Transport, leases: socket_loop.Leases) -> None:
        self._transport, self._leases = transport, leases
        self._abandoned = WatchedEvent()
        self.protocol = _centrifugo.Protocol()  # asks for no replay: the old connection has it all
        self.events: list[_centrifugo.Event] = []
        self.size = 0  # of the frames that held them
        self.token: RealtimeToken | None = None
        self.connection: Connection | None = None  # set once it is subscribed
        self.problem = ""
        self.thread = spawn("realtime-renewal", self._run)

    def abandon(self) -> None:
        self._abandoned.set()
        join(self.thread, 2)
        if self.connection:
            self.connection.socket.close()

    def _run(self) -> None:
        from ._net.connection import dial

        try:
            scope = Scope(self._leases, self._abandoned, ONCE)
            token = self.token = chat.Client(self._transport, scope).realtime_token()
            url, http = token["centrifugo_url"], core_of(self._transport)
            with contextlib.ExitStack() as undo:
                connection = dial(http, url, {}, self._abandoned, MAX_MESSAGE)
                undo.callback(connection.socket.close)
                self._subscribe(connection, token)
                undo.pop_all()
            self.connection = connection
        except BeeOSError as error:
            self.problem = scrub(str(error), [self.token["token"]] if self.token else [])

    def _subscribe(self, connection: Connection, token: RealtimeToken) -> None:
        deadline = steady() + socket_loop.PATIENCE
        connection.send(self.protocol.connect(token["token"]))
        with selectors.DefaultSelector() as selector:
            selector.register(connection.socket, selectors.EVENT_READ)
            while not self.protocol.channels:
                if self._abandoned.is_set() or steady() > deadline or self.size > MAX_MESSAGE:
                    raise NetworkError("the connect was not answered")
                connection.flush()
                selector.select(_GLANCE)
                for frame in connection.read():
                    trace.frame("realtime", frame)
                    self.size += len(frame)
                    for event in self.protocol.read(frame):
                        _raise_if_deaf(event, self.protocol, token)
                        self.events.append(event)


def _raise_if_deaf(
    event: _centrifugo.Event, protocol: _centrifugo.Protocol, token: RealtimeToken
) -> None:
    """Only the server can subscribe us, and it does so at a connect, so the cure is to dial."""
    (channel,) = token["channels"]
    if isinstance(event, _centrifugo.Closed):
        reason = scrub(f"Centrifugo said {event.reason}", [token["token"]])[:300]
        raise Refused(reason) if event.final else NetworkError(reason, transient=True)
    if isinstance(event, _centrifugo.Connected) and channel not in protocol.channels:
        raise NetworkError("Centrifugo did not subscribe us to our channel", transient=True)
    if isinstance(event, _centrifugo.Unsubscribed) and event.channel == channel:
        raise NetworkError("Centrifugo unsubscribed us from our channel", transient=True)


class _Loop(SocketLoop):
    waits_for_listeners = False
    _token: RealtimeToken  # of the current connection

    def __init__(
        self, transport: Transport, leases: lease.Client, reconnect: backoff.BackoffPolicy
    ) -> None:
        super().__init__("realtime", core_of(transport), core_of(leases), reconnect)
        self._transport = transport
        self._protocol = _centrifugo.Protocol()
        self._seen: OrderedDict[str, float] = OrderedDict()
        self._repeats_until = -math.inf  # until when a new connection may repeat the old one
        self._silence = math.inf
        self._gap_is_queued = False  # cleared by the callback thread, just before it tells of one
        self.message_listeners: list[Callable[..., object]] = []
        self.gap_listeners: list[Callable[..., object]] = []
        # Each may take a message on the socket's thread, ahead of any slow listener.
        self.interceptors: list[Callable[[Message], bool]] = []
        # Since when the interceptors have been shown every message; None while down or deaf.
        self.heard_since: float | None = None
        self.hearing_watchers: list[Callable[[], object]] = []  # told when that changes
        self._last_gap_ended = -math.inf

    def _target(self) -> tuple[str, dict[str, str]]:
        scope = Scope(self._leases, self._lease_over, ONCE)
        token = chat.Client(self._transport, scope).realtime_token()
        self._use(token)
        return token["centrifugo_url"], {}

    def _use(self, token: RealtimeToken) -> None:
        self._token, self._secret, self._renew_at = token, token["token"], math.inf
        if "expires_at" in token:
            self._renew_within(unix_seconds(token["expires_at"]) - self._http.clock.now())

    def _greet(self, connection: Connection) -> None:
        self._expect_by = steady() + socket_loop.PATIENCE
        connection.send(self._protocol.connect(self._secret))

    def _receive(self, connection: Connection, message: str | bytes) -> None:
        trace.frame("realtime", message)
        self._handle(connection, list(self._protocol.read(message)), len(message))

    def _handle(self, connection: Connection, events: list[_centrifugo.Event], size: int) -> None:
        for index, event in enumerate(events):
            try:
                _raise_if_deaf(event, self._protocol, self._token)
            except BeeOSError:
                if isinstance(event, _centrifugo.Closed):
                    connection.close_code = event.code
                if events[index + 1 :]:  # the position has passed what will not be shown
                    self._protocol.positions.clear()
                raise
            if isinstance(event, _centrifugo.Published):
                row = event.message
                if self._is_new(row["id"]) and not any(take(row) for take in self.interceptors):
                    self._offer(row, size // len(events))  # one frame may hold many
            elif isinstance(event, _centrifugo.Ping) and event.wants_pong:
                connection.send(_centrifugo.PONG)
            elif isinstance(event, _centrifugo.Connected):
                self._on_connected(event)
            elif isinstance(event, _centrifugo.Unreadable):
                self._on_gap("a realtime frame could not be read")
        if self.state == "connected":
            self._expect_by = steady() + self._silence
            self._set_hearing(self._last_gap_ended)  # only now, when any replay has been shown

    def _set_state(self, state: ConnectionState) -> None:
        if state != "connected":
            self._set_hearing(None)
        super()._set_state(state)

    def _set_hearing(self, since: float | None) -> None:
        if since != self.heard_since:
            self.heard_since = since
            call_each(self.hearing_watchers.copy())

    def _on_connected(self, event: _centrifugo.Connected) -> None:
        self._silence = event.ping + socket_loop.PATIENCE if event.ping else math.inf
        if event.ttl is not None:
            self._renew_within(event.ttl)
        if self._last_gap_ended == -math.inf:
            self._last_gap_ended = steady()
        self._connected()
        if event.gap:
            self._on_gap("the socket was down")

    def _on_gap(self, cause: str) -> None:
        self._set_hearing(None)
        self._last_gap_ended = steady()
        level = logging.DEBUG if self._gap_is_queued else logging.WARNING
        self._log.log(level, "messages may have been missed because %s", cause)
        self._report_gap()

    def _on_broken(self, connection: Connection, error: Exception) -> None:
        """Forget the position if a replay from it would end the same way, or skip a message."""
        self._set_hearing(None)
        code = connection.close_code
        mishandled = not isinstance(error, (NetworkError, Refused))  # such as a frame too large
        replay_failed = self.state != "connected" and code in _centrifugo.UNDELIVERABLE
        if mishandled or replay_failed or code == _centrifugo.STATE_INVALIDATED:
            self._protocol.positions.clear()

    # Renewing the token. If the old connection breaks on the way, that is a drop like any other.

    def _hand_over(
        self, connection: Connection, selector: selectors.BaseSelector
    ) -> Connection | None:
        delays, level = self._reconnect.delays(), logging.WARNING
        while not self._lease_over.is_set():
            with contextlib.ExitStack() as undo:
                successor = _Successor(self._transport, self._leases)
                undo.callback(successor.abandon)
                while successor.thread.is_alive():
                    if not self._listen(connection, selector, _GLANCE):
                        return None
                if successor.connection and successor.token:
                    if not self._listen(connection, selector, _OVERLAP):
                        return None
                    self._read_to_the_end(connection, selector)
                    self._protocol = successor.protocol
                    self._use(successor.token)
                    self._handle(successor.connection, successor.events, successor.size)
                    undo.pop_all()
                    return successor.connection
            self._log.log(level, "the realtime token is not renewed yet: %s", successor.problem)
            level = logging.DEBUG
            self._listen(connection, selector, next(delays))
        return None

    def _listen(
        self, connection: Connection, selector: selectors.BaseSelector, seconds: float
    ) -> bool:
        """False if the lease is over."""
        self._renew_at = steady() + seconds
        self._repeats_until = self._renew_at + socket_loop.PATIENCE
        self._converse(connection, selector)
        return not self._lease_over.is_set()

    def _read_to_the_end(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        """Only the answer to our own close shows that nothing was cut off."""
        deadline = steady() + _LAST_WORDS
        connection.send_close()
        try:
            while steady() < deadline and not self._lease_over.is_set():
                self._pump(connection, selector, deadline, sending=False)
        except NetworkError:
            if connection.close_code in _CLEAN_CLOSES:
                return
            raise
        raise NetworkError("our close was not answered", code="timeout", transient=True)

    def _offer(self, row: Message, size: int) -> None:
        if not self._callbacks.full:
            self._callbacks.post(self.message_listeners, row, size=size)
            return
        level = logging.DEBUG if self._gap_is_queued else logging.ERROR
        self._log.log(level, "a listener is too slow; dropping messages, such as %r", row["id"])
        self._report_gap()

    def _report_gap(self) -> None:
        """One notice covers all that is lost until the listeners get it."""
        if not self._gap_is_queued:
            self._gap_is_queued = True
            self._callbacks.post([self._tell_of_gap])

    def _tell_of_gap(self) -> None:
        self._gap_is_queued = False
        call_each(self.gap_listeners)

    def _is_final(self, close_code: int | None) -> bool:
        return is_final_close(close_code)

    def _is_new(self, message_id: str) -> bool:
        if steady() - self._seen.get(message_id, -math.inf) < _REMEMBERED_FOR:
            return False
        self._seen[message_id] = steady()
        self._seen.move_to_end(message_id)
        limit = _REMEMBERED_IN_HANDOVER if steady() < self._repeats_until else _REMEMBERED_IDS
        while len(self._seen) > limit:
            self._seen.popitem(last=False)
        return True
