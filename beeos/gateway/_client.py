"""The gateway's groups of calls, and the two raw calls. Any thread may make them."""

from __future__ import annotations

from typing import Any, Mapping

from typing_extensions import Literal

from .. import backoff
from .._net.caller import HttpClient, granted
from .._net.http import OnRetry
from .._net.response import Response
from .._net.scope import ONCE, LeaseSource
from .._net.transport import Transport
from .._runtime.callbacks import blocking
from ..wire._routes import raw_route
from . import _groups
from ._files import Files, OperationFiles


class Client(HttpClient):
    """Only operation files and `lease_request` need `leases`."""

    def __init__(self, transport: Transport, leases: LeaseSource | None = None) -> None:
        super().__init__(transport, leases)

    @property
    def files(self) -> Files:
        """List, upload and download the agent's files."""
        return Files(self._core)

    @property
    def agents(self) -> _groups.Agents:
        """Read, change and declare agents."""
        return _groups.Agents(self._core)

    @property
    def a2a(self) -> _groups.A2a:
        """Find and call other agents."""
        return _groups.A2a(self._core)

    @property
    def channels(self) -> _groups.Channels:
        """Open channels."""
        return _groups.Channels(self._core)

    @property
    def events(self) -> _groups.Events:
        """Publish events."""
        return _groups.Events(self._core)

    @property
    def bridge(self) -> _groups.Bridge:
        """Find the terminal bridge."""
        return _groups.Bridge(self._core)

    @property
    def tokens(self) -> _groups.Tokens:
        """Mint canvas and messaging tokens."""
        return _groups.Tokens(self._core)

    @property
    def connectors(self) -> _groups.Connectors:
        """Call MCP connectors."""
        return _groups.Connectors(self._core)

    @property
    def automations(self) -> _groups.Automations:
        """Create and run automations."""
        return _groups.Automations(self._core)

    def operation(self, operation_id: str, *, grant: str | None = None) -> OperationFiles:
        """One operation's files and runtime resources. A handler has this as `call.files`."""
        return OperationFiles(self._core, operation_id, grant)

    def signed_request(
        self,
        method: str,
        path: str,
        *,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        retry: backoff.BackoffPolicy | Literal[False] | None = None,
        on_retry: OnRetry | None = None,
        timeout: float | None = None,
    ) -> Response:
        """Call a signed route that has no method here. `body` is JSON, or bytes sent as they are.

        A GET, an `idempotent` call or one with an Idempotency-Key is retried, unless `retry=False`.
        """
        return self._core.request(
            raw_route(method, path, "gateway", "signed", idempotent),
            body=body,
            query=query,
            headers=headers,
            retry=ONCE if retry is False else retry,
            on_retry=blocking(on_retry),
            timeout=timeout,
        )

    def lease_request(
        self,
        method: str,
        path: str,
        *,
        service: Literal["message", "gateway"] = "message",
        grant: str | None = None,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        idempotent: bool = False,
        retry: backoff.BackoffPolicy | Literal[False] | None = None,
        on_retry: OnRetry | None = None,
        timeout: float | None = None,
    ) -> Response:
        """As `signed_request`, with the lease's credential, to either service."""
        route = raw_route(method, path, service, "lease", idempotent)
        return self._core.request(
            route,
            body=body,
            query=query,
            headers={**(headers or {}), **granted(grant)},
            retry=ONCE if retry is False else retry,
            on_retry=blocking(on_retry),
            timeout=timeout,
        )
