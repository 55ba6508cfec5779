"""What the operations of one session share."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any, Callable, MutableMapping, NamedTuple

from .._net.transport import Transport
from .._threads import Pool
from ..chat._history import History
from ..errors import BeeOSError
from ..journal._store import Journal

log = logging.getLogger("beeos.harness")


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    idempotent: bool


@dataclass
class Services:
    transport: Transport
    delivery_key: str | None = field(repr=False)
    journal: Journal
    fail: Callable[[BeeOSError], None]  # stops the harness
    # For what needs no worker: fetching keys, and reporting cancels, refusals and recoveries.
    background: Pool = field(default_factory=lambda: Pool("background", 8))
    on_cancel: Pool = field(default_factory=lambda: Pool("cancel-callback", 256))
    history: History = field(default_factory=History)
    failed_steps: set[tuple[str, int | None]] = field(default_factory=set)  # each is logged once
    has_route: dict[str, bool] = field(default_factory=dict)  # by step, as Cloud last showed


class _OperationLog(logging.LoggerAdapter):  # type: ignore[type-arg]
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        shown = repr((self.extra or {})["operation_id"]).replace("%", "_")
        return f"operation {shown}: {msg}", {**kwargs, "extra": self.extra}


def operation_log(operation_id: str) -> _OperationLog:
    return _OperationLog(log, {"operation_id": operation_id})
