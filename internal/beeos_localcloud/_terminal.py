"""The terminal bridge."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ._auth import Auth
from ._core import Json, Refusal, Request, exactly, signed
from ._leases import Leases
from ._sockets import Endpoint, Sockets, send_to_all

_AUTHORITY = ("runtimeLeaseCredential", "handlerIdentity", "runtimeEpoch", "leaseId")
_SCREEN = 64 << 20
_FIELDS: dict[str, tuple[str, dict[str, type]]] = {
    "terminal.opened": ("columns rows", {"resumed": bool}),
    "terminal.output": ("truncated", {"data": str, "encoding": str}),
    "terminal.exit": ("exitCode", {}),
    "terminal.error": ("", {"code": str, "message": str}),
    "terminal.pong": ("", {}),
}


class TerminalView:
    """The caller's side of one terminal that speaks frames.

    `frames` has all that came. `text` has the output, less what a caller drops by its sequence.
    """

    def __init__(self, endpoint: Endpoint, terminal_id: str) -> None:
        self._endpoint, self._sent = endpoint, 0
        self.id, self.text, self.last_sequence = terminal_id, "", 0
        self.frames: list[Json] = []

    def send(self, kind: str, **fields: Any) -> None:
        """Send `terminal.KIND` once the harness is connected."""
        self._sent += 1
        head = {"type": f"terminal.{kind}", "protocolVersion": 1, "clientId": "local"}
        frame = {**head, "terminalId": self.id, "clientSequence": str(self._sent), **fields}
        send_to_all(
            self._endpoint.wait(lambda: list(self._endpoint.connections)), json.dumps(frame)
        )

    def type(self, keys: str) -> None:
        self.send("input", data=keys, encoding="utf8")

    def resume(self) -> None:
        self.send("resume", lastServerSequence=str(self.last_sequence))

    def receive(self, frame: Json) -> None:
        """A frame that breaks the protocol raises, which costs the harness its connection."""
        optional, required = _FIELDS[frame["type"]]
        head = dict.fromkeys(("type", "clientId", "terminalId", "sequence"), str)
        exactly(frame, optional=optional, protocolVersion=int, **head, **required)
        self.frames.append(frame)
        if int(frame["sequence"]) > self.last_sequence:
            self.last_sequence = int(frame["sequence"])
            self.text += frame.get("data", "")


def _as_frame(data: str | bytes) -> Json | None:
    """None for raw output."""
    with contextlib.suppress(ValueError):
        if isinstance(data, str) and data.startswith("{"):
            frame: Json = json.loads(data)
            return frame if str(frame.get("type")).startswith("terminal.") else None
    return None


class Terminal(Endpoint):
    path = "/agent"

    def __init__(self, sockets: Sockets, auth: Auth, leases: Leases) -> None:
        super().__init__(sockets)
        self._auth, self._leases = auth, leases
        self.screen = bytearray()
        self.views: dict[str, TerminalView] = {}  # by terminal id

    @signed("bridgeConfigGet", "GET /bridge/config")
    def config(self, request: Request) -> Json:
        return {"url": self._sockets.url, "region": request.query.get("region", "local")}

    def view(self, terminal_id: str) -> TerminalView:
        with self._world.changed:
            return self.views.setdefault(terminal_id, TerminalView(self, terminal_id))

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
                if frame := _as_frame(data):
                    if connection not in self.connections:
                        return  # it was dropped, and the caller may have asked to resume since
                    self.view(str(frame.get("terminalId"))).receive(frame)
                else:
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
