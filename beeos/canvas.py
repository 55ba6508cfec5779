"""The canvas relay. Payloads are opaque here; Cloud's canvas speaks Yjs.

Any thread may join, leave or send, and listeners run in order on a callback thread. The socket
loop's lock guards the canvases that the user has joined. Only the `canvas` thread, which owns the
socket, uses the record of what the relay has been told.
"""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Callable, TypeVar

from . import backoff, gateway, lease
from ._net import trace
from ._net.caller import Scope
from ._net.http import Transport
from ._net.socket_loop import Socket, SocketLoop
from ._runtime import core_of
from ._runtime.threads import blocking
from .backoff import ONCE
from .errors import ConfigError, ProtocolError
from .wire import _frames
from .wire._json import unix_seconds
from .wire._signing import signed_headers
from .wire._types import CanvasFrame

if TYPE_CHECKING:
    from ._net.connection import Connection

__all__ = ["Client"]

_OnFrame = TypeVar("_OnFrame", bound=Callable[[str, bytes], object])
_OnText = TypeVar("_OnText", bound=Callable[[str], object])


class Client(Socket["_Loop"]):
    """Dials on first use. A reconnect can lose payloads: on "connected", send your state again."""

    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        *,
        agent_id: str | None = None,
        reconnect: backoff.BackoffPolicy = backoff.RECONNECT,
    ) -> None:
        self._core = _Loop(transport, leases, agent_id, reconnect)

    def on_frame(self, listener: _OnFrame) -> _OnFrame:
        """Call `listener(canvas_id, payload)` for each binary frame."""
        self._core.frame_listeners.append(blocking(listener))
        return listener

    def on_text(self, listener: _OnText) -> _OnText:
        """Call `listener(text)` for each text frame. Their shapes are unpublished."""
        self._core.text_listeners.append(blocking(listener))
        return listener

    def join(self, canvas_id: str) -> None:
        """Join now, and again after every reconnect."""
        self._core.join(canvas_id)

    def leave(self, canvas_id: str) -> None:
        """Leave, after the payloads that are already queued."""
        self._core.leave(canvas_id)

    def send(self, canvas_id: str, payload: bytes) -> None:
        """Queue a copy of a payload. Raises LimitError when the queue stays full."""
        frame = _frames.canvas_frame(canvas_id, payload)
        self._core.send(canvas_id, frame, len(frame))

    def receive(self, timeout: float | None = None) -> CanvasFrame | None:
        """The next binary frame. None after `timeout`, or once the client is stopped.

        It raises LimitError where frames were dropped because too many were left unread, and the
        next call goes on after that. With an `on_frame` listener, frames go there instead.
        """
        if self._core.frame_listeners:
            raise ConfigError("this client's frames go to its on_frame listener instead")
        return next(iter(self._core.take(timeout)), None)


class _Loop(SocketLoop):
    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        agent_id: str | None,
        reconnect: backoff.BackoffPolicy,
    ) -> None:
        super().__init__("canvas", core_of(transport), core_of(leases), reconnect)
        self._transport, self._agent_id = transport, agent_id
        self.frame_listeners: list[Callable[..., object]] = []
        self.text_listeners: list[Callable[..., object]] = []
        self._wanted: dict[str, None] = {}  # ordered sets: what the user has joined,
        self._joined: dict[str, None] = {}  # and what the relay has been told so far

    def reopen(self) -> None:
        super().reopen()
        if self._wanted:
            self.start()

    def join(self, canvas_id: str) -> None:
        with self._changed:
            self.send(canvas_id, ("join", canvas_id), len(_frames.canvas_frame(canvas_id, b"")))
            self._wanted[canvas_id] = None

    def leave(self, canvas_id: str) -> None:
        with self._changed:
            if canvas_id in self._wanted:
                self.send(canvas_id, ("leave", canvas_id), len(canvas_id))
                self._wanted.pop(canvas_id, None)

    def send(self, canvas_id: str, item: object, size: int) -> None:
        self.enqueue(item, size, lane=canvas_id)
        if self._thread is None:
            with self._changed:
                if not self._stopped:
                    self.start()

    def _target(self) -> tuple[str, dict[str, str]]:
        token = gateway.Client(self._transport, Scope(None, self._lease_over, ONCE)).tokens.canvas()
        self._secret = token["token"]
        key, now = self._http.key, self._http.clock.now()
        if "expiresAt" in token:
            self._renew_within(unix_seconds(token["expiresAt"]) - now)
        url = _frames.canvas_url(token["relayUrl"], self._agent_id, token["token"])
        nonce = str(uuid.uuid4())
        return url, signed_headers(key, "GET", _frames.CANVAS_PATH, b"", now=now, nonce=nonce)

    def _greet(self, connection: Connection) -> None:
        with self._changed:
            # A canvas whose leave is still queued may have payloads queued before it.
            still_needed = self._joined if self._outbox else {}
            self._joined = {**still_needed, **self._wanted}
        for canvas_id in self._joined:
            connection.send(_frames.canvas_control("join", canvas_id))
        self._connected()

    def _drop_queue(self) -> None:
        super()._drop_queue()
        self._joined = {}

    def _write(self, connection: Connection, item: bytes | tuple[str, str]) -> None:
        if isinstance(item, bytes):
            connection.send(item)
            return
        kind, canvas_id = item
        if kind == "join" and canvas_id not in self._joined:
            connection.send(_frames.canvas_control("join", canvas_id))
            self._joined[canvas_id] = None
        elif kind == "leave" and canvas_id in self._joined:
            connection.send(_frames.canvas_control("leave", canvas_id))
            del self._joined[canvas_id]

    def _receive(self, connection: Connection, message: str | bytes) -> None:
        if isinstance(message, str):
            trace.frame("canvas", message)
            self._callbacks.post(self.text_listeners, message, size=len(message))
            return
        try:
            canvas_id, payload = _frames.parse_canvas_frame(message)
        except ProtocolError as error:
            self._log.warning("dropping a frame: %s", error)
            return
        if self.frame_listeners:
            self._callbacks.post(self.frame_listeners, canvas_id, payload, size=len(message))
        else:
            self._keep({"canvasId": canvas_id, "payload": payload}, len(message))
