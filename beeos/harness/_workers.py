"""The threads that operations run on, shared so that no conversation waits for another's trouble.

A worker starts an operation, runs its handler and reports it. Starting and reporting only wait for
Cloud. If that takes long, the operation is slow: it goes on, but other work gets its worker's
place, and its delivery no longer counts against the prefetch.

An outcome that is decided without a worker, such as a cancel, goes to a reporter. Each conversation
has one reporter at a time, however many of its reports are failing.

Workers, reporters and the timer come here. The lock guards the two sets, and the scheduler's is
taken inside it.
"""

from __future__ import annotations

import contextlib
import threading
from functools import partial
from typing import Callable, Hashable, Iterator

from .._runtime.clock import steady
from .._runtime.scheduler import MAX_ASIDE, Scheduler, Slot, Work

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
