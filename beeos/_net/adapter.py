"""How to reach one origin: a requests adapter, with proxy and CA settings resolved once."""

from __future__ import annotations

import ipaddress
import os
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, select_proxy
from urllib3.util import Retry

from ..errors import ConfigError
from .flight import under_flights

_POOL_SIZE = 256  # connections kept for reuse; a request never waits for one


class _Adapter(HTTPAdapter):
    """Serves one origin with fixed settings, so what requests works out per call is done once."""

    _pool: Any = None
    _prepared: Any = None

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        self._pool = self._pool or super().get_connection_with_tls_context(*args, **kwargs)
        return self._pool

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        # The one step that sees the pool in every version of requests.
        if conn is not self._prepared:
            conn.ConnectionCls = under_flights(conn.ConnectionCls)
            super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]
            self._prepared = conn

    def request_url(self, request: Any, proxies: Any) -> Any:
        if proxies:
            return super().request_url(request, proxies)
        return "/" + request.url.split("/", 3)[3]

    def close(self) -> None:
        super().close()
        if self._pool:
            self._pool.close()  # urllib3 2 leaves that to the garbage collector


class _PlainAdapter(_Adapter):
    """With no user's adapter to look at it, a `requests.Response` and its cookies are waste."""

    def build_response(self, req: Any, resp: Any) -> Any:
        # We read only `raw`. The rest is what the `responses` library looks at.
        return SimpleNamespace(raw=resp, request=req, status_code=resp.status, headers=resp.headers)


class Way(NamedTuple):
    adapter: Any
    verify: Any
    cert: Any
    proxies: dict[str, str]

    def close(self) -> None:
        if isinstance(self.adapter, _Adapter):
            self.adapter.close()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def way_to(origin: str, session: requests.Session) -> Way:
    proxy, verify = select_proxy(origin, session.proxies), session.verify
    if session.trust_env:
        if proxy is None and not is_loopback(urlsplit(origin).hostname or ""):
            proxy = select_proxy(origin, get_environ_proxies(origin))
        if verify is True:
            verify = os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("CURL_CA_BUNDLE") or True
    if origin.startswith("https") and isinstance(verify, str) and not os.path.exists(verify):
        raise ConfigError(f"the CA bundle {verify} does not exist; check REQUESTS_CA_BUNDLE")
    adapter = _private_copy(session.get_adapter(origin + "/"))
    return Way(adapter, verify, session.cert, {"all": proxy} if proxy else {})


def _private_copy(adapter: Any) -> Any:
    """The session's adapter with its overrides, but with our own pools and no retries."""
    if not isinstance(adapter, HTTPAdapter):
        return adapter
    theirs = type(adapter)
    kind = _PlainAdapter if theirs is HTTPAdapter else type(theirs.__name__, (theirs, _Adapter), {})
    copy: Any = object.__new__(kind)
    vars(copy).update(vars(adapter), proxy_manager={}, max_retries=Retry(0, read=False))
    copy.init_poolmanager(1, _POOL_SIZE, block=False)
    return copy
