"""The public face of the HTTP path."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .. import backoff
from .._runtime.callbacks import blocking
from .._runtime.face import Face
from ..errors import ConfigError
from ..keys import Key
from ..wire._routes import base_url
from .http import Http, OnRetry
from .scope import ONCE

if TYPE_CHECKING:
    import requests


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
