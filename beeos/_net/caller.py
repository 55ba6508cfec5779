"""What every HTTP client stands on: a route, its authentication, and the retries it allows.

A `Scope` says what a client's calls run under: a lease, the event that stops them, and their
retries. A client that belongs to one operation is judged by its scope alone, on any thread. A
shared one, such as `harness.chat`, is also judged by the operation whose handler calls it, which
one context variable names.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import threading
import uuid
from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Protocol, TypeVar
from urllib.parse import urlencode

from .. import backoff
from .._runtime import Face, core_of
from .._runtime.host import steady
from .._runtime.threads import WatchedEvent, call_user_code
from ..backoff import BackoffPolicy
from ..errors import BeeOSError, ConfigError, LeaseLost, NetworkError
from ..wire._answers import Lease
from ..wire._assumed import LEASE_REFUSED, is_clouds_answer, is_clouds_refusal, is_page
from ..wire._json import encode, storable
from ..wire._redact import secrets_in
from ..wire._routes import ROUTES, Route
from ..wire._signing import signed_headers
from .http import Http, OnRetry, Response, Transport, api_error

log = logging.getLogger("beeos.http")

_T = TypeVar("_T")


class LeaseSource(Protocol):
    def current(self) -> Lease:
        """The newest snapshot. Raises if this source may not write any more."""


class Work(LeaseSource, Protocol):
    """The operation that a handler serves. Its `current` also raises once it is cancelled."""

    http: Http
    streams: list[Any]  # the replies that its handler opened, which its failure must end

    def check_delivery(self) -> None:
        """Raises LeaseLost if the operation is no longer ours."""

    def step_aside(self) -> None:
        """Give its worker's place to other work."""


class Scope(NamedTuple):
    """A client takes one in place of a lease source. What is None is the transport's own.

    With `detect_proxies`, an answer that is not recognisably Cloud's counts as a network fault.
    `confirm()` is called when Cloud may have refused the lease, and raises if that is lost.
    """

    leases: LeaseSource | None = None
    stop: WatchedEvent | None = None
    retry: BackoffPolicy | None = None
    detect_proxies: bool = False
    work: Work | None = None
    is_shared: bool = False
    confirm: Callable[[], object] | None = None

    def current(self) -> Lease:
        if self.leases is None:
            raise ConfigError("this call needs a lease: pass a lease client to the constructor")
        return self.leases.current()


class Pinned:
    """A source that follows one lease through its renewals, and no further."""

    def __init__(self, source: LeaseSource, lease: Lease) -> None:
        self._source, self.lease = source, lease

    def current(self) -> Lease:
        lease = self._source.current()
        if lease is not self.lease and lease != self.lease:
            raise LeaseLost("the lease that this work began under is lost")
        return lease


_handled: contextvars.ContextVar[Work | None] = contextvars.ContextVar("handled", default=None)


@contextlib.contextmanager
def handling(work: Work) -> Iterator[None]:
    """While a handler runs, bind its harness's shared clients on this thread to its work."""
    token = _handled.set(work)
    try:
        yield
    finally:
        _handled.reset(token)


def handled_here(http: Http) -> Work | None:
    """None too if this thread's handler is another harness's."""
    work = _handled.get()
    return work if work and work.http is http else None


class ForeignAnswer(NetworkError):
    """What answered was not recognisably Cloud, so the request may or may not have reached it."""

    def __init__(
        self, label: str, answered: int, body: str = "", retry_after: float | None = None
    ) -> None:
        message = f"{label}: {answered} from something other than Cloud, such as a proxy"
        super().__init__(message, code="not_cloud", transient=True, retry_after=retry_after)
        self.answered, self.is_page = answered, is_page(body)


