"""What every part of the local cloud shares: the lock, the clock, requests and refusals."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
import threading
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import IO, Any, Callable, Dict, Iterable, Mapping, NamedTuple, TypeVar

Json = Dict[str, Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


class World:
    def __init__(self, instance_id: str, clock_offset: float) -> None:
        self.instance_id, self.clock_offset = instance_id, clock_offset
        self.lock = threading.RLock()  # guards all of the local cloud's state
        self.changed = threading.Condition(self.lock)
        self.closed = False
        self.urls: dict[str, str] = {}  # by service

    def now(self) -> float:
        return time.time() + self.clock_offset

    def stamp(self, moment: float | None = None) -> str:
        """With nine fractional digits, as Cloud writes them."""
        when = datetime.fromtimestamp(moment or self.now(), timezone.utc)
        return when.strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str = "", metadata: Any = None) -> None:
        super().__init__(message or code)
        error = {"code": code, "message": message or code}
        self.answer = Answer(
            status, {"error": {**error, "metadata": metadata} if metadata else error}
        )


class Answer(NamedTuple):
    status: int
    body: Any  # JSON, bytes, or None
    headers: Mapping[str, str] = {}
    chunks: Iterable[bytes] | None = None  # streamed instead of a body


@dataclass
class Request:
    """One request as it arrived. `operation` is its id in the route table."""

    service: str
    method: str
    target: str
    headers: Mapping[str, str] = field(repr=False)  # names in lower case
    body: bytes = field(repr=False)
    query: Mapping[str, str] = field(default_factory=dict)
    operation: str = ""
    status: int | None = None
    at: float = field(default_factory=time.monotonic)
    lease: Any = field(default=None, repr=False)
    upload: IO[bytes] | None = field(default=None, repr=False)  # storage reads its own bodies
    hung_up: Callable[[], bool] = field(default=bool, repr=False)

    @property
    def json(self) -> Any:
        try:
            return json.loads(self.body.decode(), parse_constant=_no_constants)
        except (ValueError, RecursionError):
            raise Refusal(400, "invalid_json", "the body is not UTF-8 JSON") from None

    def fields(self, *, optional: str = "", **required: type) -> Json:
        """The body, which must have exactly these fields."""
        return exactly(self.json, optional=optional, **required)


def exactly(value: Any, *, optional: str = "", **required: type) -> Json:
    if not isinstance(value, dict):
        raise Refusal(400, "invalid_argument", "an object is required")
    for name, kind in required.items():
        if name not in value or not isinstance(value[name], kind):
            raise Refusal(400, "invalid_argument", f"{name} must be a {kind.__name__}")
    unknown = value.keys() - required.keys() - set(optional.split())
    if unknown or value.get("schemaVersion", 1) != 1:
        raise Refusal(400, "invalid_argument", f"unknown fields or version: {sorted(unknown)}")
    return value


def found(table: Mapping[str, Any], key: str, what: str) -> Any:
    if key not in table:
        raise Refusal(404, "not_found", f"no such {what}")
    return table[key]


def route(operation: str, line: str, service: str, auth: str) -> Callable[[_Method], _Method]:
    """Mark a method as serving `line`. Each `*` in the path is an id that it receives."""

    def mark(method: _Method) -> _Method:
        vars(method).setdefault("routes", []).append((operation, *line.split(), service, auth))
        return method

    return mark


def signed(operation: str, line: str) -> Callable[[_Method], _Method]:
    return route(operation, line.replace(" /", " /api/v1/"), "gateway", "signed")


def leased(operation: str, line: str) -> Callable[[_Method], _Method]:
    return route(operation, line.replace(" /", " /api/v1/runtime/"), "message", "lease")


def new_id() -> str:
    return str(uuid.uuid4())


def dumps(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def _no_constants(name: str) -> None:
    raise ValueError(name)


def cut(sock: socket.socket) -> None:
    """End a connection without a word, and wake the thread that is reading it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)
    if sys.platform == "win32" and sock.fileno() != -1:
        import ctypes

        ctypes.WinDLL("kernel32").CancelIoEx(ctypes.c_void_p(sock.fileno()), None)
