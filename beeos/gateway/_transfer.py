"""Streaming to and from presigned URLs, which never get a BeeOS credential."""

from __future__ import annotations

import contextlib
import io
import logging
import mimetypes
import os
import shutil
import tempfile
import uuid
from typing import IO, Any, Callable, Iterable, Iterator, Optional, TypeVar, Union

from .. import backoff
from .._callbacks import blocking
from .._face import core_of
from .._net.caller import Caller
from .._net.response import Response, api_error
from .._net.scope import ONCE
from .._paths import expand
from ..errors import ApiError, ConfigError, ProtocolError
from ..wire._assumed import is_page
from ..wire._json import utf8
from ..wire._routes import split_url

Place = Union[str, "os.PathLike[str]", IO[bytes]]
Source = Union[Place, bytes, IO[str]]
Progress = Callable[[int, Optional[int]], object]
_T = TypeVar("_T")

log = logging.getLogger("beeos.gateway")

TIMEOUT = 3600.0
_CHUNK = 256 << 10
_NEW_URLS = backoff.BackoffPolicy(5, 50, 400, 2)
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
            file.seek(0)  # which also flushes it. Its own bytes are right in any encoding.
            file, is_text = file.buffer, False
        if not _rewind_if_spent(file) or is_text:
            spool = stack.enter_context(tempfile.TemporaryFile())
            while chunk := file.read(_CHUNK):
                spool.write(utf8(chunk) if is_text else chunk)
            if not spool.tell():
                log.warning("the file that is being uploaded is empty")
            spool.seek(0)
            file = spool
        yield file


def _rewind_if_spent(file: Any) -> bool:
    """A file at its end was just written, and is meant whole. False if its size is not known."""
    try:
        start = file.tell()
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(start if start < size else 0)
    except (AttributeError, OSError, ValueError):
        return False
    return bool(size)  # files such as those in /proc only claim to be empty


def stubbornly(caller: Caller, transfer: Callable[[], _T]) -> _T:
    """For a handler, a transfer that is refused begins again, a few times, with a new URL.

    Storage has no shape of its own by which to tell its answers from a proxy's.
    """

    def is_refusal(error: Exception) -> bool:
        return isinstance(error, (ApiError, ProtocolError)) and not error.transient

    policy = _NEW_URLS if caller.scope.wary else ONCE
    return backoff.retry(transfer, policy, retryable=is_refusal, stop=caller.scope.stop)


def upload(
    caller: Caller,
    url: str,
    file: IO[bytes],
    headers: dict[str, str],
    progress: Progress | None,
    timeout: float,
) -> None:
    blocking(progress)
    start = file.tell()
    file.seek(0, os.SEEK_END)
    size = file.tell() - start

    def chunks() -> Iterator[bytes]:
        try:
            file.seek(start)
            done = 0
            while done < size:
                chunk = file.read(min(_CHUNK, size - done))
                if not chunk:
                    raise ConfigError("the file shrank while it was being uploaded")
                yield chunk
                done += len(chunk)
                if progress:
                    progress(done, size)
        except Exception as error:
            raise _OwnFault(error) from None

    def attempt() -> None:
        sent = {"Accept": "*/*", **headers, "Content-Length": str(size)}
        _request(caller, "upload", "PUT", url, sent, chunks(), timeout).read()

    try:
        caller.persist(attempt)
    except _OwnFault as fault:
        raise fault.args[0] from None


def download(
    caller: Caller,
    url: str,
    destination: Place,
    progress: Progress | None,
    timeout: float,
    size: object = None,
) -> int:
    """`size` is what Cloud said that the file has, if it did."""
    blocking(progress)
    with _whole_or_nothing(destination) as file:
        start = file.tell() if _can_rewind(file) else None
        done = 0

        def attempt() -> None:
            nonlocal done
            with _request(
                caller, "download", "GET", url, {"Accept": "*/*"}, None, timeout
            ) as response:
                total, skip = core_of(response).length, done  # an earlier try's bytes are kept
                head = b""
                for chunk in response:
                    head = head or chunk[:64]
                    file.write(chunk[skip:])
                    done += len(chunk[skip:])
                    skip = max(0, skip - len(chunk))
                    if progress:
                        progress(done, total)
                # Only these signs count, since a size that Cloud has wrong must not cost the file.
                is_odd = not head or is_page(head.decode(errors="replace"))
                if size and done != size and (is_odd or "Content-Encoding" in response.headers):
                    raise ProtocolError("download: something other than the storage answered")

        try:
            caller.persist(attempt)
        except BaseException:
            if start is not None:
                with contextlib.suppress(OSError):
                    file.seek(start)
                    file.truncate()
            raise
        return done


def _can_rewind(file: Any) -> bool:
    return bool(getattr(file, "seekable", bool)())


@contextlib.contextmanager
def _whole_or_nothing(destination: Place) -> Iterator[IO[bytes]]:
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
        secrets = [secret for secret in secrets if len(secret) >= 16]
        raise api_error(label, response, secrets, caller.http.clock.now())
    return response
