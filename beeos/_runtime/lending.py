"""A scheduler with no worker of its own for the user's code: the program lends it a thread.

It has one place, and only while a thread is in `lend`. The oldest work that is ready takes it, and
runs on a worker as always. That worker hands the user's part to the lender, with `call`, and waits.
So the lender does not start or report work, and work that waits long for Cloud steps aside, which
sets the lender free.

Ctrl-C can land on the lender between any two lines. So the worker relies on nothing but a plain
lock, which `with` always releases, to learn that the lender is done.

The scheduler's lock guards all that is here. A job's `running` lock is taken before it.
"""

from __future__ import annotations

import contextvars
import math
import threading
from functools import partial
from typing import Any, Callable, Iterable, TypeVar

from ..errors import Cancelled, ConfigError
from .host import steady, wait_in_steps
from .scheduler import Scheduler, Slot
from .threads import WatchedEvent, as_own_thread

_T = TypeVar("_T")

_LONGEST_HOLD = 5.0  # seconds that a lender waits for work which has the place and does not go on


class _Job:
    def __init__(self, slot: Slot, function: Callable[[], Any]) -> None:
        self.slot, self.function = slot, function
        self.running = threading.Lock()
        self.results: list[Any] = []  # has one, unless the function was interrupted


class LendingScheduler(Scheduler):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._changed = threading.Condition(self._lock)
        self._lending = threading.Lock()  # held by the lender
        self._job: _Job | None = None  # until a lender takes it
        self._is_offering = False  # the place, to one piece of work
        self._is_refusing = False  # no more work is begun
        self.is_in_job = False

    def lend(self, timeout: float | None) -> Any:
        """Run one job on this thread, and give its result. None if there is none in time."""
        if self._lending.locked():
            raise ConfigError("run_next is running already, here or on another thread")
        deadline = math.inf if timeout is None else steady() + timeout
        with self._lending, as_own_thread():
            while job := self._wait_for_job(deadline):
                if self._run(job):
                    with self._lock:  # so that the next in its lane is ready for the next call
                        self._wait(self._is_idle, _LONGEST_HOLD)
                    return job.results[0]
        return None

    def refuse_more(self) -> None:
        self._is_refusing = True
        self._notify()

    def call(self, slot: Slot, function: Callable[[], _T], stop: WatchedEvent) -> _T:
        """Raises Cancelled if `stop` comes before a lender, or if the lender is interrupted."""
        job = _Job(slot, function)
        with stop.watched_by(self._notify), self._lock:
            if not stop.is_set():
                self._job = job
                self._changed.notify_all()
            while self._job is job and not stop.is_set():
                self._changed.wait(1)  # an interrupted lender may not have notified
            if self._job is job:
                self._job = None
        with job.running:
            if not job.results:
                raise Cancelled("it was stopped before its turn, or its thread was interrupted")
        result: _T = job.results[0]
        return result

    def _wait_for_job(self, deadline: float) -> _Job | None:
        def has_news() -> object:
            return self._job or self._ready or self._returning or self._is_refusing

        with self._lock:
            while True:
                self._wait(has_news, deadline - steady())
                if self._is_refusing:
                    return None
                if not self._job:
                    self._offer_place()
                if self._job or steady() >= deadline:
                    return self._job

    def _offer_place(self) -> None:
        """Under the lock. Let one piece of work in, and wait until it has a job or is gone."""
        try:
            self._is_offering = True
            self._fill_places()
            self._wait(lambda: self._job or self._is_idle(), _LONGEST_HOLD)
        finally:
            self._is_offering = False

    def _run(self, job: _Job) -> bool:
        """False if its worker has taken it back."""
        with job.running:
            with self._lock:
                if self._job is not job:
                    return False
                self._job = None
                self._changed.notify_all()
            try:
                job.slot.lender, self.is_in_job = threading.current_thread(), True
                job.results.append(contextvars.copy_context().run(job.function))
            finally:
                job.slot.lender, self.is_in_job = None, False
        return True

    def _is_idle(self) -> bool:
        return self._is_refusing or (not self._asked and self._running == len(self._aside))

    def _wait(self, condition: Callable[[], object], timeout: float) -> None:
        wait_in_steps(partial(self._changed.wait_for, condition), timeout)

    def _notify(self) -> None:
        with self._lock:
            self._changed.notify_all()

    # Where it differs from its base. All of these run under the lock.

    def _free_places(self) -> int:
        return int(self._is_offering) + len(self._aside) - self._running

    def _choose(self, slots: Iterable[Slot]) -> Slot:
        self._is_offering = False
        slot = min(slots, key=lambda each: each.entered_at)
        if slot in self._aside:
            slot.patience *= 2  # or work that is always a little slow might never get to its job
        return slot

    def _let_back_in(self) -> None:
        """Every change of the work that is ready, running or aside ends here."""
        super()._let_back_in()
        self._changed.notify_all()
