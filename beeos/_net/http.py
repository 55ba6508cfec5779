"""The transport: it sends one HTTP request, reads its answer, and keeps Cloud's clock.

Every client's calls come through here, on the caller's thread.

There is no lock: each change to the endpoints or to `closing` is one atomic step, so a fork cannot
leave a lock held. After a fork the child gets connections and sender threads of its own.
"""

from __future__ import annotations

import functools
import logging
import re
import time
import zlib
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping
from urllib.parse import urlsplit

from .. import backoff
from .._runtime import Face
from .._runtime.host import Birthplace, steady
from .._runtime.threads import Pool, Turns, WatchedEvent, blocking, call_each, warn_if_on_event_loop
from ..backoff import ONCE, BackoffPolicy
from ..errors import ApiError, BeeOSError, Cancelled, ConfigError, LimitError, NetworkError
from ..keys import Key
from ..wire._answers import error_fields
from ..wire._json import clip_text, decode, encode
from ..wire._redact import redact, scrub
from ..wire._routes import base_url, check_encrypted
from . import trace
from .exchange import Exchange

if TYPE_CHECKING:
    import requests

    from .adapter import Answer, Endpoint


clock_log = logging.getLogger("beeos.clock")

_TOLERANCE = 1.0  # servers may cache their Date for a second
_WORTH_A_WARNING = 30.0


@functools.lru_cache(maxsize=4)
def http_date(text: str) -> float | None:
    try:
        parts = parsedate_tz(text)
        return float(mktime_tz(parts)) if parts else None
    except (ValueError, OverflowError, IndexError):
        return None


class CloudClock:
    """This machine's clock, corrected by the Date header of Cloud's answers."""

    def __init__(self) -> None:
        self.offset = 0.0
        self._warned = False

    def now(self) -> float:
        return time.time() + self.offset

    def to_steady(self, cloud_time: float) -> float:
        return steady() + cloud_time - self.now()

    def learn(self, date: str | None, round_trip: float) -> None:
        stamped = http_date(date) if date else None
        if stamped is None:
            return
        # Date drops the fraction, and was stamped at some point of the round trip.
        if stamped - _TOLERANCE <= self.now() <= stamped + 1 + round_trip + _TOLERANCE:
            return
        self.offset = stamped + 0.5 - time.time()
        if abs(self.offset) > _WORTH_A_WARNING and not self._warned:
            self._warned = True
            side = "behind" if self.offset > 0 else "ahead of"
            clock_log.warning(
                "this machine's clock is %.0f s %s Cloud's; using Cloud's", abs(self.offset), side
            )


# An HTTP answer, and the error that a refusal becomes.


MAX_ANSWER = 64 << 20

# Any other value, such as the "utf-8" that some storages are given, is no packing at all.
_PACKING = re.compile(r"gzip|deflate|\bbr\b|zstd|compress", re.IGNORECASE)
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_LONGEST_RETRY_AFTER = 86_400.0


class Response(Face["Answer"]):
    """A status, headers and an unpacked body. A streamed one is iterated or closed."""

    def __init__(self, label: str, answer: Answer) -> None:
        self.status: int = answer.status
        self.headers: Mapping[str, str] = answer.headers
        self._label, self._core = label, answer
        self._body: bytes | None = None

    def read(self) -> bytes:
        """The whole body, once it has come. Raises LimitError past 64 MiB."""
        if self._body is None:
            body = bytearray()
            self._check_size(self._core.length or 0)
            for chunk in self:
                body += chunk
                self._check_size(len(body))
            self._body = bytes(body)
        return self._body

    def json(self) -> Any:
        """The body as JSON, or None if it is empty."""
        body = self.read()
        return decode(body) if body else None

    def close(self) -> None:
        """Stop reading, and give up the connection."""
        self._core.close()

    def __iter__(self) -> Iterator[bytes]:
        if self._body is not None:
            return iter([self._body])
        return self._unpacked() if is_packed(self) else self._core.chunks()

    def __enter__(self) -> Response:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unpacked(self) -> Iterator[bytes]:
        """In small pieces, since a few packed bytes may hold a great many."""
        inflater = None
        with self:
            for packed in self._core.chunks():
                while packed:
                    if inflater is None or inflater.eof:  # one stream may follow another
                        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate
                    try:
                        piece = inflater.decompress(packed, 65_536)
                    except zlib.error:
                        raise self._broken() from None
                    packed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                    if piece:
                        yield piece
        if inflater and not inflater.eof:
            raise self._broken()

    def _broken(self) -> NetworkError:
        said = f"{self._label}: the compressed answer is broken, or is not gzip or deflate"
        return NetworkError(said, transient=True)

    def _check_size(self, size: int) -> None:
        if size > MAX_ANSWER:
            self.close()
            raise LimitError(f"{self._label}: the answer is over {MAX_ANSWER >> 20} MiB")


