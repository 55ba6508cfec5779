"""JSON-RPC with one agent process. Its own thread reads, and any thread may ask."""

from __future__ import annotations

import itertools
import logging
import threading
from functools import partial
from typing import Any, Callable

from beeos import BeeOSError

from .._child import Child
from . import _protocol
from ._protocol import Json, at, text_at

log = logging.getLogger("beeos.acp")

_MAX_UNREAD = 4 << 20  # bytes of one turn's updates, past which the agent has to wait
_MAX_UNSENT = 128 << 20  # bytes of ours, past which the agent counts as dead
_TIME_TO_LEAVE = 2.0


class AgentError(BeeOSError):
    """The agent refused, did not answer, or is gone."""


class Request:
    """A request on its way. A prompt also collects its session's updates until the answer."""

    def __init__(self, method: str, cancelled: threading.Event | None) -> None:
        self._method, self._cancelled = method, cancelled
        self._changed = threading.Condition()  # guards all below
        self._updates: list[Any] = []
        self._size = 0
        self._dropping = False
        self._answer: Json | None = None

    @property
    def is_wanted(self) -> bool:
        return not (self._dropping or (self._cancelled and self._cancelled.is_set()))

    def add(self, update: Any, size: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._size < _MAX_UNREAD or self._dropping)
            if not self._dropping:
                self._updates.append(update)
                self._size += size
                self._changed.notify_all()

    def take(self) -> list[Any]:
        """Wait for updates. There are none once the answer has come, or after `drop`."""
        with self._changed:
            self._changed.wait_for(lambda: self._updates or self._answer or self._dropping)
            updates, self._updates, self._size = self._updates, [], 0
            self._changed.notify_all()
            return updates

    def drop(self) -> None:
        with self._changed:
            self._dropping, self._updates = True, []
            self._changed.notify_all()

    def finish(self, answer: Json) -> None:
        with self._changed:
            self._answer = answer
            self._changed.notify_all()

    def wait(self, timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._answer, timeout))

    def result(self, timeout: float) -> Any:
        if not self.wait(timeout):
            raise AgentError(f"no answer to {self._method} in {timeout:g} s", code="silent")
        error = at(self._answer, "error")
        if error is None:
            return at(self._answer, "result")
        said = text_at(error, "message")[:2_000]
        if at(error, "code") == _protocol.LOGIN_NEEDED:
            said = f"it wants a login; log in with the agent's own command, as this user ({said})"
        raise AgentError(f"{self._method} failed: {said}")


class Connection:
    """`on_end` is called once the process and its jobs are gone."""

    def __init__(self, command: list[str], allow_tools: bool, on_end: Callable[[], object]) -> None:
        try:
            self._child = Child(command, {}, partial(log.info, "the agent's stderr: %s"))
        except OSError as error:
            raise AgentError(f"{command[0]} cannot be run: {error.strerror}") from None
        self._permitted = "allow_once" if allow_tools else "reject_once"
        self._on_end, self._numbers = on_end, itertools.count(1)
        self._stop = threading.Event()
        self._lock = threading.Lock()  # guards the three below
        self._requests: dict[int, Request] = {}
        self._turns: dict[str, Request] = {}  # by session
        self.cause_of_end: str | None = None
        self._thread = threading.Thread(target=self._read, name="beeos-acp-reader", daemon=True)
        self._thread.start()

    def ask(self, method: str, params: Json, cancelled: threading.Event | None = None) -> Request:
        """A request that can be `cancelled` is a turn, and gets its session's updates."""
        request = Request(method, cancelled)
        with self._lock:
            if self.cause_of_end:
                request.finish({"error": {"message": self.cause_of_end}})
                return request
            number = next(self._numbers)
            self._requests[number] = request
            if cancelled:
                self._turns[params["sessionId"]] = request
        self._send({"id": number, "method": method, "params": params})
        return request

    def notify(self, method: str, params: Json) -> None:
        self._send({"method": method, "params": params})

    def close(self) -> None:
        """The end of its input comes first: only the agent can end tools that left its session."""
        with self._lock:
            turns = list(self._turns.values())
        for turn in turns:
            turn.drop()
        self._child.send(b"", last=True)
        self._thread.join(_TIME_TO_LEAVE)
        self._stop.set()
        self._thread.join(5)

    def _send(self, message: Json) -> None:
        self._child.send(_protocol.line_of(message))
        if len(self._child.unsent) > _MAX_UNSENT:
            log.error("the agent does not read its input, so it is ended")
            self._stop.set()

    def _read(self) -> None:
        lines = _protocol.Lines()
        try:
            for data in self._child.output(self._stop):
                for message, size in lines.feed(data or b"\n"):
                    self._receive(message, size)
                if not data:
                    self._child.wait(_TIME_TO_LEAVE)
                    break
        except Exception:
            log.exception("reading from the agent failed")
        status = self._child.end()
        said = "".join(f"\n  {line[:300]}" for line in self._child.errors.last)
        with self._lock:
            self.cause_of_end = f"the agent exited with status {status}{said}"
            requests, self._requests, self._turns = self._requests, {}, {}
        for request in requests.values():
            request.finish({"error": {"message": self.cause_of_end}})
        self._on_end()

    def _receive(self, message: Json, size: int) -> None:
        method, params = message.get("method"), message.get("params")
        # Outside a turn there is none to add to, which drops the history that a load replays.
        turn = self._turns.get(text_at(params, "sessionId"))
        if method is None:
            self._answered(message)
        elif "id" not in message:
            if method == "session/update" and turn:
                turn.add(at(params, "update"), size)
        elif method == "session/request_permission":
            if turn and isinstance(call := at(params, "toolCall"), dict):
                turn.add({**call, "sessionUpdate": "tool_call_update"}, size)
            kind = self._permitted if turn and turn.is_wanted else None
            if kind == "reject_once":
                log.warning("the agent is refused a tool; --allow-tools would grant it")
            self._send({"id": message["id"], "result": _protocol.permission(params, kind)})
        else:
            error = {"code": _protocol.NO_SUCH_METHOD, "message": "Method not found"}
            self._send({"id": message["id"], "error": error})

    def _answered(self, message: Json) -> None:
        with self._lock:
            request = self._requests.pop(message.get("id", 0), None)
            self._turns = {name: turn for name, turn in self._turns.items() if turn is not request}
        if request:
            request.finish(message)