class Caller:
    """Calls routes within one scope."""

    def __init__(self, http: Http, scope: Scope) -> None:
        self.http, self.scope = http, scope

    def within(self, **changes: Any) -> Caller:
        """A caller whose scope differs in these fields."""
        return Caller(self.http, self.scope._replace(**changes))

    @property
    def stop(self) -> WatchedEvent:
        """Ends this caller's waits: its scope's stop, or else the transport's closing."""
        return self.scope.stop or self.http.closing

    @property
    def work(self) -> Work | None:
        return handled_here(self.http) if self.scope.is_shared else self.scope.work

    def lease(self) -> Lease:
        if self.scope.is_shared and (work := self.work):
            work.current()
        return self.scope.current()

    def persist(
        self,
        step: Callable[[], _T],
        policy: backoff.BackoffPolicy | None = None,
        stop: threading.Event | None = None,
    ) -> _T:
        """Repeat a step that checks for itself whether an earlier try took effect."""
        return backoff.retry(
            step,
            policy or self.scope.retry or self.http.retry,
            retryable=is_worth_repeating,
            on_retry=self.log_outage if self.scope.detect_proxies else None,
            stop=stop or self.stop,
        )

    def log_outage(self, attempt: int, seconds: float, error: Exception) -> None:
        if attempt == 8 or (attempt == 1 and seconds > 5):  # once, when it is more than a hiccup
            log.warning("still trying, next in %.0f s: %s", seconds, error)

    def call(self, operation: str, *ids: str, **options: Any) -> Any:
        return self.request(ROUTES[operation], *ids, **options).json()

    def request(
        self,
        route: Route,
        *ids: str,
        body: Any = None,
        build: Callable[[Any], Any] | None = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        fresh_headers: Callable[[], Mapping[str, str]] = dict,
        timeout: float | None = None,
        retry: backoff.BackoffPolicy | None = None,
        on_retry: OnRetry | None = None,
        stream: bool = False,
    ) -> Response:
        """`body` is JSON or bytes. `build(lease)` makes it anew for each attempt instead.

        `fresh_headers()` gives further headers for each attempt.
        """
        http, label = self.http, route.operation
        if route.service not in http.services:
            raise ConfigError(f"{label} needs the transport's {route.service}_url")
        origin, prefix = http.services[route.service]
        target = prefix + route.fill(*ids) + _query_string(query)
        given = dict(headers or ())
        names = {name.lower() for name in given}
        if (body is not None or build) and "content-type" not in names:
            given["Content-Type"] = "application/json"
        if "accept" not in names:
            given["Accept"] = route.accept
        fixed = body if body is None or isinstance(body, bytes) else encode(body)
        repeatable = route.repeatable or "idempotency-key" in names
        clock = http.clock

        def attempt(may_sign_again: bool = True) -> Response:
            if work := self.work:
                work.check_delivery()
            lease = self.lease() if route.auth == "lease" else None
            data = encode(build(lease)) if build else fixed
            sent = {**given, **fresh_headers()}
            offset, began = clock.offset, steady()
            if lease:
                sent["Authorization"] = f"Bearer {lease.credential}"
            elif route.auth == "signed":
                now, nonce = clock.now(), str(uuid.uuid4())
                sent.update(
                    signed_headers(
                        http.key, route.method, target, data or b"", now=now, nonce=nonce
                    )
                )
            response = http.send(
                label,
                route.method,
                origin,
                target,
                sent,
                data,
                timeout=timeout or http.timeout,
                stop=self.scope.stop,
                stream=stream,
            )
            if "html" not in response.headers.get("Content-Type", ""):  # a proxy has its own clock
                clock.learn(response.headers.get("Date"), steady() - began)
            if 200 <= response.status < 300:
                if self.scope.detect_proxies and not is_clouds_answer(
                    response.status, response.read()
                ):
                    raise ForeignAnswer(
                        label, response.status, response.read()[:64].decode("latin-1")
                    )
                return response
            # If this answer corrected our clock, the signature's time may be why it was refused.
            clock_was_wrong = route.auth == "signed" and clock.offset != offset
            if clock_was_wrong and may_sign_again and response.status in (400, 401, 403):
                return attempt(may_sign_again=False)
            error = api_error(label, response, secrets_in(sent), clock.now())
            if self.scope.detect_proxies and not (error.transient or is_clouds_refusal(error)):
                raise ForeignAnswer(label, response.status, error.body, error.retry_after)
            if lease and self.scope.confirm and response.status in LEASE_REFUSED:
                self.scope.confirm()
            raise error

        def retryable(error: Exception) -> bool:
            if not isinstance(error, BeeOSError):
                return False
            # A 401 had no effect, and may only mean that a heartbeat replaced the credential.
            stale = error.status == 401 and route.auth == "lease"
            return stale or (error.transient and repeatable)

        notify = http.on_retry if on_retry is None else on_retry
        return backoff.retry(
            attempt,
            retry or self.scope.retry or http.retry,
            retryable=retryable,
            on_retry=None if notify is None else partial(call_user_code, notify, label),
            stop=self.stop,
        )


class HttpClient(Face[Caller]):
    """The base of the public clients. The SDK's own parts give them a `Scope` for `leases`."""

    def __init__(self, transport: Transport, leases: LeaseSource | None) -> None:
        if not isinstance(leases, Scope):
            confirm = core_of(leases).confirm if isinstance(leases, Face) else None
            leases = Scope(leases, is_shared=True, confirm=confirm)
        self._core = Caller(core_of(transport), leases)


def is_worth_repeating(error: Exception) -> bool:
    """Whether the same call may pass in a moment. A 401 may mean a credential just replaced."""
    return isinstance(error, BeeOSError) and (error.transient or error.status == 401)


def is_temporary(error: BeeOSError) -> bool:
    """Whether a write that failed this way could still succeed at a later delivery."""
    return is_worth_repeating(error) or isinstance(error, NetworkError)


def idempotency(key: str | None = None) -> dict[str, str]:
    return {"Idempotency-Key": key or str(uuid.uuid4())}


def granted(grant: str | None) -> dict[str, str]:
    return {"X-BeeOS-Execution-Grant": grant} if grant else {}


def _query_string(query: Mapping[str, Any] | None) -> str:
    if not query:
        return ""
    pairs = [(name, _query_value(value)) for name, value in query.items() if value is not None]
    return "?" + urlencode(pairs, doseq=True, errors="replace") if pairs else ""


def _query_value(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, (list, tuple)):
        return [_query_value(item) for item in value]
    return storable(value) if isinstance(value, str) else value
