"""An HTTP answer, and the errors that a failed exchange becomes."""

from __future__ import annotations

import http.client
import socket
import ssl
from typing import Any, Callable, Iterator, Mapping

import urllib3

from ..errors import ApiError, BeeOSError, Cancelled, LimitError, NetworkError
from ..wire._answers import error_fields
from ..wire._json import decode, encode
from ..wire._redact import redact, scrub
from .clock import http_date, steady
from .flight import Flight

MAX_ANSWER = 64 << 20
NETWORK_FAILURES = (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError)

_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_LONGEST_RETRY_AFTER = 86_400.0


class Response:
    """A status, headers and a body. A streamed one is iterated for its bytes, or closed."""

    def __init__(self, label: str, raw: Any, flight: Flight, land: Callable[[], None]) -> None:
        self.status: int = raw.status
        self.headers: Mapping[str, str] = raw.headers
        self._label, self._raw, self._flight, self._land = label, raw, flight, land
        self._body: bytes | None = None

    def read(self) -> bytes:
        if self._body is None:
            body, size = [], self._announced() or 0
            if size <= MAX_ANSWER:
                size = 0
                for chunk in self:
                    body.append(chunk)
                    size += len(chunk)
                    if size > MAX_ANSWER:
                        break
            if size > MAX_ANSWER:
                self.close()
                raise LimitError(f"{self._label}: the answer is over {MAX_ANSWER >> 20} MiB")
            self._body = b"".join(body)
        return self._body

    def json(self) -> Any:
        """The body as JSON, or None if it is empty."""
        body = self.read()
        return decode(body) if body else None

    def __iter__(self) -> Iterator[bytes]:
        if self._body is not None:
            yield self._body
            return
        # urllib3 1.26 has no read1, without which an event stream would wait for a full buffer.
        source, missing = self._raw._fp, self._announced()
        try:
            while missing != 0:
                chunk = source.read1(65_536)
                if not chunk:
                    if missing or self._flight.was_cut:
                        raise ConnectionError("the answer was cut short")
                    break
                missing = missing and missing - len(chunk)
                yield chunk
            source.close()
            self._flight.land()
            self._raw.release_conn()
            return
        except NETWORK_FAILURES as error:
            failure = network_error(self._label, error, self._flight)
        finally:
            self.close()
        raise failure

    def close(self) -> None:
        self._land()
        self._raw.close()
        self._raw.release_conn()

    def __enter__(self) -> Response:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _announced(self) -> int | None:
        length: int | None = self._raw.length_remaining
        return length


def network_error(label: str, error: BaseException, flight: Flight) -> BeeOSError:
    """Name only the root cause: the layers above it quote the URL. Raise it unchained."""
    if flight.was_cut or flight.stop.is_set():
        return Cancelled(f"{label}: interrupted")
    for _ in range(10):
        wrapped = (getattr(error, "reason", None), *error.args, error.__cause__)
        inner = next((item for item in wrapped if isinstance(item, BaseException)), None)
        if inner is None:
            break
        error = inner
    if isinstance(error, (ssl.CertificateError, urllib3.util.ssl_match_hostname.CertificateError)):
        cause = getattr(error, "verify_message", error)
        return NetworkError(f"{label}: the TLS certificate is refused: {cause}", code="certificate")
    if isinstance(error, socket.timeout) or steady() >= flight.deadline:
        return NetworkError(f"{label}: no whole answer in time", code="timeout", transient=True)
    cause = scrub(str(error)[:200]) if isinstance(error, OSError) else type(error).__name__
    return NetworkError(f"{label}: {cause}", transient=True)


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
    summary = " ".join(f"{status} {code or ''} {said}"[:500].split())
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
