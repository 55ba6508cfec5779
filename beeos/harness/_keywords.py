"""The keywords of `Harness`, for editors and type checkers. `_settings` checks their values."""

from __future__ import annotations

import os
from typing import Any, Callable, Mapping, Sequence

import requests
from typing_extensions import Literal, TypedDict

from ..backoff import BackoffPolicy
from ..keys import Key


class Keywords(TypedDict, total=False):
    gateway_url: str | None
    message_url: str | None
    instance_id: str | None
    key_file: str | os.PathLike[str] | None
    state_dir: str | os.PathLike[str] | None
    journal: Literal["disk", "memory"] | None
    delivery_key: str | Callable[[], str] | None
    allow_http: bool | None
    workers: int | None
    prefetch: int | None
    renew_interval: float | None
    drain_timeout: float | None
    cancel_grace: float | None
    patch_interval: float | None
    grants: Literal["verify", "require", "off"] | None
    agent_name: str | None
    realtime: bool | None
    standby: bool | None
    relay: bool | None
    terminal: str | Sequence[str] | Literal[False] | None
    health_port: int | None
    health_host: str | None
    key: Key | None
    session: requests.Session | None
    agents: Sequence[Mapping[str, Any]]
    agent_sync: Mapping[str, Any] | None
    capabilities: Sequence[str]
    fenced_retry: BackoffPolicy | None
    handler_identity: str | None
    contract_revision: str
    manifest_digest: str
