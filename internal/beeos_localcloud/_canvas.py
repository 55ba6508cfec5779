"""The canvas relay."""

from __future__ import annotations

import json
import secrets
from collections import deque
from typing import Any
from urllib.parse import parse_qs

from ._auth import Auth
from ._core import Json, Refusal, Request, signed
from ._sockets import Endpoint, Sockets, send_to_all


class Canvas(Endpoint):
    path = "/ws/agent"

    def __init__(self, sockets: Sockets, auth: Auth) -> None:
        super().__init__(sockets)
        self._auth = auth
        self.token_ttl = 600
        self._tokens: dict[str, float] = {}  # expiries
        self._members: dict[str, list[Any]] = {}  # by canvas id
        self.drawn: deque[tuple[str, bytes]] = deque(maxlen=100_000)

    def members(self, canvas_id: str) -> list[Any]:
        return [each for each in self._members.get(canvas_id, ()) if each in self.connections]

    def draw(self, canvas_id: str, payload: bytes) -> None:
        name = canvas_id.encode()
        send_to_all(self.wait(lambda: self.members(canvas_id)), bytes([len(name)]) + name + payload)

    @signed("canvasTokenCreate", "POST /canvas/token")
    def token(self, request: Request) -> Json:
        request.fields()
        token = f"canvas-{secrets.token_urlsafe(16)}"
        self._tokens[token] = expiry = int(self._world.now()) + 1 + self.token_ttl
        url = self._sockets.url.replace("ws", "http", 1)
        return {"data": {"token": token, "relay_url": url, "expires_at": expiry}}

    def admit(self, target: str, headers: dict[str, str]) -> None:
        self._auth.check_request("GET", self.path, b"", headers)
        token = parse_qs(target.partition("?")[2]).get("token", [""])[0]
        if self._tokens.get(token, 0) < self._world.now():
            raise Refusal(401, "invalid_token", "the canvas token is unknown or has expired")

    def serve(self, connection: Any) -> None:
        self.welcome(connection)
        for frame in connection:
            with self._world.changed:
                others = self._route(connection, frame)
                self._world.changed.notify_all()
            send_to_all(others, frame)

    def _route(self, connection: Any, frame: str | bytes) -> list[Any]:
        """Who else gets this frame. A payload for a canvas that was not joined is dropped."""
        if isinstance(frame, str):
            control = json.loads(frame)
            others = [each for each in self.members(control["canvasId"]) if each is not connection]
            joined = {"join": [connection], "leave": []}[control["type"]]
            self._members[control["canvasId"]] = others + joined
            return []
        canvas_id = frame[1 : frame[0] + 1].decode()
        members = self.members(canvas_id)
        if connection not in members:
            return []
        self.drawn.append((canvas_id, frame[frame[0] + 1 :]))
        return [each for each in members if each is not connection]
