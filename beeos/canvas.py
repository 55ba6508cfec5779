"""The canvas relay. Payloads are opaque here; Cloud's canvas speaks Yjs."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Callable

from . import backoff, gateway, lease
from ._net import trace
from ._net.caller import ONCE
from ._net.socket_loop import Socket
from ._net.transport import Transport
from ._threads import Listener
from .errors import ProtocolError
from .wire import _frames
from .wire._signing import signed_headers
from .wire._time import unix_seconds

if TYPE_CHECKING:
    from ._net.link import Link

__all__ = ["Client"]


class Client(Socket):
    """Dials on first use. A reconnect can lose payloads: on "connected", send your state again."""

    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        *,
        agent_id: str | None = None,
        reconnect: backoff.BackoffPolicy = backoff.RECONNECT,
    ) -> None:
        super().__init__("canvas", transport, leases, reconnect)
        self._gateway, self._agent_id = gateway.Client(transport), agent_id
        self._frame_listeners: list[Callable[..., object]] = []
        self._text_listeners: list[Callable[..., object]] = []
        self._wanted: dict[str, None] = {}  # ordered sets: what the user has joined,
        self._joined: dict[str, None] = {}  # and what the relay has been told so far

    def on_frame(self, listener: Listener) -> Listener:
        """Call `listener(canvas_id, payload)` for each binary frame."""
        self._frame_listeners.append(listener)
        return listener

    def on_text(self, listener: Listener) -> Listener:
        """Call `listener(text)` for each text frame. Their shapes are unpublished."""
        self._text_listeners.append(listener)
        return listener

    def join(self, canvas_id: str) -> None:
        """Join now, and again after every reconnect."""
        with self._changed:
            self._use(("join", canvas_id), len(_frames.canvas_frame(canvas_id, b"")))
            self._wanted[canvas_id] = None

    def leave(self, canvas_id: str) -> None:
        with self._changed:
            if canvas_id in self._wanted:
                self._use(("leave", canvas_id), len(canvas_id))
                self._wanted.pop(canvas_id, None)

    def send(self, canvas_id: str, payload: bytes) -> None:
        """Queue a payload. Raises LimitError when the queue stays full."""
        frame = _frames.canvas_frame(canvas_id, payload)
        self._use(frame, len(frame))

    def _use(self, item: object, size: int) -> None:
        self._enqueue(item, size)
        if self._thread is None:
            with self._changed:
                if not self._stopped:
                    self.start()

    def _target(self) -> tuple[str, dict[str, str]]:
        token = self._gateway._under(None, self._over, ONCE).tokens.canvas()
        self._secret = token["token"]
        key, now = self._transport._key, self._transport._clock.now()
        if "expiresAt" in token:
            self._renew_within(unix_seconds(token["expiresAt"]) - now)
        url = _frames.canvas_url(token["relayUrl"], self._agent_id, token["token"])
        nonce = str(uuid.uuid4())
        return url, signed_headers(key, "GET", _frames.CANVAS_PATH, b"", now=now, nonce=nonce)

    def _greet(self, link: Link) -> None:
        with self._changed:
            # A canvas whose leave is still queued may have payloads queued before it.
            self._joined = {**(self._joined if self._outbox else {}), **self._wanted}
        for canvas_id in self._joined:
            link.send(_frames.canvas_control("join", canvas_id))
        self._connected()

    def _drop_queue(self) -> None:
        super()._drop_queue()
        self._joined = {}

    def _write(self, link: Link, item: bytes | tuple[str, str]) -> None:
        if isinstance(item, bytes):
            link.send(item)
            return
        kind, canvas_id = item
        if (kind == "join") != (canvas_id in self._joined):
            link.send(_frames.canvas_control(kind, canvas_id))
        if kind == "join":
            self._joined[canvas_id] = None
        else:
            self._joined.pop(canvas_id, None)

    def _receive(self, link: Link, message: str | bytes) -> None:
        if isinstance(message, str):
            trace.frame("canvas", message)
            self._inbox.add(self._text_listeners, len(message), message)
            return
        try:
            self._inbox.add(
                self._frame_listeners, len(message), *_frames.parse_canvas_frame(message)
            )
        except ProtocolError as error:
            self._log.warning("dropping a frame: %s", error)
