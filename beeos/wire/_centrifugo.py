"""The client's side of Centrifugo's JSON protocol: frames in, events out, positions kept."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Union

from ..errors import BeeOSError
from . import _answers
from ._json import WRAPPED_DEPTH, as_object, decode_clipped, encode
from ._types import Message

PONG = "{}"
STATE_INVALIDATED = 3014
UNDELIVERABLE = (1009, 3008, 3010)  # close codes: too big, too slow, and insufficient state
_TOKEN_EXPIRED, _UNRECOVERABLE_POSITION = 109, 112
_MAX_CHANNELS = 128  # whose positions are kept


class Connected(NamedTuple):
    ttl: float | None
    ping: float | None
    gap: bool  # publications may have been missed since the last connection


class Closed(NamedTuple):
    reason: str
    code: int | None  # a close code, if the server gave one
    final: bool = False


class Ping(NamedTuple):
    wants_pong: bool


class Published(NamedTuple):
    message: Message


class Unreadable(NamedTuple):
    """Something came that may have been a message."""


class Unsubscribed(NamedTuple):
    channel: str


Event = Union[Connected, Closed, Ping, Published, Unreadable, Unsubscribed]


class Protocol:
    """Lasts across connections, so that each can recover from where the last one ended."""

    def __init__(self) -> None:
        self.positions: dict[str, dict[str, Any]] = {}  # of the recoverable channels
        self.channels: set[str] = set()  # that the last connect subscribed to
        self._pong = self._connected_before = False

    def connect(self, token: str) -> str:
        self._pong = False
        subs = {name: {"recover": True, **position} for name, position in self.positions.items()}
        command = {"token": token, **({"subs": subs} if subs else {})}
        return encode({"id": 1, "connect": command}).decode()

    def read(self, frame: str | bytes) -> Iterator[Event]:
        """A frame holds one JSON object a line."""
        for line in frame.split("\n") if isinstance(frame, str) else frame.split(b"\n"):
            if not line.strip():
                continue
            try:
                reply = decode_clipped(line, WRAPPED_DEPTH)
            except BeeOSError:
                reply = None
            if not isinstance(reply, dict):
                yield Unreadable()
            elif not reply:
                yield Ping(self._pong)
            elif "push" in reply:
                yield from self._push(as_object(reply["push"]))
            elif reply.get("id") == 1:
                yield from self._reply(reply)

    def _reply(self, reply: dict[str, Any]) -> Iterator[Event]:
        if "error" in reply:
            error = as_object(reply["error"])
            if error.get("code") == _UNRECOVERABLE_POSITION:
                self.positions.clear()
            temporary = error.get("temporary") or error.get("code") == _TOKEN_EXPIRED
            reason = f"error {error.get('code')}: {error.get('message')}"
            yield Closed(reason, None, final=not temporary)
            return
        result = as_object(reply.get("connect"))
        subs = {name: as_object(sub) for name, sub in as_object(result.get("subs")).items()}
        recovered = bool(subs) and all(sub.get("recovered") for sub in subs.values())
        gap = self._connected_before and not recovered
        self._connected_before = True
        self._pong = bool(result.get("pong"))
        self.positions, self.channels = {}, set(subs)
        for channel, sub in subs.items():
            self._subscribe(channel, sub)
        ttl = (_number(result.get("ttl")) or 0) if result.get("expires") else None
        yield Connected(ttl, _number(result.get("ping")), gap)
        for channel, sub in subs.items():
            missed = sub.get("publications")
            for publication in missed if isinstance(missed, list) else ():
                yield from self._publication(channel, as_object(publication))

    def _push(self, push: dict[str, Any]) -> Iterator[Event]:
        channel = str(push.get("channel"))
        if "pub" in push:
            yield from self._publication(channel, as_object(push["pub"]))
        elif "subscribe" in push:
            self._subscribe(channel, as_object(push["subscribe"]))
        elif "unsubscribe" in push:
            yield Unsubscribed(channel)
        elif "disconnect" in push:
            fields = as_object(push["disconnect"])
            yield Closed(str(fields.get("reason")), int(_number(fields.get("code")) or 0))

    def _subscribe(self, channel: str, sub: dict[str, Any]) -> None:
        if sub.get("recoverable") and len(self.positions) < _MAX_CHANNELS:
            offset = _number(sub.get("offset")) or 0
            self.positions[channel] = {"epoch": str(sub.get("epoch", "")), "offset": offset}

    def _publication(self, channel: str, publication: dict[str, Any]) -> Iterator[Event]:
        if channel in self.positions and _number(publication.get("offset")):
            self.positions[channel]["offset"] = publication["offset"]
        row = as_object(publication.get("data"))
        if row.get("type") == "message.created":
            data = as_object(row.get("data"))
            row = as_object(data.get("message")) or data
        elif "type" in row:
            return
        try:
            yield Published(_answers.message(row))
        except BeeOSError:
            yield Unreadable()


def _number(value: object) -> float | None:
    return value if isinstance(value, (int, float)) and 0 < value < 2**64 else None
