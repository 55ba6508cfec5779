"""Streaming files to and from presigned URLs.

Those URLs never get a BeeOS credential. A transfer is up to three steps: ask Cloud for a URL, move
the bytes, and tell Cloud. `step` repeats one after a network fault, and `transfer` begins all of
them again after a refusal. All of it runs on the caller's thread, so there is no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import logging
import mimetypes
import os
import re
import shutil
import tempfile
import uuid
from functools import partial
from typing import IO, Any, Callable, Iterable, Iterator, Optional, TypeVar, Union

from .. import backoff
from .._net.caller import Caller, is_worth_repeating
from .._net.http import Response, api_error, is_packed
from .._runtime import core_of
from .._runtime.host import expand
from .._runtime.threads import blocking
from ..backoff import ONCE
from ..errors import ApiError, Cancelled, ConfigError, NetworkError, ProtocolError, is_transient
from ..wire._assumed import is_page
from ..wire._json import utf8
from ..wire._routes import split_url
from ..wire._signing import b64
from ..wire._turns import Link

Place = Union[str, "os.PathLike[str]", IO[bytes]]
Source = Union[Place, bytes, IO[str]]
Progress = Callable[[int, Optional[int]], object]

_T = TypeVar("_T")

log = logging.getLogger("beeos.gateway")

TIMEOUT = 3600.0
_CHUNK = 256 << 10
_AFTER_A_REFUSAL = backoff.BackoffPolicy(5, 50, 5_000, 2)
# Those that mimetypes lacks, in some versions of Python or in all.
_TYPES = {".webp": "image/webp", ".md": "text/markdown", ".gz": "application/gzip"}


class _OwnFault(Exception):
    """Carries a failure of the file or the callback past the code that blames the network."""


def guess_type(name: str) -> str:
    suffix = os.path.splitext(name)[1].lower()
    return _TYPES.get(suffix) or mimetypes.guess_type(f"a{suffix}")[0] or "application/octet-stream"


@contextlib.contextmanager
def opened(source: Source) -> Iterator[IO[bytes]]:
    """A binary file that can be measured and read again. Any other is spooled to disk first."""
    with contextlib.ExitStack() as stack:
        file: Any = source
        if isinstance(source, (str, os.PathLike)):
            file = stack.enter_context(open(expand(source), "rb"))
        elif isinstance(source, (bytes, bytearray, memoryview)):
            file = io.BytesIO(source)
        try:
            is_text = isinstance(file.read(0), str)
        except (AttributeError, OSError, ValueError) as error:
            cause = "it is closed" if getattr(file, "closed", False) else repr(error)
            raise ConfigError(
                f"upload a path, bytes or a file that is open to read: {cause}"
            ) from None
        if is_text and hasattr(file, "buffer") and file.seekable():
            # Send the bytes under the text, which are right in any encoding. Seeking flushes them.
            file.seek(0)
            file, is_text = file.buffer, False
        if not _rewind_if_at_end(file) or is_text:
            spool = stack.enter_context(_temporary_file())
            while chunk := file.read(_CHUNK):
                spool.write(utf8(chunk) if is_text else chunk)
            if not spool.tell():
                log.warning("the file that is being uploaded is empty")
            spool.seek(0)
            file = spool
        yield file


def _temporary_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError as error:
        raise ConfigError(
            "uploading a stream or text needs a temporary folder; set TMPDIR to one that can be "
            f"written, or upload bytes ({error})"
        ) from None


def _rewind_if_at_end(file: Any) -> bool:
    """A file at its end was just written, and is meant whole. False if its size is not known."""
    try:
        start = file.tell()
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(start if start < size else 0)
    except (AttributeError, OSError, ValueError):
        return False
    return bool(size)  # files such as those in /proc only claim to be empty


def transfer(caller: Caller, steps: Callable[[], _T]) -> _T:
    """In a handler, a refusal begins the whole transfer again with a new URL.

    That is because the storage's answers look no different from a proxy's.
    """

    def is_refusal(error: Exception) -> bool:
        return isinstance(error, (ApiError, ProtocolError)) and not error.transient

    policy = _AFTER_A_REFUSAL if caller.scope.detect_proxies else ONCE
    try:
        return backoff.retry(steps, policy, retryable=is_refusal, stop=caller.stop)
    except _OwnFault as fault:
        raise fault.args[0] from None


def step(caller: Caller, name: str, attempt: Callable[[], _T], *, repeatable: bool = True) -> _T:
    """Each step has the whole of the retry policy to itself.

    A handler's must outlast outages, so there even one that is not `repeatable` is repeated: a
    spare URL or a second confirmation costs nothing.
    """
    http, for_handler = caller.http, caller.scope.detect_proxies

    def before_retry(count: int, seconds: float, error: Exception) -> None:
        if http.on_retry is not None:
            http.on_retry(name, count, seconds, error)
        if for_handler:
            caller.log_outage(count, seconds, error)

    policy = (caller.scope.retry or http.retry) if for_handler or repeatable else ONCE
    # From the storage, a 401 is a refusal like any other, and needs a new URL.
    retryable = is_transient if name in ("upload", "download") else is_worth_repeating
    return backoff.retry(
        attempt, policy, retryable=retryable, on_retry=before_retry, stop=caller.stop
    )


class Upload:
    """A file from where it stands to its end, which can be sent any number of times.

    Each attempt sends the bytes that the file held at first, or fails before its last chunk, so the
    storage never has a whole body that mixes two versions.
    """

    def __init__(
        self, caller: Caller, file: IO[bytes], progress: Progress | None, timeout: float
    ) -> None:
        self._caller, self._file, self._timeout = caller, file, timeout
        self._progress = blocking(progress)
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self._size = file.tell() - self._start
        self._hash = hashlib.sha256()
        stop = caller.stop
        for chunk in self._read():
            if stop.is_set():
                raise Cancelled("upload: interrupted")
            self._hash.update(chunk)

    def send(self, url: str, headers: dict[str, str]) -> None:
        sent = {"Accept": "*/*", **headers, "Content-Length": str(self._size)}
        response = _request(self._caller, "upload", "PUT", url, sent, self._chunks(), self._timeout)
        if _is_web_page(response, response.read()):
            raise ProtocolError("upload: something other than the storage answered")

    def _read(self) -> Iterator[bytes]:
        self._file.seek(self._start)
        missing = self._size
        while missing:
            chunk = self._file.read(min(_CHUNK, missing))
            if not chunk:
                raise ConfigError("the file shrank while it was being uploaded")
            missing -= len(chunk)
            yield chunk

    def _chunks(self) -> Iterator[bytes]:
        try:
            done, sent = 0, hashlib.sha256()
            for chunk in self._read():
                done += len(chunk)
                sent.update(chunk)
                if done == self._size and sent.digest() != self._hash.digest():
                    raise ConfigError("the file changed while it was being uploaded")
                yield chunk
                if self._progress is not None:
                    self._progress(done, self._size)
        except Exception as error:
            raise _OwnFault(error) from None


class Download:
    """A file that is being filled. Each attempt begins it anew, so it ends as one answer's body."""

    def __init__(
        self, caller: Caller, file: IO[bytes], progress: Progress | None, timeout: float
    ) -> None:
        self._caller, self._file, self._timeout = caller, file, timeout
        self._progress = blocking(progress)
        self._start = file.tell() if hasattr(file, "seekable") and file.seekable() else None
        self._written, self._hash = 0, hashlib.sha256()

    def fetch(self, link: Link) -> int:
        """Gives the file's size."""
        try:
            is_whole = self._get(link)
            # A cut looks like this body's end. Without a size, only a second answer can tell.
            size = link.size or self._written
            if not (is_whole or link.size):
                self._rewind()
                is_whole = self._get(link)
            if not is_whole and self._written != size:
                raise NetworkError("download: the answer was cut short", transient=True)
            _check_is_as_stated(link, self._written, self._hash.digest())
            return self._written
        except BaseException:
            self._rewind()
            raise

    def _get(self, link: Link) -> bool:
        """Write one answer. False if nothing but the end of the connection marked its end."""
        if self._written:
            why = "download: its first try failed, and the destination cannot be rewound"
            raise _OwnFault(ProtocolError(why))
        self._hash, headers = hashlib.sha256(), {"Accept": "*/*", **link.headers}
        answer = _request(self._caller, "download", "GET", link.url, headers, None, self._timeout)
        with answer:
            length, chunks = None if is_packed(answer) else core_of(answer).length, iter(answer)
            head = next(chunks, b"")
            if length is not None:  # before any of it is written, since a pipe cannot go back
                _check_is_the_file(answer, head, length, link)
            for chunk in filter(None, itertools.chain([head], chunks)):
                self._write(chunk)
                if link.sha256:
                    self._hash.update(chunk)
                if self._progress is not None:
                    self._progress(self._written, length)
            _check_is_the_file(answer, head, self._written, link)
        is_chunked = "chunked" in answer.headers.get("Transfer-Encoding", "").lower()
        return length is not None or is_chunked or is_packed(answer)

    def _write(self, chunk: bytes) -> None:
        while chunk:
            count = self._file.write(chunk)
            if not isinstance(self._file, io.RawIOBase):  # only such a file may take just a part
                count = len(chunk)
            elif not count:
                raise ConfigError("download to a file that blocks until it can be written")
            self._written += count
            chunk = chunk[count:]

    def _rewind(self) -> None:
        """Remove what was written, unless the file is one that cannot go back, such as a pipe."""
        if self._start is not None and self._file.tell() != self._start:
            with contextlib.suppress(OSError):
                self._file.seek(self._start)
                self._written = 0
                self._file.truncate()


