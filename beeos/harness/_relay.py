"""The relay: other processes of the same user post through the live harness, over a Unix socket.

A request is one JSON object, ended by the end of the stream, and so is its answer.

`send` and `ask` run in the other process. In the harness, each request has one of the server's
threads until it is answered, and a conversation may have only a share of those. The `upkeep` thread
calls `restore_if_lost`, and the harness's thread calls `close`. `_listening` makes those two take
turns, and `_counting` guards the count of messages.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import tempfile
import threading
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, Callable, Iterator

from .. import chat, errors
from .._net.caller import Scope
from .._net.exchange import Exchange, TimedReader
from .._net.server import Server
from .._runtime import core_of
from .._runtime.host import require_posix
from .._runtime.threads import WatchedEvent
from ..backoff import persistent_for
from ..errors import BeeOSError, ConfigError, LimitError, NetworkError, ProtocolError, StateError
from ..journal import file_ids
from ..wire._json import as_object, decode, encode
from ..wire._types import JsonObject, Message
from . import _settings
from ._setup import Setup

SOCKET_NAME = "relay.sock"

_MAX_REQUEST, _MAX_ANSWER = 1 << 20, 64 << 20
_MAX_ADDRESS = 100  # bytes of a path that every system takes for a socket
_READ_WITHIN, _ANSWER_WITHIN = 2.0, 90.0
_SEND_WITHIN = 15.0  # seconds of retries, well within the time that the asker waits
_MAX_HELD, _MAX_HELD_EACH = 256, 144  # messages, in all and for each conversation
_FEW = 8  # when others have filled the relay, a conversation with fewer still gets in
_THREADS = 2 * _MAX_HELD + 64  # so that `status` finds one however many messages wait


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
    read_request(encode(request))  # refuse here what the harness would refuse
    row: Message = ask(folder, request)
    return row


def ask(folder: Path, request: JsonObject, timeout: float = _ANSWER_WITHIN) -> Any:
    require_posix()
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
            answer = decode(_read(client, timeout, _MAX_ANSWER))
        except (OSError, ProtocolError):
            message = "the harness did not answer"
            if "id" in request:
                message += f"; to be sure of one message, repeat it with the id {request['id']}"
            raise NetworkError(message) from None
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
    def __init__(
        self, setup: Setup, stats: Callable[[], JsonObject], work: Callable[[bool], object]
    ) -> None:
        self._work = work
        self._setup, self._stats, self._stop = setup, stats, WatchedEvent()
        self._path = setup.settings.state_dir / SOCKET_NAME
        self._listening, self._counting = threading.Lock(), threading.Lock()
        self._held: Counter[str] = Counter()  # messages, by conversation

    def restore_if_lost(self) -> None:
        """Listen again if the socket's file was deleted or replaced."""
        with self._listening:
            if file_ids(self._path) != self._bound and not self._stop.is_set():
                before = self._server
                self.listen()
                before.close()

    def close(self) -> None:
        self._stop.set()
        with self._listening:
            if file_ids(self._path) == self._bound:
                self._path.unlink()
            self._server.close()

    def listen(self) -> None:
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
        self._bound = file_ids(self._path)
        self._server = Server("relay", listener, self._serve, _THREADS)

    def _serve(self, client: socket.socket) -> None:
        try:
            data = _read(client, _READ_WITHIN, _MAX_REQUEST + 1)
            if _user_of(client) != os.geteuid():
                raise StateError("the relay serves only the user that the harness runs as")
            request = read_request(data)
            if request["do"] == "status":
                _answer(client, {"result": self._status(request.get("stacks") is True)})
            else:
                _answer(client, {"result": self._send(request)})
        except BeeOSError as error:
            _answer(client, _failure(error))

    def _status(self, with_stacks: bool) -> JsonObject:
        held = core_of(self._setup.lease).valid()
        lease = held and {"epoch": held.runtime_epoch, "expires_at": held.expires_at}
        return {"lease": lease, "stats": self._stats(), "operations": self._work(with_stacks)}

    def _send(self, request: JsonObject) -> Message:
        keeper, conversation = core_of(self._setup.lease), request["conversation"]
        scope = Scope(keeper, self._stop, persistent_for(_SEND_WITHIN), detect_proxies=True)
        with self._counting:
            most = 2 * _MAX_HELD if self._held[conversation] < _FEW else _MAX_HELD
            if self._held[conversation] >= _MAX_HELD_EACH or sum(self._held.values()) >= most:
                raise LimitError("too many messages are waiting in the relay", transient=True)
            self._held[conversation] += 1
        try:
            keeper.wait(2)  # one that has just taken over may still be registering
            client = chat.Client(self._setup.transport, scope)
            return client.send(conversation, {"text": request["text"]}, id=request["id"])
        finally:
            with self._counting:
                self._held -= Counter([conversation])


def _failure(error: BeeOSError) -> JsonObject:
    details = {"status": error.status, "code": error.code, "transient": error.transient}
    # The asker raises it again by name, so give the nearest class that is public.
    kind = next(each for each in type(error).__mro__ if each.__name__ in errors.__all__)
    return {"error": kind.__name__, "message": str(error), "details": details}


def _answer(client: socket.socket, answer: JsonObject) -> None:
    client.settimeout(_READ_WITHIN)
    client.sendall(encode(answer))


def _read(sock: socket.socket, timeout: float, limit: int) -> bytes:
    with TimedReader(sock, Exchange(timeout)).makefile("rb") as file:
        return file.read(limit)


def _user_of(client: socket.socket) -> int:
    """Where the system does not say, the socket's mode has decided."""
    if not hasattr(socket, "SO_PEERCRED"):
        return os.geteuid()
    credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _pid, user, _group = struct.unpack("iII", credentials)
    return int(user)


@contextlib.contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's path must be short, so a long one is reached through a link."""
    if len(os.fsencode(folder / SOCKET_NAME)) <= _MAX_ADDRESS:
        yield str(folder / SOCKET_NAME)
        return
    if not os.access("/tmp", os.W_OK):
        raise OSError("its path is too long for a socket, and /tmp takes no link; shorten the path")
    with tempfile.TemporaryDirectory(dir="/tmp") as near:
        os.symlink(folder, f"{near}/state")
        yield f"{near}/state/{SOCKET_NAME}"
