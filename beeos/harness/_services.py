"""What the operations of one started harness share."""

from __future__ import annotations

import logging
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, MutableMapping, NamedTuple

from .. import chat, delivery, gateway, lease
from .._net.clock import CloudClock
from .._threads import Pool
from ..errors import BeeOSError
from ..journal._store import Journal

if TYPE_CHECKING:
    from ._run import Run

log = logging.getLogger("beeos.harness")


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    idempotent: bool


class ThreadLease(threading.local):
    """The harness's lease; on a thread that is inside a handler, only that run's."""

    run: Run | None = None

    def __init__(self, leases: lease.Client) -> None:
        self._leases = leases

    def current(self) -> lease.Lease:
        return (self.run or self._leases).current()

    def fence(self) -> None:
        """For calls and frames that carry no lease, and so would outlive a handler's."""
        if self.run:
            self.run.tickets[0].current()


@dataclass
class Services:
    delivery: delivery.Client
    chat: chat.Client
    gateway: gateway.Client
    clock: CloudClock
    thread_lease: ThreadLease
    journal: Journal
    fail: Callable[[BeeOSError], None]  # stops the harness
    # Settles what no worker is settling: cancels, deadlines, refusals and recovery.
    control: Pool = field(default_factory=lambda: Pool("control", 8))
    _logged: set[tuple[str, int | None]] = field(default_factory=set)

    def is_news(self, step: str, status: int | None) -> bool:
        news = (step, status) not in self._logged
        self._logged.add((step, status))
        return news


class _OperationLog(logging.LoggerAdapter):  # type: ignore[type-arg]
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        shown = repr((self.extra or {})["operation_id"]).replace("%", "_")
        return f"operation {shown}: {msg}", {**kwargs, "extra": self.extra}


def operation_log(operation_id: str) -> _OperationLog:
    return _OperationLog(log, {"operation_id": operation_id})
