"""JSON-RPC with one agent process. Any thread may ask, and none waits to write.

One thread reads for all sessions, so it only routes: an answer to its request, and anything else
to its session's inbox. It never waits for a reply, a worker or Cloud.
"""

from __future__ import annotations

import itertools
import json
import logging
import threading
import time
from collections import deque
from functools import partial
from typing import Any, Callable, Iterator, Mapping

from beeos import BeeOSError

from .._child import Child
from .._escapes import clipped
from . import _protocol
from ._protocol import Json, at, message_in, text_at

log = logging.getLogger("beeos.acp")

MAX_UNREAD = 32 << 20  # bytes of the agent's, for one session
_MAX_UNSENT = 128 << 20  # bytes of ours, past which the agent counts as dead
_TIME_TO_LEAVE = 2.0
_GONE = object()  # the code of the answers that we make up for a process that has ended


class AgentError(BeeOSError):
    """The agent refused, did not answer, or is gone. `code` may be "login", "silent" or "gone"."""


class Request:
    """A request on its way. `on_answer` runs on the reader, so it must not wait."""

    def __init__(self, method: str, on_answer: Callable[[], object] | None) -> None:
        self._method, self._on_answer = method, on_answer
        self._answered = threading.Event()
        self._answer: Json | None = None

    def finish(self, answer: Json) -> None:
        self._answer = answer
        self._answered.set()
        if self._on_answer:
            self._on_answer()

    def wait(self, timeout: float) -> bool:
        """In short steps, since on Windows Ctrl-C ends no wait, and a start can be slow."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0 and not self._answered.is_set():
            self._answered.wait(min(left, 0.2))
        return self._answered.is_set()

    def result(self, timeout: float) -> Any:
        if not self.wait(timeout):
            raise AgentError(f"no answer to {self._method} in {timeout:g} s", code="silent")
        error = at(self._answer, "error")
        if error is None:
            return at(self._answer, "result")
        said, code = clipped(text_at(error, "message"), 2_000), None
        if at(error, "data") is not None:
            said += f" {clipped(json.dumps(at(error, 'data'), ensure_ascii=False), 8_000)}"
        if at(error, "code") == _protocol.LOGIN_NEEDED:
            said = f"it wants a login; log in with the agent's own command, as this user ({said})"
            code = "login"
        elif at(error, "code") is _GONE:
            code = "gone"
        raise AgentError(f"{self._method} failed: {said}", code=code)


class Connection:
    """`on_end` is called once the process and its jobs are gone."""

    def __init__(
        self, command: list[str], variables: Mapping[str, str], on_end: Callable[[], object]
    ) -> None:
        try:
            self._child = Child(command, variables, partial(log.info, "the agent's stderr: %s"))
        except OSError as error:
            raise AgentError(f"{command[0]} cannot be run: {error.strerror}") from None
        self._on_end, self._numbers = on_end, itertools.count(1)
        self._stop = threading.Event()
        self._lock = threading.Lock()  # guards the three below
        self._requests: dict[int, Request] = {}
        self._inboxes: dict[str, Inbox] = {}  # by session
        self.cause_of_end: str | None = None
        self._thread = threading.Thread(target=self._read, name="beeos-acp-reader", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._child.end()
            raise

    def ask(
        self, method: str, params: Json, on_answer: Callable[[], object] | None = None
    ) -> Request:
        request = Request(method, on_answer)
        with self._lock:
            if self.cause_of_end:
                request.finish({"error": {"message": self.cause_of_end, "code": _GONE}})
                return request
            number = next(self._numbers)
            self._requests[number] = request
        self._send({"id": number, "method": method, "params": params})
        return request

    def notify(self, method: str, params: Json) -> None:
        self._send({"method": method, "params": params})

    def respond(self, request: Json, result: Json) -> None:
        self._send({"id": request["id"], "result": result})

    def decline(self, message: Json) -> None:
        """Pass over a message. If it is a request, the agent must not be left waiting."""
        if "id" not in message:
            return
        if message["method"] == _protocol.PERMISSION:
            self.respond(message, _protocol.permission(None, None))
        else:
            self._send({"id": message["id"], **_protocol.NO_SUCH_METHOD})

    def listen(self, session_id: str, inbox: Inbox) -> None:
        """Collect a session's messages from now on."""
        with self._lock:
            self._inboxes[session_id] = inbox

    def stop_listening(self, session_id: str, inbox: Inbox) -> None:
        with self._lock:
            if self._inboxes.get(session_id) is inbox:
                del self._inboxes[session_id]

    def close(self) -> None:
        """The end of its input comes first: only the agent can end tools that left its session."""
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
                for message, line in lines.feed(data or b"\n"):
                    self._route(message, line)
                if not data:
                    self._child.wait(_TIME_TO_LEAVE)
                    break
        except Exception:
            log.exception("reading from the agent failed")
        status = self._child.end()
        said = "".join(f"\n  {clipped(line, 300)}" for line in self._child.errors.last)
        with self._lock:
            self.cause_of_end = f"the agent exited with status {status}{said}"
            requests, self._requests = self._requests, {}
        for request in requests.values():
            request.finish({"error": {"message": self.cause_of_end, "code": _GONE}})
        self._on_end()

    def _route(self, message: Json, line: bytearray) -> None:
        if message.get("method") is None:
            with self._lock:
                request = self._requests.pop(message.get("id", 0), None)
            if request:
                request.finish(message)
            return
        session_id = text_at(message, "params", "sessionId")
        with self._lock:
            inbox = self._inboxes.get(session_id)
        # Nobody listens during a load, which drops the history that it replays.
        if inbox and not inbox.has_overflowed:
            if inbox.add(line):
                return
            if inbox.has_overflowed:  # its listener is held up, so it cannot stop the turn
                self.notify("session/cancel", {"sessionId": session_id})
        self.decline(message)


class Inbox:
    """What the agent has said to one session, and nobody has dealt with yet.

    Messages wait as lines, because parsed ones take several times the memory. `on_line` runs on
    the reader after each is added, so it must not wait. One condition guards the whole inbox.
    """

    def __init__(self, on_line: Callable[[], object]) -> None:
        self._on_line = on_line
        self._changed = threading.Condition()
        self._lines: deque[bytearray] = deque()
        self._size = 0
        self.has_overflowed = False  # it then takes no more, until this is cleared

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    def add(self, line: bytearray) -> bool:
        """False if there is no room."""
        with self._changed:
            if self._size + len(line) > MAX_UNREAD:
                self.has_overflowed = True
            is_taken = not self.has_overflowed
            if is_taken:
                self._lines.append(line)
                self._size += len(line)
            self._changed.notify_all()
        self._on_line()
        return is_taken

    def wake(self) -> None:
        """Have `take` look at its `unless` again."""
        with self._changed:
            self._changed.notify_all()

    def peek(self) -> Iterator[Json]:
        """The messages that wait now, which stay where they are."""
        with self._changed:
            lines = list(self._lines)
        return (message_in(line) or {} for line in lines)

    def take(self, timeout: float | None, unless: Callable[[], object] = bool) -> Json | None:
        """The next message. If there is none, wait for it, unless or until `unless()` is true."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines or unless(), timeout)
            if not self._lines:
                return None
            line = self._lines.popleft()
            self._size -= len(line)
        return message_in(line) or {}
