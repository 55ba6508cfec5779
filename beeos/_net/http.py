"""The one HTTP path. Any thread may call. After a fork the child gets connections of its own."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Callable, Iterable

from .._threads import Pool, Stop, call_each
from ..backoff import BackoffPolicy
from ..errors import Cancelled, ConfigError
from ..keys import Key
from . import trace
from .clock import CloudClock
from .exchange import Exchange
from .response import Response

if TYPE_CHECKING:
    import requests

    from .libraries import Endpoint

OnRetry = Callable[[str, int, float, Exception], object]

_HEADER_VALUE = re.compile(r"[ -~]*")
_MAX_ORIGINS = 32
_MAX_SENDERS = 256


class Http:
    """`services` gives each service's origin and path prefix."""

    closing: Stop
    _endpoints: dict[str, Endpoint]

    def __init__(
        self,
        key: Key,
        services: dict[str, tuple[str, str]],
        session: requests.Session | None,
        timeout: float,
        retry: BackoffPolicy,
        on_retry: OnRetry | None,
    ) -> None:
        self.key, self.services, self._session = key, services, session
        self.timeout, self.retry, self.on_retry = timeout, retry, on_retry
        self.clock = CloudClock()
        self.observers: list[Callable[[str, object, int, bytes | None], object]] = []
        self._reset()

    @property
    def senders(self) -> Pool:
        """The threads that send what nobody waits for, such as a reply's patches."""
        self._notice_fork()
        return self._senders

    def close(self) -> None:
        self._notice_fork()
        closing, self.closing = self.closing, Stop()
        closing.set()
        endpoints, self._endpoints = self._endpoints, {}
        for endpoint in endpoints.copy().values():
            endpoint.close()

    def endpoint(self, origin: str) -> Endpoint:
        self._notice_fork()
        found = self._endpoints.get(origin)
        if found:
            return found
        from .libraries import Endpoint  # late, so that gevent can still patch before it

        if len(self._endpoints) >= _MAX_ORIGINS:
            self._endpoints = {}  # their pools close once the calls that use them are done
        return self._endpoints.setdefault(origin, Endpoint(origin, self._session))

    def send(
        self,
        label: str,
        method: str,
        origin: str,
        target: str,
        headers: dict[str, str],
        body: bytes | Iterable[bytes] | None,
        *,
        timeout: float,
        stop: Stop | None,
        stream: bool = False,
    ) -> Response:
        """One attempt, whatever its status. Only a successful `stream` is left unread."""
        if stop and stop.is_set():
            raise Cancelled(f"{label}: interrupted")
        for name, value in headers.items():
            if not _HEADER_VALUE.fullmatch(value):
                raise ConfigError(f"the value for {name} must be printable ASCII on one line")
        endpoint, response, got = self.endpoint(origin), None, None
        exchange = Exchange(timeout, self.closing, stop or self.closing)
        try:
            response = Response(
                label, endpoint.send(label, method, target, headers, body, exchange)
            )
            if not (stream and 200 <= response.status < 300):
                got = response.read()
            call_each(self.observers, label, body, response.status, got)
            return response
        finally:
            if response is None:
                exchange.finish()
            if trace.log.isEnabledFor(trace.TRACE):
                status = response.status if response else "nothing"
                trace.exchange(label, f"{method} {origin}{target}", headers, body, status, got)

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._reset()

    def _reset(self) -> None:
        # No lock: each change to these is one atomic step, and a fork cannot leave one held.
        self._pid: int = os.getpid()
        self.closing = Stop()
        self._endpoints = {}
        self._senders: Pool = Pool("sender", _MAX_SENDERS)