def is_packed(response: Response) -> bool:
    """Storages and proxies may compress although we never ask for it."""
    return bool(_PACKING.search(response.headers.get("Content-Encoding", "")))


def api_error(label: str, response: Response, secrets: list[str], now: float) -> ApiError:
    text = scrub(response.read()[:65_536].decode(errors="replace"), secrets)
    try:
        answer = decode(text)
        text = encode(redact(answer)).decode()
    except BeeOSError:
        answer = None
    code, message, metadata = error_fields(answer)
    status, headers = response.status, response.headers
    said = "redirects are never followed" if 300 <= status < 400 else message or text
    summary = " ".join(clip_text(f"{status} {code or ''} {said}", 500).split())
    error = ApiError(
        f"{label}: {summary}",
        status=status,
        code=code,
        request_id=headers.get("X-Request-Id"),
        transient=status in _TRANSIENT_STATUSES,
        retry_after=_retry_after(headers.get("Retry-After", "").strip(), now),
    )
    error.body, error.metadata = text, metadata
    return error


def _retry_after(text: str, now: float) -> float | None:
    if text.replace(".", "", 1).isdecimal():
        return min(float(text), _LONGEST_RETRY_AFTER)
    date = http_date(text)
    return None if date is None else min(max(0.0, date - now), _LONGEST_RETRY_AFTER)


OnRetry = Callable[[str, int, float, Exception], object]

_MAX_ORIGINS = 32
_MAX_SENDERS = 2_048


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
        self.patch_interval, self._allow_http = patch_interval, allow_http
        for origin, _ in services.values():
            self._check(origin)
        self.key, self.services, self._session = key, services, session
        self.timeout, self.retry, self.on_retry = timeout, retry, on_retry
        self.clock = CloudClock()
        self.agent_names: dict[str, str | None] = {}  # by id, once Cloud has answered
        self.observers: list[Callable[[str, object, int, bytes | None], object]] = []
        self._reset()

    @property
    def senders(self) -> Pool:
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
        from .adapter import Endpoint  # late, so that gevent can still patch before it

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
        except NetworkError:
            # What ended this connection, such as a router's restart, may have ended the idle ones
            # in silence. Each of them would cost a later call its whole timeout.
            for each in self._endpoints.copy().values():
                each.close_idle_connections(0)
            raise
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
        self._senders: Pool = Pool("sender", _MAX_SENDERS)
        self.turns = Turns()  # at the rate of patches, which all replies share


class Transport(Face[Http]):
    """Cloud's two URLs, the key and the connections. Every client takes one.

    `session` lends its adapters, proxies, CA bundle and client certificate. `timeout` bounds
    each attempt as a whole. `retry` covers calls that are safe to repeat, and
    `on_retry(operation, attempt, seconds, error)` runs before each wait. `patch_interval` is the
    least time in seconds between two patches of one reply, and 0 turns pacing off. Without
    `allow_http`, only loopback may be reached by http:// and ws://.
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
        patch_interval: float = 0.1,
        allow_http: bool = False,
    ) -> None:
        if not 0 <= patch_interval <= 60:
            raise ConfigError("patch_interval must be a number of seconds from 0 to 60")
        services = {"gateway": _service("gateway_url", gateway_url)}
        if message_url is not None:
            services["message"] = _service("message_url", message_url)
        retry, on_retry = retry or ONCE, blocking(on_retry)
        self._core = Http(
            key, services, session, timeout, retry, on_retry, patch_interval, allow_http
        )

    def close(self) -> None:
        """End the calls in progress and close the connections. A later call opens new ones."""
        self._core.close()

    def __enter__(self) -> Transport:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _service(name: str, url: str) -> tuple[str, str]:
    """The origin and the path prefix."""
    try:
        parts = urlsplit(base_url(url))
    except ConfigError as error:
        raise ConfigError(f"{name} {error}") from None
    return f"{parts.scheme}://{parts.netloc}", parts.path
