"""The relay: other processes of the same user post through the live harness, over a Unix socket.

A request is one JSON object, ended by the end of the stream, and so is its answer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import struct
import tempfile
import uuid
from pathlib import Path
from typing import Any, Callable, Iterator

from .. import chat, errors
from .._face import core_of
from .._net.exchange import Exchange, TimedReader
from .._net.scope import PERSISTENT, Scope
from .._net.server import Server
from .._threads import Stop
from ..errors import BeeOSError, ConfigError, LimitError, NetworkError, ProtocolError, StateError
from ..journal._folder import file_ids
from ..wire._json import as_object, decode, encode
from ..wire._types import JsonObject, Message
from . import _settings
from ._parts import Parts

SOCKET_NAME = "relay.sock"

_MAX_REQUEST = 1 << 20
_MAX_ADDRESS = 100  # bytes of a path that every system takes for a socket
_READ_WITHIN, _ANSWER_WITHIN = 2.0, 90.0
_RETRY = dataclasses.replace(PERSISTENT, budget_ms=15_000)


def send(
    conversation_id: str,
    text: str,
    *,
    id: str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    instance_id: str | None = None,
) -> Message:
    """Post a message through the live harness, which needs `relay`. It waits for Cloud.

    The harness is found by the two settings, or else by their variables. With none live, this
    raises StateError at once. Sending the same `id` again makes no second message.
    """
    folder = _settings.folder_of({"state_dir": state_dir, "instance_id": instance_id})
    request = {"do": "send", "conversation": conversation_id, "text": text}
    request["id"] = id or str(uuid.uuid4())
    read_request(encode(request))
    row: Message = ask(folder, request)
    return row


def ask(folder: Path, request: JsonObject, timeout: float = _ANSWER_WITHIN) -> Any:
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(timeout)
        try:
            with _address(folder) as address:
                client.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            message = f"no harness with --relay is live on the state folder {folder}"
            raise StateError(message, code="not_live") from None
        except OSError as error:
            raise StateError(f"the relay in {folder} cannot be reached: {error}") from None
        try:
            client.sendall(encode(request))
            client.shutdown(socket.SHUT_WR)
            answer = decode(_read(client, timeout, 4 * _MAX_REQUEST))
        except (OSError, ProtocolError):
            again = f"; to be sure of one message, repeat it with the id {request.get('id')}"
            raise NetworkError(f"the harness did not answer{again * ('id' in request)}") from None
    if "error" in answer:
        kind = getattr(errors, answer["error"], BeeOSError)
        raise kind(answer["message"], **answer["details"])
    return answer["result"]


def read_request(data: bytes) -> JsonObject:
    if len(data) > _MAX_REQUEST:
        raise LimitError("a message through the relay holds at most 1 MiB")
    request = as_object(decode(data))
    texts = (request.get(name) for name in ("conversation", "text", "id"))
    is_send = request.get("do") == "send" and all(text and isinstance(text, str) for text in texts)
    if not (is_send or request.get("do") == "status"):
        raise ConfigError("a message needs a conversation's id and a text, neither of them empty")
    return request


class Relay:
    def __init__(self, parts: Parts, stats: Callable[[], JsonObject]) -> None:
        self._parts, self._stats, self._stop = parts, stats, Stop()
        self._path = parts.settings.state_dir / SOCKET_NAME
        self._listen()

    def mend(self) -> None:
        """Listen again if the socket's file was deleted or replaced."""
        if file_ids(self._path) != self._bound and not self._stop.is_set():
            before = self._server
            self._listen()
            before.close()

    def close(self) -> None:
        self._stop.set()
        if file_ids(self._path) == self._bound:
            self._path.unlink()
        self._server.close()

    def _listen(self) -> None:
        """The folder is ours, so a socket that is there is one that a dead harness left."""
        listener = socket.socket(socket.AF_UNIX)
        try:
            self._path.unlink(missing_ok=True)
            with _address(self._path.parent) as address:
                listener.bind(address)
            self._path.chmod(0o600)  # nobody can connect before it listens
            listener.listen(128)
        except OSError as error:
            listener.close()
            raise StateError(f"the relay {self._path} cannot be opened: {error}") from None
        self._bound, self._server = file_ids(self._path), Server("relay", listener, self._serve, 8)

    def _serve(self, client: socket.socket) -> None:
        try:
            data = _read(client, _READ_WITHIN, _MAX_REQUEST + 1)
            if _user_of(client) != os.geteuid():
                raise StateError("the relay serves only the user that the harness runs as")
            answer = {"result": self._obey(read_request(data))}
        except BeeOSError as error:
            details = {"status": error.status, "code": error.code, "transient": error.transient}
            kind = next(each for each in type(error).__mro__ if each.__name__ in errors.__all__)
            answer = {"error": kind.__name__, "message": str(error), "details": details}
        client.settimeout(_READ_WITHIN)
        client.sendall(encode(answer))

    def _obey(self, request: JsonObject) -> Any:
        keeper = core_of(self._parts.lease)
        if request["do"] == "status":
            held = keeper.valid()
            lease = held and {"epoch": held.runtime_epoch, "expires_at": held.expires_at}
            return {"lease": lease, "stats": self._stats()}
        keeper.wait(2)  # one that has just taken over may still be registering
        client = chat.Client(self._parts.transport, Scope(keeper, self._stop, _RETRY, wary=True))
        return client.send(request["conversation"], {"text": request["text"]}, id=request["id"])


def _read(sock: socket.socket, timeout: float, limit: int) -> bytes:
    with TimedReader(sock, Exchange(timeout)).makefile("rb") as file:
        return file.read(limit)


def _user_of(client: socket.socket) -> int:
    """Where the system does not say, the socket's mode has decided."""
    if not hasattr(socket, "SO_PEERCRED"):
        return os.geteuid()
    return int(
        struct.unpack("iII", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    )


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's path must be short, so a long one is reached through a link."""
    if len(os.fsencode(folder / SOCKET_NAME)) <= _MAX_ADDRESS:
        yield str(folder / SOCKET_NAME)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as near:
        os.symlink(folder, f"{near}/state")
        yield f"{near}/state/{SOCKET_NAME}"
