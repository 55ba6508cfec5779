"""What every HTTP client stands on: a route, its authentication, and the retries it allows."""

from __future__ import annotations

import math
import threading
import uuid
from functools import partial
from typing import Any, Callable, Mapping, Protocol
from urllib.parse import urlencode

from typing_extensions import Self

from .. import backoff
from ..errors import BeeOSError, ConfigError, LeaseLost, NetworkError
from ..wire._json import encode
from ..wire._lease import Lease
from ..wire._redact import secrets_in
from ..wire._routes import ROUTES, Route
from ..wire._signing import signed_headers
from .clock import steady
from .response import Response, api_error
from .transport import OnRetry, Transport

ONCE = backoff.BackoffPolicy(1, 0, 0, 1)
# For writes that work depends on: quick at first, and long enough to ride out a hiccup.
PERSISTENT = backoff.BackoffPolicy(math.inf, 50, 5_000, 2, budget_ms=30_000)


class LeaseSource(Protocol):
    def current(self) -> Lease:
        """The newest snapshot. Raises if this source may not write any more."""


class Pinned:
    """A source that follows one lease through its renewals, and no further."""

    def __init__(self, source: LeaseSource, lease: Lease) -> None:
        self._source, self.lease = source, lease

    def current(self) -> Lease:
        lease = self._source.current()
        if lease != self.lease:
            raise LeaseLost("the lease that this work began under is lost")
        return lease


class Caller:
    def __init__(self, transport: Transport, leases: LeaseSource | None) -> None:
        self._transport = transport
        self._leases = leases
        self._stop: threading.Event | None = None
        self._retry = transport._retry or ONCE

    def _under(
        self,
        leases: LeaseSource | None,
        stop: threading.Event | None,
        retry: backoff.BackoffPolicy | None = None,
    ) -> Self:
        """This client for one piece of work: bound to its lease, and stopped with it."""
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _leases=leases, _stop=stop, _retry=retry or self._retry)
        return bound

    def _source(self) -> LeaseSource:
        if self._leases is None:
            raise ConfigError("this call needs a lease: pass a lease client to the constructor")
        return self._leases

    def _persist(self, step: Callable[[], None]) -> None:
        """Repeat a step that checks for itself whether an earlier try took effect."""
        backoff.retry(
            step,
            self._retry,
            retryable=lambda e: isinstance(e, BeeOSError) and (e.transient or e.status == 401),
            stop=self._stop or self._transport._closing,
        )

    def _call(self, operation: str, *ids: str, **options: Any) -> Any:
        return self._request(ROUTES[operation], *ids, **options).json()

    def _request(
        self,
        route: Route,
        *ids: str,
        body: Any = None,
        build: Callable[[Any], Any] | None = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        retry: backoff.BackoffPolicy | None = None,
        on_retry: OnRetry | None = None,
        stream: bool = False,
    ) -> Response:
        """`body` is JSON or bytes. `build(lease)` makes it anew for each attempt instead."""
        transport, label = self._transport, route.operation
        if route.service not in transport._services:
            raise ConfigError(f"{label} needs the transport's {route.service}_url")
        origin, prefix = transport._services[route.service]
        target = prefix + route.fill(*ids) + _query_string(query)
        given = dict(headers or ())
        names = {name.lower() for name in given}
        if (body is not None or build) and "content-type" not in names:
            given["Content-Type"] = "application/json"
        fixed = body if body is None or isinstance(body, bytes) else encode(body)
        repeatable = route.repeatable or "idempotency-key" in names
        clock = transport._clock

        def attempt(may_sign_again: bool = True) -> Response:
            transport._fence()
            lease = self._source().current() if route.auth == "lease" else None
            data = encode(build(lease)) if build else fixed
            sent, offset, began = dict(given), clock.offset, steady()
            if lease:
                sent["Authorization"] = f"Bearer {lease.credential}"
            elif route.auth == "signed":
                sign = partial(signed_headers, now=clock.now(), nonce=str(uuid.uuid4()))
                sent.update(sign(transport._key, route.method, target, data or b""))
            response = transport._send(
                label,
                route.method,
                origin,
                target,
                sent,
                data,
                timeout=timeout or transport._timeout,
                stop=self._stop,
                stream=stream,
            )
            clock.learn(response.headers.get("Date"), steady() - began)
            if 200 <= response.status < 300:
                return response
            mistimed = route.auth == "signed" and clock.offset != offset
            if mistimed and may_sign_again and response.status in (400, 401, 403):
                return attempt(False)
            raise api_error(label, response, secrets_in(sent), clock.now())

        def retryable(error: Exception) -> bool:
            if not isinstance(error, BeeOSError):
                return False
            # A 401 had no effect, and may only mean that a heartbeat replaced the credential.
            stale = error.status == 401 and route.auth == "lease"
            return stale or (error.transient and repeatable)

        notify = on_retry or transport._on_retry
        return backoff.retry(
            attempt,
            retry or self._retry,
            retryable=retryable,
            on_retry=partial(notify, label) if notify else None,
            stop=self._stop or transport._closing,
        )


def may_pass(error: BeeOSError) -> bool:
    """Whether a write that failed this way could still succeed at a later delivery."""
    return error.transient or error.status == 401 or isinstance(error, NetworkError)


def idempotency(key: str | None = None) -> dict[str, str]:
    return {"Idempotency-Key": key or str(uuid.uuid4())}


def granted(grant: str | None) -> dict[str, str]:
    return {"X-BeeOS-Execution-Grant": grant} if grant else {}


def _query_string(query: Mapping[str, Any] | None) -> str:
    if not query:
        return ""
    pairs = [
        (name, str(value).lower() if isinstance(value, bool) else value)
        for name, value in query.items()
        if value is not None
    ]
    return "?" + urlencode(pairs, doseq=True, errors="replace") if pairs else ""
