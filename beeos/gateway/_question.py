"""One question to another agent: find it, send once, and poll its task, all within one deadline."""

from __future__ import annotations

import math
import uuid
from typing import Any, Callable

from .._net.caller import Caller
from .._net.scope import ONCE, before_waiting_for_an_agent
from .._runtime.clock import steady
from ..errors import BeeOSError, Cancelled, ConfigError, NetworkError, ProtocolError
from ..wire import _a2a
from ..wire._json import as_object
from ..wire._types import RpcResult

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class Question:
    def __init__(self, caller: Caller, name: str, timeout: float) -> None:
        if not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf):
            raise ConfigError("timeout is a number of seconds above 0")
        self._caller, self._name, self._timeout = caller, name, timeout
        self._stop = caller.stop
        self._began = steady()

    def ask(self, text: str, rpc: Callable[..., RpcResult]) -> str:
        task = self._send(rpc, self._find(), text)
        task_id = task.id
        while task.state != "completed":
            if task.state in _a2a.FAILURES:
                reason = f": {task.text}" if task.text else ""
                message = f"the task of {self._name!r} ended as {task.state}{reason}"
                raise BeeOSError(message, code=_a2a.FAILURES[task.state])
            if not (task_id and task.state):
                raise ProtocolError(f"the answer of {self._name!r} is no task and no message")
            self._pause()
            task = _a2a.task(self._read("a2aTaskGet", task_id))
        return task.text

    def _find(self) -> str:
        found = self._read("a2aDiscover", query={"limit": 100, "query": self._name})
        ids = _a2a.ids_named(self._name, found)
        if not ids:
            raise BeeOSError(f"no agent is named exactly {self._name!r}", code="agent_not_found")
        if len(ids) > 1:
            message = f"{len(ids)} agents are named {self._name!r}; call one by its id with rpc()"
            raise BeeOSError(message, code="agent_ambiguous")
        return ids.pop()

    def _send(self, rpc: Callable[..., RpcResult], agent_id: str, text: str) -> _a2a.Task:
        params = _a2a.send_params(text, str(uuid.uuid4()))
        try:  # Cloud may hold this call until the agent has answered
            sent = rpc(agent_id, "message/send", params, timeout=self._before_waiting())
        except NetworkError:
            self._before_waiting()  # so that a timeout is reported as one
            raise
        answer = as_object(sent["rpc"])
        if not sent["ok"]:
            reason = as_object(answer.get("error")).get("message") or f"status {sent['status']}"
            message = f"the message to {self._name!r} was not accepted: {reason}"
            raise BeeOSError(message, status=sent["status"], code="send_failed")
        return _a2a.task(answer.get("result"))

    def _read(self, operation: str, *ids: str, **options: Any) -> Any:
        """Rides out faults for as long as the question has time."""
        while True:
            timeout = min(self._before_waiting(), self._caller.http.timeout)
            try:
                return self._caller.call(operation, *ids, timeout=timeout, retry=ONCE, **options)
            except BeeOSError as error:
                if not error.transient:
                    raise
                self._pause(error.retry_after or 0)

    def _pause(self, at_least: float = 0) -> None:
        """A tenth of the time so far: a quick answer is seen soon, and a slow one costs little."""
        usual = min(max((steady() - self._began) / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        end = steady() + max(usual, at_least)
        while (rest := end - steady()) > 0:
            self._stop.wait(min(rest, self._before_waiting(), _LONGEST_PAUSE))

    def _before_waiting(self) -> float:
        """Gives the seconds that are left. Raises if there are none, or if the work has stopped."""
        before_waiting_for_an_agent(self._caller.http)
        if self._stop.is_set():
            raise Cancelled(f"stopped while waiting for {self._name!r}")
        left = self._began + self._timeout - steady()
        if left <= 0:
            message = f"timed out: no answer from {self._name!r} within {self._timeout:g} s"
            raise BeeOSError(message, code="timeout")
        return left
