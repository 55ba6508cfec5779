"""An HTTP answer, and the error that a refusal becomes."""

from __future__ import annotations

import re
import zlib
from typing import TYPE_CHECKING, Any, Iterator, Mapping

from .._runtime.face import Face
from ..errors import ApiError, BeeOSError, LimitError, NetworkError
from ..wire._answers import error_fields
from ..wire._clip import clip_text
from ..wire._json import decode, encode
from ..wire._redact import redact, scrub
from .clock import http_date

if TYPE_CHECKING:
    from .libraries import Answer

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
