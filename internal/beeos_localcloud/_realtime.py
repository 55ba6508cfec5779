"""The realtime socket: as much of Centrifugo's JSON protocol as a harness meets."""

from __future__ import annotations

import contextlib
import json
import secrets
import threading
from collections import deque
from typing import Any

from ._core import Json, Request, dumps, leased, new_id
from ._leases import Leases
from ._sockets import Endpoint, Sockets, send_to_all


class Realtime(Endpoint):
    path = "/connection/websocket"

    def __init__(self, sockets: Sockets, leases: Leases, history: bool, token_ttl: int) -> None:
        super().__init__(sockets)
        self._leases, self._has_history = leases, history
        self.token_ttl, self.ping = token_ttl, 25
        self.pongs = 0
        self._channel, self._epoch = f"personal:instance:{self._world.instance_id}", new_id()
        self._tokens: dict[str, tuple[Any, float]] = {}  # each with its lease and expiry
        self._history: deque[Json] = deque(maxlen=300)
        self._offset = 0
        self._queues: dict[Any, list[Json]] = {}  # what each connection has yet to be sent
        self._queued = threading.Condition(self._world.lock)  # spares writers every other change

    def publish(self, data: Any) -> None:
        with self._world.changed:
            self._offset += 1
            self._history.append({"data": data, "offset": self._offset})
            for queue in self._queues.values():
                queue.append({"push": {"channel": self._channel, "pub": self._history[-1]}})
            self._queued.notify_all()
            self._world.changed.notify_all()

    @leased("runtimeRealtimeTokenCreate", "POST /realtime/token")
    def token(self, request: Request) -> Json:
        request.fields()
        token, expiry = f"realtime-{secrets.token_urlsafe(16)}", self._world.now() + self.token_ttl
        self._tokens[token] = request.lease, expiry
        return {
            "token": token,
            "centrifugo_url": self._sockets.url + self.path,
            "channels": [self._channel],
            "principal_id": self._world.instance_id,
            "expires_at": int(expiry) + 1,
        }

    def serve(self, connection: Any) -> None:
        command = _parse(connection.recv(10))
        connect = command.get("connect")
        if not (command.get("id") and isinstance(connect, dict)):
            connection.close(3501, "bad request")
            return
        lease, expiry = self._tokens.get(str(connect.get("token")), (None, 0))
        if lease is None:
            connection.close(3500, "invalid token")
            return
        if expiry < self._world.now() or lease is not self._leases.live:
            error = {"code": 109, "message": "token expired"}
            connection.send(json.dumps({"id": command["id"], "error": error}))
            return
        with self._world.changed:
            self._queues[connection] = [{"id": command["id"], "connect": self._accept(connect)}]
            self.welcome(connection)
        pinged = threading.Event()
        writer = threading.Thread(target=self._write, args=(connection, pinged), name="localcloud")
        writer.start()
        try:
            self._read(connection, pinged)
        finally:
            with self._world.changed:
                del self._queues[connection]
                self._queued.notify_all()
            writer.join()

    def _accept(self, connect: Json) -> Json:
        return {
            "client": new_id(),
            "expires": True,
            "ttl": self.token_ttl,
            "ping": self.ping,
            "pong": True,
            "subs": {self._channel: self._subscribe(connect) if self._has_history else {}},
        }

    def _subscribe(self, connect: Json) -> Json:
        sub: Json = {"recoverable": True, "epoch": self._epoch, "offset": self._offset}
        asked = (connect.get("subs") or {}).get(self._channel, {})
        if asked.get("recover"):
            since, sub["was_recovering"] = int(asked.get("offset", 0)), True
            missed = [each for each in self._history if each["offset"] > since]
            if asked.get("epoch") == self._epoch and len(missed) == self._offset - since:
                sub.update(recovered=True, offset=since, publications=missed)
        return {name: value for name, value in sub.items() if value}

    def _read(self, connection: Any, pinged: threading.Event) -> None:
        for frame in connection:
            command = _parse(frame)
            if command == {} and pinged.is_set():
                pinged.clear()
                with self._world.changed:
                    self.pongs += 1
                    self._world.changed.notify_all()
            elif command.get("id"):
                error = {"code": 103, "message": "permission denied"}
                connection.send(json.dumps({"id": command["id"], "error": error}))
            else:
                connection.close(3501, "bad request")

    def _write(self, connection: Any, pinged: threading.Event) -> None:
        while True:
            with self._queued:
                self._queued.wait_for(lambda: self._queues.get(connection, True), self.ping)
                if connection not in self._queues:
                    return
                batch, self._queues[connection] = self._queues[connection], []
            if not batch:
                pinged.set()
            send_to_all([connection], b"\n".join(map(dumps, batch or [{}])).decode())


def _parse(frame: Any) -> Json:
    with contextlib.suppress(ValueError, TypeError):
        return {**json.loads(frame)}
    return {"malformed": True}
