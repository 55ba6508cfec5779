"""The one HTTP path: a prepared request, handed straight to a requests adapter.

That skips `.netrc`, cookies and redirects, none of which may touch a credential.
Any thread may call. After a fork the child gets connections of its own.
"""

from __future__ import annotations

import os
import re
import threading
from typing import Callable, Iterable
from urllib.parse import urlsplit

import requests

from .. import backoff
from ..errors import Cancelled, ConfigError
from ..keys import Key
from ..wire._routes import base_url
from . import trace
from .adapter import Way, way_to
from .clock import CloudClock
from .flight import Flight
from .response import NETWORK_FAILURES, Response, network_error

OnRetry = Callable[[str, int, float, Exception], object]

_HEADER_VALUE = re.compile(r"[ -~]*")
_MAX_ORIGINS = 32


class Transport:
    """Cloud's two URLs, the key and the connections. Every client takes one.

    `session` lends its adapters, proxies, CA bundle and client certificate. `timeout` bounds
    each attempt as a whole. `retry` covers calls that are safe to repeat, and
    `on_retry(operation, attempt, seconds, error)` runs before each wait.
    """

    def __init__(
        self,
        *,
        key: Key,
        gateway_url: str,
        message_url: str | None = None,
        session: requests.Session | None = None,
        timeout: float = 30.0,
        retry: backoff.BackoffPolicy | None = backoff.TRANSIENT,
        on_retry: OnRetry | None = None,
    ) -> None:
        self._key = key
        self._services = {"gateway": _service("gateway_url", gateway_url)}
        if message_url is not None:
            self._services["message"] = _service("message_url", message_url)
        self._session = session or requests.Session()
        self._timeout, self._retry, self._on_retry = timeout, retry, on_retry
        self._clock = CloudClock()
        self._fence: Callable[[], object] = lambda: None  # raises if this thread may not write
        self._reset()

    def _reset(self) -> None:
        # No lock: each change to these is one atomic step, and a fork cannot leave one held.
        self._pid = os.getpid()
        self._closing = threading.Event()
        self._flights: set[Flight] = set()
        self._ways: dict[str, Way] = {}

    def close(self) -> None:
        """End the calls in progress and close the connections. A later call opens new ones."""
        self._after_fork()
        closing, self._closing = self._closing, threading.Event()
        closing.set()
        for flight in self._flights.copy():
            flight.cut()
        ways, self._ways = self._ways, {}
        for way in ways.copy().values():
            way.close()

    def __enter__(self) -> Transport:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        if self._pid != os.getpid():
            self._reset()

    def _interrupt(self, stop: threading.Event) -> None:
        """Set `stop`, and wake the calls that were made with it."""
        stop.set()
        for flight in self._flights.copy():
            if flight.stop is stop:
                flight.cut()

    def _way(self, origin: str) -> Way:
        self._after_fork()
        if origin not in self._ways and len(self._ways) >= _MAX_ORIGINS:
            self._ways = {}  # their pools close once the calls that use them are done
        ways = self._ways
        return ways.get(origin) or ways.setdefault(origin, way_to(origin, self._session))

    def _take_off(self, timeout: float, stop: threading.Event | None) -> Flight:
        flight = Flight(timeout, stop or self._closing)
        self._flights.add(flight)
        return flight

    def _land(self, flight: Flight) -> None:
        flight.land()
        self._flights.discard(flight)

    def _send(
        self,
        label: str,
        method: str,
        origin: str,
        target: str,
        headers: dict[str, str],
        body: bytes | Iterable[bytes] | None,
        *,
        timeout: float,
        stop: threading.Event | None,
        stream: bool = False,
    ) -> Response:
        """One attempt, whatever its status. Only a successful `stream` is left unread."""
        if stop and stop.is_set():
            raise Cancelled(f"{label}: interrupted")
        for name, value in headers.items():
            if not _HEADER_VALUE.fullmatch(value):
                raise ConfigError(f"the value for {name} must be printable ASCII on one line")
        request = requests.PreparedRequest()
        request.method, request.url = method, origin + target
        request.headers = requests.structures.CaseInsensitiveDict(headers)
        request.body = body  # type: ignore[assignment]
        if isinstance(body, bytes):
            request.headers["Content-Length"] = str(len(body))
        way = self._way(origin)
        flight = self._take_off(timeout, stop)
        response = None
        try:
            response = self._fly(label, way, request, flight, timeout)
            if not (stream and 200 <= response.status < 300):
                response.read()
            return response
        finally:
            if response is None:
                self._land(flight)
            if trace.log.isEnabledFor(trace.TRACE):
                status, got = (response.status, response._body) if response else ("nothing", None)
                trace.exchange(label, f"{method} {request.url}", headers, body, status, got)

    def _fly(
        self,
        label: str,
        way: Way,
        request: requests.PreparedRequest,
        flight: Flight,
        timeout: float,
    ) -> Response:
        try:
            with flight:
                answer = way.adapter.send(
                    request,
                    stream=True,
                    timeout=timeout,
                    verify=way.verify,
                    cert=way.cert,
                    proxies=way.proxies,
                )
            return Response(label, answer.raw, flight, lambda: self._land(flight))
        except NETWORK_FAILURES as error:
            failure = network_error(label, error, flight)
        raise failure


def _service(name: str, url: str) -> tuple[str, str]:
    """The origin and the path prefix."""
    try:
        parts = urlsplit(base_url(url))
    except ConfigError as error:
        raise ConfigError(f"{name} {error}") from None
    return f"{parts.scheme}://{parts.netloc}", parts.path