def _check_is_as_stated(link: Link, size: int, digest: bytes) -> None:
    if link.is_exact and link.size not in (None, size):
        raise ProtocolError(f"download: it has {size} bytes, and Cloud stated {link.size}")
    if link.sha256 and link.sha256.lower() != digest.hex() and link.sha256 != b64(digest):
        raise ProtocolError("download: its SHA-256 is not the one that Cloud stated")


def _check_is_the_file(response: Response, head: bytes, size: int, link: Link) -> None:
    if link.size:
        # A wrong size is not enough, since a size that Cloud has wrong must not cost the file.
        is_odd = not head or _begins_as_a_page(head)
        is_foreign = is_odd and link.size not in (size, core_of(response).length)
    else:
        kind = link.mime_type or guess_type(link.name or link.url.partition("?")[0])
        may_be_a_page = re.search("html|octet-stream", kind, re.IGNORECASE)
        is_foreign = _is_web_page(response, head) and not may_be_a_page
    if is_foreign or response.status == 206:  # we never ask for a part
        raise ProtocolError("download: something other than the storage answered")


def _is_web_page(response: Response, head: bytes) -> bool:
    return "html" in response.headers.get("Content-Type", "").lower() and _begins_as_a_page(head)


def _begins_as_a_page(head: bytes) -> bool:
    return is_page(head[:64].decode(errors="replace"))


