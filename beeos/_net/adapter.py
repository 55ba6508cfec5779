"""All that knows the insides of requests, urllib3 and websocket-client.

A prepared request goes straight to an adapter. That skips `.netrc`, cookies and redirects, none of
which may touch a credential. Any thread may send, and there is no lock but the pool's own.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import http.client
import importlib
import logging
import os
import queue
import re
import socket
import ssl
import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Mapping
from urllib.parse import quote, unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, select_proxy
from urllib3.connection import HTTPConnection

from .._runtime.host import expand, steady
from ..errors import BeeOSError, Cancelled, ConfigError, NetworkError
from ..wire._redact import scrub
from ..wire._routes import is_loopback
from .exchange import Exchange, TimedReader

_POOL_SIZE = 256  # connections kept for reuse; a request never waits for one
_IDLE_LIFETIME = 60.0  # seconds without a request, after which a kept connection is closed
_SWEEP_INTERVAL = 10.0
_RECORD = 16_384  # bytes of a TLS record
_FAILURES = (OSError, ValueError, http.client.HTTPException, urllib3.exceptions.HTTPError)

_exchange: contextvars.ContextVar[Exchange] = contextvars.ContextVar("exchange")


class Endpoint:
    """One origin, reached as the session would reach it, on connections of our own."""

    def __init__(self, origin: str, session: requests.Session | None) -> None:
        if session is None:
            session = requests.Session()
        proxy, verify = select_proxy(origin, session.proxies), session.verify
        if session.trust_env:
            if proxy is None and not is_loopback(urlsplit(origin).hostname or ""):
                proxy = select_proxy(origin, get_environ_proxies(origin))
            if verify is True:
                verify = os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE") or True
        if origin.startswith("https") and isinstance(verify, (str, os.PathLike)):
            verify = expand(verify)
            if not os.path.exists(verify):
                raise ConfigError(
                    f"the CA bundle {verify} does not exist; check REQUESTS_CA_BUNDLE"
                )
        _check_urllib3()
        _check_gevent(origin)
        proxy = proxy_url(proxy) if proxy and proxy.strip() else ""
        self.proxies, self.verify = {"all": proxy} if proxy else {}, verify
        self._origin, self._cert, self._sweep_at = origin, session.cert, 0.0
        self._adapter = _own_copy(session.get_adapter(origin + "/"), proxy)
        for name in ("urllib3.connectionpool", "urllib3.connection"):
            logging.getLogger(name).addFilter(_is_not_ours)

    def close(self) -> None:
        if isinstance(self._adapter, _Adapter):
            self._adapter.close()

    def close_idle_connections(self, idle_for: float) -> None:
        if isinstance(self._adapter, _Adapter):
            self._adapter.close_idle_connections(idle_for)

    def send(
        self,
        label: str,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Any,
        exchange: Exchange,
    ) -> Answer:
        request = requests.PreparedRequest()
        request.method, request.url, request.body = method, self._origin + target, body
        request.headers = requests.structures.CaseInsensitiveDict(headers)
        if isinstance(body, bytes):
            request.headers["Content-Length"] = str(len(body))
        if steady() >= self._sweep_at:  # for those that a burst left
            self._sweep_at = steady() + _SWEEP_INTERVAL
            self.close_idle_connections(_IDLE_LIFETIME)
        send = functools.partial(
            self._adapter.send,
            request,
            stream=True,
            timeout=exchange.timeout,
            verify=self.verify,
            cert=self._cert,
            proxies=self.proxies,
        )
        return Answer(label, under(exchange, label, send).raw, exchange)

    def open_socket(self, undo: contextlib.ExitStack) -> Any:
        """A connection for a WebSocket, with HTTP's proxy and TLS. Call it `under` an exchange."""
        adapter, origin, proxy = self._adapter, self._origin, self.proxies.get("all", "")
        if not isinstance(adapter, _Adapter):
            raise ConfigError("sockets need a session whose adapter is an HTTPAdapter")
        if proxy.startswith("https:") and origin.startswith("http:"):
            raise ConfigError("an https:// proxy can carry a wss:// socket, but not a ws:// one")
        if hasattr(HTTPAdapter, "get_connection_with_tls_context"):  # requests 2.32.2 and later
            request = requests.Request("GET", origin).prepare()
            pool: Any = adapter.get_connection_with_tls_context(
                request, self.verify, self.proxies, self._cert
            )
        else:
            pool = adapter.get_connection(origin, self.proxies)
        adapter.cert_verify(pool, origin, self.verify, self._cert)
        connection = pool._new_conn()
        undo.callback(connection.close)
        if proxy.startswith("https:"):
            pool._prepare_proxy(connection)  # which connects
            return _NestedTlsSocket(connection.sock)
        if proxy.startswith("http:"):
            url = urlsplit(origin)
            port = url.port or (443 if url.scheme == "https" else 80)
            connection.set_tunnel(url.hostname, port, headers=adapter.proxy_headers(proxy))
        connection.connect()
        sock = connection.sock
        return sock if hasattr(sock, "setblocking") else _PyOpenSslSocket(sock)


