"""A shorter way through one of urllib3's pools, for the requests that are sent by the hundred.

`urlopen` parses the URL anew, checks each header in three layers, sets the socket's timeout twice
and weighs retries and redirects. A request of ours needs none of that. The pool still makes,
verifies and keeps the connections, and `http.client` still reads the body. Whatever is at all
unusual, in a request or in the head of an answer, is left to the libraries.

Any thread may call. There is no lock but the pool's own.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any, Iterator, Mapping

from urllib3._collections import HTTPHeaderDict
from urllib3.connection import _get_default_user_agent

_NEEDS_NO_ESCAPES = re.compile(r"[\w/.~-]*(?:%[0-9A-F]{2}[\w/.~-]*)*", re.ASCII)
_NEEDS_NO_CHECKS = {
    "Accept",
    "Authorization",
    "Content-Length",
    "Content-Type",
    "Idempotency-Key",
    "X-BeeOS-Execution-Grant",
}
_PLAIN_HEAD = re.compile(
    rb"HTTP/1\.1 (?P<status>20[012]) [ -~]*\r\n(?P<fields>(?:[\w-]+: [!-~][ -~]*\r\n)*)\r\n"
)
_FIELD = re.compile(r"([^:]+): (.*)\r\n")


class Shortcut:
    """Stands in for a pool with no proxy. The caller has checked the values of the headers."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        host = f"[{pool.host}]" if ":" in pool.host else pool.host.rstrip(".")
        if pool.port != pool.ConnectionCls.default_port:
            host += f":{pool.port}"
        self._own_headers = (
            f"Host: {host}\r\nAccept-Encoding: identity\r\n"
            f"User-Agent: {_get_default_user_agent()}\r\n"
        )

    def urlopen(self, method: str, url: str, body: Any, headers: Any, **options: Any) -> Any:
        is_plain = _NEEDS_NO_ESCAPES.fullmatch(url) and _NEEDS_NO_CHECKS.issuperset(headers)
        if not (is_plain and isinstance(body, bytes)):
            return self.pool.urlopen(method, url, body, headers, **options)
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = f"{method} {url} HTTP/1.1\r\n{self._own_headers}{lines}\r\n"
        connection = self.pool._get_conn()
        try:
            return self._exchange(connection, method, head.encode() + body)
        except BaseException:
            connection.close()
            self.pool._put_conn(None)
            raise

    def _exchange(self, connection: Any, method: str, request: bytes) -> Any:
        if connection.sock is None:
            self.pool._validate_conn(connection)  # connects, if there is a certificate to check
        if connection.sock is None:
            connection.connect()
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it may have said why
            connection.send(request)
        answer = connection.response_class(connection.sock, method=method)
        try:
            headers = _read_plain_head(answer)
            if headers is None:
                answer.begin()
                headers = HTTPHeaderDict(answer.getheaders())
        except BaseException:
            answer.close()
            raise
        if answer.will_close:
            connection.close()  # the answer keeps the socket until it has been read
        return _Raw(answer, headers, self.pool, connection)


class _Raw:
    """As much of urllib3's response as `Answer` uses."""

    def __init__(self, answer: Any, headers: Mapping[str, str], pool: Any, connection: Any) -> None:
        self.status, self.headers, self.length_remaining = answer.status, headers, answer.length
        self._fp, self._pool, self._connection = answer, pool, connection

    def release_conn(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._pool._put_conn(connection)

    def close(self) -> None:
        if self._connection:
            self._fp.close()
            self._connection.close()


def _read_plain_head(answer: Any) -> Mapping[str, str] | None:
    """Do the work of `answer.begin()` for a plain success, without its parser for e-mail.

    With None, nothing has been consumed.
    """
    head = _PLAIN_HEAD.match(answer.fp.peek())
    if not head:
        return None
    pairs = _FIELD.findall(head["fields"].decode())
    by_name = {name.lower(): value for name, value in pairs}
    length = by_name.get("content-length", "")
    is_plain = (
        len(by_name) == len(pairs)
        and length.isdecimal()
        and "transfer-encoding" not in by_name
        and by_name.get("connection", "keep-alive").lower() == "keep-alive"
    )
    if not is_plain:
        return None
    answer.fp.read(head.end())
    answer.status, answer.length = int(head["status"]), int(length)
    answer.chunked = answer.will_close = False
    return _Headers(pairs, by_name)


class _Headers(Mapping[str, str]):
    """Names are found in any case, and listed as they came."""

    def __init__(self, pairs: list[tuple[str, str]], by_name: dict[str, str]) -> None:
        self._pairs, self._by_name = pairs, by_name

    def __getitem__(self, name: str) -> str:
        return self._by_name[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)
