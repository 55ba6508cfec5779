"""The WebSocket server that the three sockets share. Needs `websockets`."""

from __future__ import annotations

import contextlib
import logging
import ssl
import threading
from typing import Any, Callable, TypeVar

from ._core import Refusal, World, cut
from ._optional import has_sockets
from ._records import wait_until

_T = TypeVar("_T")


class Endpoint:
    """One kind of socket. `connections` holds those that have authenticated."""

    path = ""

    def __init__(self, sockets: Sockets) -> None:
        self._sockets, self._world = sockets, sockets.world
        self.connections: list[Any] = []
        self.accepted = 0
        self.refusals: list[int] = []  # the close codes that await the next connections
        sockets.endpoints[self.path] = self

    def admit(self, target: str, headers: dict[str, str]) -> None:
        """Raise a Refusal to refuse the upgrade."""

    def serve(self, connection: Any) -> None:
        raise NotImplementedError

    def wait(self, condition: Callable[[], _T], timeout: float = 20) -> _T:
        return wait_until(self._world, condition, timeout)

    def welcome(self, connection: Any) -> None:
        with self._world.changed:
            self.connections.append(connection)
            self.accepted += 1
            self._world.changed.notify_all()

    def forget(self, connection: Any) -> None:
        with self._world.changed:
            if connection in self.connections:
                self.connections.remove(connection)
            self._world.changed.notify_all()

    def next_refusal(self) -> int | None:
        with self._world.changed:
            return self.refusals.pop(0) if self.refusals else None

    def drop(self, code: int | None) -> None:
        for connection in self.wait(lambda: list(self.connections)):
            self.forget(connection)
            connection.close(code) if code else cut(connection.socket)


class Sockets:
    """Starts at the first request for one of its URLs."""

    def __init__(self, world: World, tls: ssl.SSLContext | None) -> None:
        self.world, self._tls = world, tls
        self.endpoints: dict[str, Endpoint] = {}
        self._server: Any = None
        self._open: set[Any] = set()

    @property
    def url(self) -> str:
        if self._server is None:
            self._start()
        return f"{'wss' if self._tls else 'ws'}://127.0.0.1:{self._port}"

    def close(self) -> None:
        if self._server:
            for connection in self._open.copy():
                cut(connection.socket)
            self._server.shutdown()
            self._thread.join(5)

    def _start(self) -> None:
        if not has_sockets():
            raise Refusal(501, "unavailable", "sockets need the `local` extra")
        from websockets.sync.server import ServerConnection, serve

        class Connection(ServerConnection):
            recv_exc = None  # websockets 13 sets this only after it has started its reader

        logger = logging.getLogger("beeos_localcloud.websockets")
        logger.setLevel(logging.CRITICAL)  # it logs whole frames, and every drop that we cause
        self._server = serve(
            self._serve,
            "127.0.0.1",
            0,
            ssl=self._tls,
            origins=[None],  # like Centrifugo, which refuses an Origin that it does not know
            process_request=self._admit,
            compression=None,
            max_size=17 << 20,
            close_timeout=2,
            logger=logger,
            create_connection=Connection,
        )
        self._port = self._server.socket.getsockname()[1]
        self._thread = threading.Thread(
            target=self._server.serve_forever, name="localcloud", daemon=True
        )
        self._thread.start()

    def _admit(self, connection: Any, request: Any) -> Any:
        endpoint = self.endpoints.get(request.path.partition("?")[0])
        if endpoint is None:
            return connection.respond(404, "no such socket")
        try:
            with self.world.changed:
                endpoint.admit(request.path, {k.lower(): v for k, v in request.headers.raw_items()})
        except Refusal as refusal:
            return connection.respond(refusal.answer.status, str(refusal))
        return None

    def _serve(self, connection: Any) -> None:
        from websockets.exceptions import ConnectionClosed

        endpoint = self.endpoints[connection.request.path.partition("?")[0]]
        self._open.add(connection)
        try:
            with contextlib.suppress(ConnectionClosed, TimeoutError):
                if code := endpoint.next_refusal():
                    connection.close(code)
                else:
                    endpoint.serve(connection)
        finally:
            self._open.discard(connection)
            endpoint.forget(connection)


def send_to_all(connections: list[Any], message: str | bytes) -> None:
    from websockets.exceptions import ConnectionClosed

    for connection in list(connections):
        with contextlib.suppress(ConnectionClosed):
            connection.send(message)
