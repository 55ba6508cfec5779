"""What the operations of one session share, and how long each of them took.

Any thread may use these. The pools, the journal and the histories have locks of their own, and so
do the timings. A race on `failed_steps` or `has_route` costs at most a log line or a request.
"""

from __future__ import annotations

import bisect
import copy
import logging
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Hashable, MutableMapping, NamedTuple, Sequence

from .._net.http import Transport
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.lending import LendingScheduler
from .._runtime.scheduler import Scheduler, Work
from .._runtime.threads import Pool, WatchedEvent
from ..chat._history import History
from ..errors import BeeOSError
from ..journal import Journal
from ..wire._routes import METHODS, REQUEST
from ._invoker import Invoker, Wrapper
from ._settings import Settings

log = logging.getLogger("beeos.harness")


class Handler(NamedTuple):
    function: Callable[[Any], Any]
    idempotent: bool
    took_effect: bool = True  # what a cancel or a clear answers if the function gives None


class Services:
    """A worker starts an operation, runs its handler and reports it.

    An outcome that is decided without a worker, such as a cancel, goes to a reporter. Each
    conversation has one reporter at a time, however many of its reports are failing.

    An errand, such as fetching keys or reading rows, has threads of its own, so that no report
    waits for one. It is one try at a time, with a timer between two tries.
    """

    def __init__(
        self,
        transport: Transport,
        settings: Settings,
        wrappers: Sequence[Wrapper],
        on_room: Callable[[], object],
        fail: Callable[[BeeOSError], None],
    ) -> None:
        self.transport, self.http, self.settings = transport, core_of(transport), settings
        self.fail = fail  # stops the harness
        self.closed = WatchedEvent()  # set at the end of the drain, when no more work is taken
        self.journal = Journal(settings.state_dir if settings.journal == "disk" else None)
        self.invoker = Invoker(settings.workers, wrappers)
        self.workers = (Scheduler if settings.workers else LendingScheduler)(
            settings.workers, settings.cancel_grace, "worker", self.invoker.stack_of, on_room
        )
        self.reporters = Scheduler(256, name="reporter")
        self.errands = Scheduler(4_096, name="errand")  # more than there can be lanes
        self.timers, self.timings = self.workers.timers, Timings()
        self.on_cancel = Pool("cancel-callback", 256)
        # Prompts and requests are read through different routes, which may not share cursors.
        self.conversations, self.channels = History(), History()
        self.failed_steps: set[tuple[str, int | None]] = set()  # each is logged once
        self.has_route: dict[str, bool | None] = {}  # by step, as last shown

    def keep_threads(self, ending: ExitStack) -> None:
        """Keep enough for one prompt to stream, end and be stopped, if the system refuses more."""
        # One sender has the reply, and one has `started` and the progress.
        for pool, count in (self.http.senders, 2), (self.on_cancel, 1):
            ending.callback(pool.join, 2)
            pool.keep(count)
        ending.callback(self.invoker.close)
        for scheduler in (self.errands, self.reporters, self.workers):
            ending.callback(scheduler.close, 2)
            scheduler.keep_worker()
        self.timers.keep_thread()

    def plan_errand(self, seconds: float, key: Hashable, lane: Hashable, work: Work) -> None:
        """Run an errand in its lane after a while, in place of any with the same key."""
        self.timers.set(key, steady() + seconds, partial(self.errands.submit, lane, work))


class _OperationLog(logging.LoggerAdapter):  # type: ignore[type-arg]
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        shown = repr((self.extra or {})["operation_id"]).replace("%", "_")
        return f"operation {shown}: {msg}", {**kwargs, "extra": self.extra}


def operation_log(operation_id: str) -> _OperationLog:
    return _OperationLog(log, {"operation_id": operation_id})


BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)  # seconds


@dataclass
class Timeline:
    """Moments on the steady clock. Those that never came stay None."""

    operation_id: str
    method: str
    conversation_id: str | None
    arrived_at: float = field(default_factory=steady)
    began_at: float | None = None  # its handler
    first_text_at: float | None = None  # when Cloud had stored that


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))  # by bucket
    total: float = 0.0


class Timings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._histograms: dict[tuple[str, str], Histogram] = {}  # by kind of time, and method

    def histograms(self) -> dict[tuple[str, str], Histogram]:
        with self._lock:
            return copy.deepcopy(self._histograms)

    def record(self, timeline: Timeline, outcome: str) -> None:
        """All three times count from the operation's arrival."""
        moments = {
            "wait": timeline.began_at,
            "first_text": timeline.first_text_at,
            "duration": steady(),
        }
        times = {kind: at - timeline.arrived_at for kind, at in moments.items() if at is not None}
        # Cloud may name any method, and each label would be kept for ever.
        method = timeline.method if timeline.method in (*METHODS, REQUEST) else "other"
        with self._lock:
            for kind, seconds in times.items():
                if (kind, method) not in self._histograms:
                    self._histograms[kind, method] = Histogram()
                histogram = self._histograms[kind, method]
                histogram.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
                histogram.total += seconds
        if log.isEnabledFor(logging.INFO):
            id, conversation_id = timeline.operation_id, timeline.conversation_id
            fields = {"method": method, "conversation_id": conversation_id, "outcome": outcome}
            rounded = {kind: round(seconds, 3) for kind, seconds in times.items()}
            log.info(
                "operation %r ended: method=%s conversation=%r outcome=%s %s",
                id,
                method,
                conversation_id,
                outcome,
                " ".join(f"{kind}={seconds:.3f}s" for kind, seconds in times.items()),
                extra={"operation_id": id, "summary": {**fields, **rounded}},
            )
