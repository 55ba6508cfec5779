"""From a request to its answer: routing, authentication, faults and the request log."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
from collections import deque
from typing import Any, Callable, Iterable
from urllib.parse import unquote

from ._auth import Auth
from ._core import Answer, Refusal, Request, World, dumps
from ._faults import Fault
from ._leases import Leases

log = logging.getLogger("beeos_localcloud")

_LOGGED_REQUESTS = 10_000


class Router:
    def __init__(self, world: World, auth: Auth, leases: Leases, parts: Iterable[object]) -> None:
        self.world, self._auth, self._leases = world, auth, leases
        self.stopping = threading.Event()
        self.faults: list[Fault] = []
        self.requests: deque[Request] = deque(maxlen=_LOGGED_REQUESTS)
        self.operations: set[str] = set()
        self._routes: dict[tuple[str, str], list[Any]] = {}
        for part in parts:
            for name, function in vars(type(part)).items():
                for operation, method, path, service, kind in getattr(function, "routes", ()):
                    pattern = re.compile(re.escape(path).replace(r"\*", "([^/]+)"))
                    entry = pattern, operation, kind, getattr(part, name)
                    self._routes.setdefault((service, method), []).append(entry)
                    self.operations.add(operation)

    def serve(self, request: Request) -> tuple[Answer | None, Fault | None]:
        """An answer whose body is bytes, or None to hang up."""
        act = self._match(request)
        with self.world.changed:
            self.requests.append(request)
            fault = next((fault for fault in self.faults if fault.strikes(request)), None)
            if fault:
                self.world.changed.notify_all()
        if fault and fault.delay:
            self.stopping.wait(fault.delay)
        replaced = fault and (fault.drop or fault.status)
        answer = None
        if not (fault and replaced) or fault.after_commit:
            answer = self._answer(request, act)
        if fault and replaced:
            error = {"error": {"code": fault.code, "message": fault.message}}
            body = error if fault.body is None else fault.body
            answer = _encoded(Answer(fault.status, body, fault.headers)) if fault.status else None
        return answer, fault

    def _match(self, request: Request) -> Callable[[], Any]:
        path = request.target.partition("?")[0]
        for pattern, operation, kind, method in self._routes.get(
            (request.service, request.method), ()
        ):
            match = pattern.fullmatch(path)
            if match:
                request.operation = operation
                ids = [unquote(part) for part in match.groups()]
                return lambda: method(self._admitted(request, kind, unquote(path)), *ids)
        return _no_route

    def _admitted(self, request: Request, kind: str, path: str) -> Request:
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        if not re.search(r"\*/\*|/json|/event-stream", request.headers.get("accept", "*/*")):
            raise Refusal(406, "not_acceptable", "Accept allows nothing that this route answers")
        if kind == "signed":
            self._auth.check_request(request.method, path, request.body, request.headers)
        elif kind == "lease":
            request.lease = self._leases.holder(credential if scheme == "Bearer" else None)
        if "%00" in request.target or _holds_nul(request.body):
            raise Refusal(400, "invalid_argument", "U+0000 cannot be stored")
        return request

    def _answer(self, request: Request, act: Callable[[], Any]) -> Answer:
        # Storage moves large bodies, and takes the lock itself where it must.
        with contextlib.nullcontext() if request.service == "storage" else self.world.changed:
            try:
                answer = act()
            except Refusal as refusal:
                answer = refusal.answer
            except (TypeError, ValueError, AttributeError) as error:
                log.debug("refusing %s", request.operation, exc_info=True)
                answer = Refusal(400, "invalid_argument", type(error).__name__).answer
            encoded = _encoded(answer if isinstance(answer, Answer) else Answer(200, answer))
            request.status = encoded.status
            if request.service != "storage":
                self.world.changed.notify_all()
        return encoded


def _holds_nul(json: bytes) -> bool:
    return b"\\u0000" in json.replace(b"\\\\", b"")


def _no_route() -> None:
    raise Refusal(404, "not_found", "no such route on this service")


def _encoded(answer: Answer) -> Answer:
    if answer.body is None or isinstance(answer.body, bytes):
        return answer._replace(body=answer.body or b"")
    headers = {"Content-Type": "application/json", **answer.headers}
    return answer._replace(body=dumps(answer.body), headers=headers)