class Answer:
    """An answer whose head has come. `length` is its body's, if that was announced."""

    def __init__(self, label: str, raw: Any, exchange: Exchange) -> None:
        self._label, self._raw, self._exchange = label, raw, exchange
        self.status: int = raw.status
        self.headers: Mapping[str, str] = raw.headers
        self.length: int | None = raw.length_remaining

    def chunks(self) -> Iterator[bytes]:
        # urllib3 1.26 has no read1, without which an event stream would wait for a full buffer.
        source, missing = self._raw._fp, self.length
        try:
            while missing != 0:
                chunk = source.read1(65_536)
                if not chunk:
                    if missing or self._exchange.stopped:
                        raise ConnectionError("the answer was cut short")
                    break
                if missing is not None:
                    missing -= len(chunk)
                yield chunk
            source.close()
            self._exchange.finish()
            self._raw.release_conn()
            return
        except _FAILURES as error:
            failure = _network_error(self._label, error, self._exchange)
        finally:
            self.close()
        raise failure

    def close(self) -> None:
        self._exchange.finish()
        self._raw.close()
        self._raw.release_conn()

    def __del__(self) -> None:
        # The exchange of an answer that is dropped unread would stay among the transport's
        # watchers, with its socket. The pool is left alone: a finalizer must take no lock.
        self._exchange.finish()
        self._raw.close()


def under(exchange: Exchange, label: str, step: Callable[[], Any]) -> Any:
    """Run a step whose connections obey the exchange, and whose failures become ours."""
    token = _exchange.set(exchange)
    try:
        return step()
    except BeeOSError:
        raise
    except _FAILURES as error:
        failure = _network_error(label, error, exchange)
    finally:
        _exchange.reset(token)
    raise failure  # out here, so that no chained exception quotes the URL


def frame_reader(take: Callable[[int, int], bytes]) -> Callable[[], Any]:
    """Reads WebSocket frames. `take(count, length)` gives bytes of a frame of that length."""
    import websocket

    frames: Any = websocket.frame_buffer(lambda count: take(count, frames.length or 0), True)
    return frames.recv_frame  # type: ignore[no-any-return]


def _network_error(label: str, error: BaseException, exchange: Exchange) -> BeeOSError:
    """Name only the root cause: the layers above it quote the URL."""
    if exchange.stopped:
        return Cancelled(f"{label}: interrupted")
    for _ in range(10):
        wrapped = (getattr(error, "reason", None), *error.args, error.__cause__)
        inner = next((item for item in wrapped if isinstance(item, BaseException)), None)
        if inner is None:
            break
        error = inner
    # The classes differ between versions of urllib3, and under pyOpenSSL.
    said = f"{type(error).__name__} {error}"
    if re.search(
        "Cert(ificate|Verification)Error|certificate verify failed|Fingerprints did not", said
    ):
        cause = getattr(error, "verify_message", error)
        return NetworkError(f"{label}: the TLS certificate is refused: {cause}", code="certificate")
    if isinstance(error, socket.timeout) or steady() >= exchange.deadline:
        return NetworkError(f"{label}: no whole answer in time", code="timeout", transient=True)
    cause = scrub(str(error)[:200]) if isinstance(error, OSError) else type(error).__name__
    return NetworkError(f"{label}: {cause}", transient=True)


def _check_urllib3() -> None:
    """Our deadlines and our quick stop hook into `http.client`, on which urllib3 stands."""
    if http.client.HTTPConnection not in HTTPConnection.__mro__:
        raise ConfigError(
            "the installed urllib3 is a fork, such as urllib3-future, which niquests "
            "brings. On it, no call could be stopped. Remove the fork and reinstall urllib3, or "
            "install it with URLLIB3_NO_OVERRIDE=1 and --no-binary urllib3-future"
        )


