"""The terminal bridge."""

from __future__ import annotations

import json
from typing import Any

from ._auth import Auth
from ._core import Json, Refusal, Request, exactly, signed
from ._leases import Leases
from ._sockets import Endpoint, Sockets

_AUTHORITY = ("runtimeLeaseCredential", "handlerIdentity", "runtimeEpoch", "leaseId")
_SCREEN = 64 << 20


class Terminal(Endpoint):
    path = "/agent"

    def __init__(self, sockets: Sockets, auth: Auth, leases: Leases) -> None:
        super().__init__(sockets)
        self._auth, self._leases = auth, leases
        self.screen = bytearray()

    @signed("bridgeConfigGet", "GET /bridge/config")
    def config(self, request: Request) -> Json:
        return {"url": self._sockets.url, "region": request.query.get("region", "local")}

    def serve(self, connection: Any) -> None:
        try:
            self._check(json.loads(connection.recv(10)))
        except (Refusal, ValueError) as error:
            connection.send(json.dumps({"type": "auth_error", "message": str(error)}))
            return
        connection.send('{"type":"auth_ok"}')
        self.welcome(connection)
        for data in connection:
            with self._world.changed:
                self.screen += data.encode() if isinstance(data, str) else data
                del self.screen[:-_SCREEN]
                self._world.changed.notify_all()

    def _check(self, frame: Any) -> None:
        texts = ("type", "instance_id", "service", "public_key", "nonce", "signature", *_AUTHORITY)
        exactly(frame, optional="", timestamp=int, **dict.fromkeys(texts, str))
        ours = ("agent_auth", self._world.instance_id, "terminal")
        if (frame["type"], frame["instance_id"], frame["service"]) != ours:
            raise Refusal(403, "forbidden", "the frame is for another instance or service")
        covered = ("service", "public_key", "timestamp", "nonce", *_AUTHORITY)
        message = "|".join(str(frame[name]) for name in covered)
        with self._world.changed:
            key, stamp, nonce = frame["public_key"], frame["timestamp"], frame["nonce"]
            self._auth.check_signature(key, frame["signature"], message, stamp, nonce)
            self._leases.check_authority(frame)
