"""What the operations of one session share. Any thread may use it.

The pools, the journal and the history have locks of their own. The two collections need none:
a race on them costs at most a log line or a request.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Callable, MutableMapping, NamedTuple

from .._net.transport import Transport
from .._runtime.threads import Pool
from ..errors import BeeOSError
from ..journal._store import Journal
from ._invoker import Invoker
from ._timings import Timings
from ._workers import Workers

if TYPE_CHECKING:
    from ..chat._history import History

log = logging.getLogger("beeos.harness")


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    idempotent: bool
    took_effect: bool = True  # what a cancel or a clear answers if the function gives None


@dataclass
class Services:
    transport: Transport
    delivery_key: str | Callable[[], str] | None = field(repr=False)
    journal: Journal
    workers: Workers
    invoker: Invoker
    timings: Timings
    fail: Callable[[BeeOSError], None]  # stops the harness
    # For the session's own calls, each of which takes one thread: fetching keys, declaring agents.
    background: Pool = field(default_factory=lambda: Pool("background", 8))
    on_cancel: Pool = field(default_factory=lambda: Pool("cancel-callback", 256))
    failed_steps: set[tuple[str, int | None]] = field(default_factory=set)  # each is logged once
    has_route: dict[str, bool | None] = field(default_factory=dict)  # by step, as last shown

    @cached_property
    def history(self) -> History:
        from ..chat._history import History

        return History()


class _OperationLog(logging.LoggerAdapter):  # type: ignore[type-arg]
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        shown = repr((self.extra or {})["operation_id"]).replace("%", "_")
        return f"operation {shown}: {msg}", {**kwargs, "extra": self.extra}


def operation_log(operation_id: str) -> _OperationLog:
    return _OperationLog(log, {"operation_id": operation_id})
