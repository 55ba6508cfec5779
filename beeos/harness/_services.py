"""What the operations of one session share. Any thread may use it.

The pools, the journal and the history have locks of their own. The two collections need none:
a race on them costs at most a log line or a request.
"""

from __future__ import annotations

import bisect
import contextlib
import copy
import logging
import threading
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Callable, Hashable, Iterator, MutableMapping, NamedTuple

from .._net.http import Transport
from .._runtime.host import steady
from .._runtime.scheduler import MAX_ASIDE, Scheduler, Slot, Work
from .._runtime.threads import Pool
from ..errors import BeeOSError
from ..journal import Journal
from ..wire._routes import METHODS, REQUEST
from ._invoker import Invoker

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


# The threads that operations run on, shared so that no conversation waits for another's trouble.
#
# A worker starts an operation, runs its handler and reports it. Starting and reporting only wait
# for Cloud. If that takes long, the operation is slow: it goes on, but other work gets its worker's
# place, and its delivery no longer counts against the prefetch.
#
# An outcome that is decided without a worker, such as a cancel, goes to a reporter. Each
# conversation has one reporter at a time, however many of its reports are failing.
#
# Workers, reporters and the timer come here. The lock guards the two sets, and the scheduler's is
# taken inside it.


SLOW_AFTER = 0.5  # seconds
MAX_WAITING = 1_000  # operations that wait for their conversation, beyond the prefetch
_MAX_REPORTERS = 256


class Workers:
    """`on_room()` is called when `spare_deliveries` has grown."""

    def __init__(
        self,
        count: int,
        grace: float,
        on_room: Callable[[], object],
        stack_of: Callable[[threading.Thread], str],
    ) -> None:
        self.scheduler = Scheduler(count, grace, stack_of=stack_of)
        self._reporters = Scheduler(_MAX_REPORTERS, name="reporter")
        self._on_room = on_room
        self._lock = threading.Lock()
        self._with_cloud: set[Slot] = set()  # being started or reported
        self._slow: set[Slot] = set()  # those of them that have taken long

    @property
    def spare_deliveries(self) -> int:
        """How many of the held deliveries need no worker now. It takes no lock."""
        return min(self.scheduler.waiting, MAX_WAITING) + min(len(self._slow), MAX_ASIDE)

    def keep_threads(self) -> None:
        self.scheduler.keep_worker()
        self.scheduler.keep_timer()
        self._reporters.keep_worker()

    def close(self) -> None:
        self.scheduler.close(1.5)
        self._reporters.close(2)

    def report(self, lane: Hashable, work: Work) -> None:
        """Give work to the reporter of its conversation."""
        slot = self._reporters.enter(lane, "report")

        def run() -> None:
            try:
                work()
            finally:
                self._reporters.leave(slot)

        self._reporters.run(slot, run)

    @contextlib.contextmanager
    def waiting_for_cloud(self, slot: Slot) -> Iterator[None]:
        timer = slot, "slow"
        mark_slow = partial(self._mark_slow, slot, threading.current_thread())
        with self._lock:
            self._with_cloud.add(slot)
        self.scheduler.set_timer(timer, steady() + SLOW_AFTER, mark_slow)
        try:
            yield
        finally:
            self.scheduler.clear_timer(timer)
            with self._lock:
                self._with_cloud.discard(slot)
                self._slow.discard(slot)

    def _mark_slow(self, slot: Slot, thread: threading.Thread) -> None:
        with self._lock:
            if slot not in self._with_cloud:
                return
            self._slow.add(slot)
            if slot.worker is thread:  # a reporter may be waiting while the handler still runs
                self.scheduler.step_aside(slot)
        self._on_room()


# How long each operation took: a line in the log, and histograms for /metrics.
#
# Whichever thread ends an operation comes here. The lock guards the histograms.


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