def _check_gevent(origin: str) -> None:
    monkey = sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("socket")):
        return
    if not monkey.is_module_patched("threading"):
        raise ConfigError("gevent's sockets cannot pass between real threads; patch threads too")
    context = getattr(urllib3.util.ssl_, "SSLContext", None)
    stale = context is not ssl.SSLContext and getattr(context, "__module__", "") == "ssl"
    if stale and origin.startswith("https"):
        raise ConfigError(
            "gevent patched ssl after urllib3 was imported, so TLS cannot work. "
            "Call monkey.patch_all() before anything imports requests or urllib3"
        )


class _PyOpenSslSocket:
    """urllib3's wrapper of a pyOpenSSL connection, as a socket that need not block."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped, self.socket, self._unsent = wrapped, wrapped.socket, b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped if hasattr(self._wrapped, name) else self.socket, name)

    def send(self, data: bytes) -> int:
        self._unsent = self._unsent or bytes(data[:_RECORD])  # a retry must use the same buffer
        count: int = self._wrapped._send_until_done(self._unsent)
        self._unsent = b""
        return count


def _is_not_ours(record: logging.LogRecord) -> bool:
    """urllib3 logs whole URLs, presigned ones too. This silences it for our requests alone."""
    return _exchange.get(None) is None


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        reader: Any = TimedReader(sock, _exchange.get())
        super().__init__(reader, *args, **kwargs)

    def _read_status(self) -> tuple[str, int, str]:
        """http.client skips a 100, but would take a 103 Early Hints for the answer."""
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 102 <= status < 200 else status, reason


class _Connection(HTTPConnection):
    response_class = _Response
    last_used = 0.0
    _gathered: list[bytes] | None = None

    def _new_conn(self) -> socket.socket:
        where = self._dns_host, self.port
        return _exchange.get().connect(*where, self.socket_options, self.source_address)

    def request(self, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> None:
        """Head and body leave in one write, and so in one packet."""
        gathered = self._gathered = [] if isinstance(body, bytes) else None
        try:
            super().request(method, url, body, *args, **kwargs)
        finally:
            self._gathered = None
        if gathered:
            self.send(b"".join(gathered))

    def send(self, data: Any) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
            return
        if self.sock is None:
            self.connect()
        assert self.sock is not None
        self.last_used = steady()
        _exchange.get().watch(self.sock)
        _exchange.get().limit(self.sock)
        super().send(data)


@functools.lru_cache(maxsize=None)
def _timed(kind: type[Any]) -> type[Any]:
    """A connection class that does what `kind` does (TLS, SOCKS), under the thread's exchange."""
    if issubclass(kind, _Connection):
        return kind
    return _Connection if kind is HTTPConnection else type(kind.__name__, (kind, _Connection), {})


class _Adapter(HTTPAdapter):
    _proxy = ""
    _used_pool: Any = None

    def proxy_headers(self, proxy: str) -> Any:
        return super().proxy_headers(self._proxy)  # requests 2.27.0 drops the login from `proxy`

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        # The one step that sees the pool in every version of requests.
        conn.ConnectionCls = _timed(conn.ConnectionCls)
        self._used_pool = conn
        super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]

    def close_idle_connections(self, idle_for: float) -> None:
        """The pool never would: it looks only at its newest."""
        pool, now = self._used_pool, steady()
        if pool is None:
            return
        kept, newest_first = pool.pool, []  # a closed pool has no queue
        with contextlib.suppress(queue.Empty):
            while kept is not None:
                newest_first.append(kept.get_nowait())
        idle = [
            connection
            for connection in filter(None, newest_first)  # None marks a free place
            if now - getattr(connection, "last_used", 0.0) >= idle_for
        ]
        for connection in reversed(newest_first):
            pool._put_conn(None if connection in idle else connection)
        for connection in idle:
            connection.close()


class _PlainAdapter(_Adapter):
    """With no user's code in it, every request has the same pool, and nobody reads cookies."""

    _pool: Any = None
    _prepared: Any = None

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        if self._pool is None:
            self._pool = super().get_connection_with_tls_context(*args, **kwargs)
        return self._pool

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        if conn is not self._prepared:
            super().cert_verify(conn, url, verify, cert)
            self._prepared = conn

    def request_url(self, request: Any, proxies: Any) -> Any:
        if proxies:
            return super().request_url(request, proxies)
        return "/" + request.url.split("/", 3)[3]

    def build_response(self, req: Any, resp: Any) -> Any:
        # We read only `raw`. The rest is what the `responses` library looks at.
        return SimpleNamespace(raw=resp, request=req, status_code=resp.status, headers=resp.headers)


