"""Sends one HTTP request. Every client's calls come through here, on the caller's thread.

There is no lock: each change to the endpoints or to `closing` is one atomic step, so a fork cannot
leave a lock held. After a fork the child gets connections and sender threads of its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Iterable

from .._runtime.forks import Birthplace
from .._runtime.threads import WatchedEvent, call_each, warn_if_on_event_loop
from ..backoff import BackoffPolicy
from ..errors import Cancelled, ConfigError
from ..keys import Key
from ..wire._routes import check_encrypted
from . import trace
from .clock import CloudClock
from .exchange import Exchange
from .response import Response
from .senders import Senders

if TYPE_CHECKING:
    import requests

    from .libraries import Endpoint

OnRetry = Callable[[str, int, float, Exception], object]

_MAX_ORIGINS = 32


class Http:
    """`services` gives each service's origin and path prefix."""

    closing: WatchedEvent
    _endpoints: dict[str, Endpoint]

    def __init__(
        self,
        key: Key,
        services: dict[str, tuple[str, str]],
        session: requests.Session | None,
        timeout: float,
        retry: BackoffPolicy,
        on_retry: OnRetry | None,
        patch_interval: float,
        allow_http: bool,
    ) -> None:
        self._patch_interval, self._allow_http = patch_interval, allow_http
        for origin, _ in services.values():
            self._check(origin)
        self.key, self.services, self._session = key, services, session
        self.timeout, self.retry, self.on_retry = timeout, retry, on_retry
        self.clock = CloudClock()
        self.agent_names: dict[str, str | None] = {}  # by id, once Cloud has answered
        self.observers: list[Callable[[str, object, int, bytes | None], object]] = []
        self._reset()

    @property
    def senders(self) -> Senders:
        """The threads that send what nobody waits for, such as a reply's patches."""
        self._notice_fork()
        return self._senders

    def close(self) -> None:
        """Interrupt the calls in progress. Later calls get a new event and new connections."""
        self._notice_fork()
        closing, self.closing = self.closing, WatchedEvent()
        closing.set()
        endpoints, self._endpoints = self._endpoints, {}
        for endpoint in endpoints.copy().values():
            endpoint.close()

    def endpoint(self, origin: str) -> Endpoint:
        self._notice_fork()
        found = self._endpoints.get(origin)
        if found:
            return found
        self._check(origin)  # Cloud names the sockets' and the files' origins only later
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
        stop: WatchedEvent | None,
        stream: bool = False,
    ) -> Response:
        """One attempt, whatever its status. Only a successful `stream` is left unread."""
        if stop and stop.is_set():
            raise Cancelled(f"{label}: interrupted")
        warn_if_on_event_loop(label)
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(f"the value for {name} must be printable ASCII on one line")
        endpoint = self.endpoint(origin)
        response = received = None
        exchange = Exchange(timeout, self.closing, stop or self.closing)
        try:
            response = Response(
                label, endpoint.send(label, method, target, headers, body, exchange)
            )
            if not (stream and 200 <= response.status < 300):
                received = response.read()
            call_each(self.observers, label, body, response.status, received)
            return response
        finally:
            if response is None:
                exchange.finish()
            if trace.log.isEnabledFor(trace.TRACE):
                status = response.status if response else "nothing"
                trace.exchange(label, f"{method} {origin}{target}", headers, body, status, received)

    def _check(self, origin: str) -> None:
        if not self._allow_http:
            check_encrypted(origin)

    def _notice_fork(self) -> None:
        if self._birthplace.forked:
            self._reset()

    def _reset(self) -> None:
        self._birthplace: Birthplace = Birthplace()
        self.closing = WatchedEvent()
        self._endpoints = {}
        self._senders: Senders = Senders(self._patch_interval)