def download(
    caller: Caller,
    locate: Callable[[], Link],
    destination: Place,
    progress: Progress | None,
    timeout: float = TIMEOUT,
) -> int:
    """A link lasts only minutes, so `locate()` is asked again after a refusal."""
    with _whole_or_nothing(destination) as file:
        fetch = Download(caller, file, progress, timeout).fetch
        return transfer(caller, lambda: step(caller, "download", partial(fetch, locate())))


@contextlib.contextmanager
def _whole_or_nothing(destination: Place) -> Iterator[IO[bytes]]:
    """A file to write to. For a path it is a draft, which takes its place if all goes well."""
    if not isinstance(destination, (str, os.PathLike)):
        yield destination
        return
    path = os.path.realpath(expand(destination))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(
            f"{destination} is not a regular file; pass a file's path or an open file"
        )
    draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, "xb") as file:
            if os.path.exists(path):
                shutil.copymode(path, draft)
            yield file
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _request(
    caller: Caller,
    label: str,
    method: str,
    url: str,
    headers: dict[str, str],
    body: Iterable[bytes] | None,
    timeout: float,
) -> Response:
    origin, target = split_url(url)
    response = caller.http.send(
        label,
        method,
        origin,
        target,
        headers,
        body,
        timeout=timeout,
        stop=caller.scope.stop,
        stream=True,
    )
    if not 200 <= response.status < 300:
        # Storage services quote the signature that they refuse.
        secrets = [pair.partition("=")[2] for pair in target.partition("?")[2].split("&")]
        secrets = [secret for secret in (*secrets, *headers.values()) if len(secret) >= 16]
        raise api_error(label, response, secrets, caller.http.clock.now())
    return response