def _own_copy(adapter: Any, proxy: str) -> Any:
    """The session's adapter with all its settings, but with our own pools and no retries."""
    if not isinstance(adapter, HTTPAdapter):
        return adapter
    theirs = type(adapter)
    kind = _PlainAdapter if theirs is HTTPAdapter else type(theirs.__name__, (_Adapter, theirs), {})
    own: Any = object.__new__(kind)
    vars(own).update(
        vars(adapter),
        poolmanager=_emptied(adapter.poolmanager),
        proxy_manager={url: _emptied(each) for url, each in adapter.proxy_manager.items()},
        max_retries=urllib3.Retry(0, read=False),
        _pool_maxsize=_POOL_SIZE,
        _pool_block=False,
        _proxy=proxy,
    )
    return own


def _emptied(manager: Any) -> Any:
    own = copy.copy(manager)
    own.connection_pool_kw = {**manager.connection_pool_kw, "maxsize": _POOL_SIZE, "block": False}
    own.pools = type(manager.pools)(10, dispose_func=lambda pool: pool.close())
    return own


# A proxy setting as people write it


_SCHEMES = ("http", "https", "socks4", "socks4a", "socks5", "socks5h")
_PROXY = re.compile(
    r"(?:(?:(\w+):)?//)?(?:(.*)@)?"  # scheme and login
    r"([\w.~%-]+|\[[0-9a-fA-F:.]+(?:%[\w.~%-]+)?\])(?::0*(\d{1,5})?)?"  # host and port
    r"(?:[/?#].*)?"  # requests ignores a path
)


def proxy_url(text: str) -> str:
    """With a scheme, and with its login escaped. No error quotes it: it may hold a password."""
    found = _PROXY.fullmatch(text.strip().strip("\"'"))
    if not found or int(found[4] or 0) > 65_535:
        raise _unusable("it must look like http://host:port or http://user:password@host:port")
    scheme, login, host, port = (found[1] or "http").lower(), found[2], found[3], found[4]
    if scheme not in _SCHEMES:
        raise _unusable(f"its scheme must be one of {', '.join(_SCHEMES)}")
    if scheme.startswith("socks"):
        try:
            importlib.import_module("socks")
        except ImportError as error:
            raise _unusable(f"a SOCKS proxy needs the package PySocks ({error})") from None
    if login:
        user, _, password = map(unquote, login.partition(":"))
        if scheme.startswith("http") and max(map(ord, user + password), default=0) > 255:
            raise _unusable("its login holds characters that a proxy login cannot")
        login = f"{quote(user, safe='')}:{quote(password, safe='')}@"
    return f"{scheme}://{login or ''}{host}{f':{port}' if port else ''}"


def _unusable(why: str) -> ConfigError:
    return ConfigError(
        f"the proxy (HTTPS_PROXY, HTTP_PROXY or the session's) cannot be used: {why}"
    )


class _NestedTlsSocket:
    """TLS inside the TLS of an https:// proxy, as a socket that need not block.

    urllib3 makes the connection, but its wrapper loses bytes when a write would block. So this
    takes over the wrapper's TLS state. One thread uses it at a time.
    """

    def __init__(self, wrapper: Any) -> None:
        self.socket, self._tls = wrapper.socket, wrapper.sslobj
        self._incoming, self._outgoing = wrapper.incoming, wrapper.outgoing
        self._unsent = b""  # encrypted
        self._taken = 0  # how many of the caller's bytes those stand for

    def __getattr__(self, name: str) -> Any:
        return getattr(self.socket, name)

    def send(self, data: bytes) -> int:
        """After a write that would block, call again with the same bytes first."""
        if not self._unsent:
            self._taken = self._tls.write(data[:_RECORD])
            self._unsent = self._outgoing.read()
        while self._unsent:
            count = self.socket.send(self._unsent)
            if not count:
                raise BlockingIOError
            self._unsent = self._unsent[count:]
        return self._taken

    def sendall(self, data: bytes) -> None:
        while data:
            data = data[self.send(data) :]

    def recv(self, count: int) -> bytes:
        """Reads every whole record that has come, since no selector would tell of those left."""
        data = b""
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                while len(data) < count and (piece := self._tls.read(count - len(data))):
                    data += piece
                return data
            if data:
                return data
            encrypted = self.socket.recv(_RECORD)
            if not encrypted:
                return b""
            self._incoming.write(encrypted)
