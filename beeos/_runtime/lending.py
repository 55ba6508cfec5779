"""A scheduler with no worker of its own for the user's code: the program lends it a thread.

It has one place, and only while a thread is in `lend`. The oldest work that is ready takes it, and
runs on a worker as always. That worker hands the user's part to the lender, with `call`, and waits.
So the lender never talks to Cloud for us, and work that waits long for Cloud steps aside, which
sets the lender free. Nor can Ctrl-C, which lands on the lender, cut one of the SDK's steps in half.

The scheduler's lock guards all that is here. The user's part runs outside it.
"""

from __future__ import annotations

import contextvars
import math
import threading
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Callable, Iterable, NamedTuple, TypeVar

from ..errors import Cancelled, ConfigError
from .host import steady, wait_in_steps
from .scheduler import Scheduler, Slot
from .threads import WatchedEvent, as_own_thread

_T = TypeVar("_T")

_LONGEST_HOLD = 5.0  # seconds that a lender waits for work which has the place and does not go on


class _Job(NamedTuple):
    slot: Slot
    function: Callable[[], Any]
    outcome: Future[Any]


class LendingScheduler(Scheduler):
    def __init__(self, *options: Any) -> None:
        super().__init__(*options)
        self._changed = threading.Condition(self._lock)
        self._lending = threading.Lock()  # held by the lender
        self._job: _Job | None = None
        self._is_refusing = False  # no more work is begun
        self.is_in_job = False

    def lend(self, timeout: float | None) -> Any:
        """Run one job on this thread, and give its result. None if there is none in time."""
        if not self._lending.acquire(blocking=False):
            raise ConfigError("run_next is running already, here or on another thread")
        try:
            with as_own_thread():
                job = self._wait_for_job(math.inf if timeout is None else steady() + timeout)
                return job and self._run(job)
        finally:
            self._lending.release()

    def refuse_more(self) -> None:
        with self._changed:
            self._is_refusing = True
            self._changed.notify_all()

    def call(self, slot: Slot, function: Callable[[], _T], stop: WatchedEvent) -> _T:
        """Raises Cancelled if `stop` comes before a lender, or if the lender is interrupted."""
        job = _Job(slot, function, Future())
        with stop.watched_by(job.outcome.cancel):
            with self._changed:
                if stop.is_set():
                    raise Cancelled("it was stopped before its turn")
                self._job = job
                self._changed.notify_all()
            try:
                result: _T = job.outcome.result()
                return result
            except CancelledError:
                raise Cancelled("it was stopped before its turn") from None

    def _wait_for_job(self, deadline: float) -> _Job | None:
        def has_news() -> object:
            return self._job or self._ready or self._returning or self._is_refusing

        with self._changed:
            while True:
                self._wait(has_news, deadline - steady())
                if self._is_refusing:
                    return None
                if not self._job:
                    self._offer_place()
                job, self._job = self._job, None
                if job and job.outcome.set_running_or_notify_cancel():
                    return job
                if steady() >= deadline:
                    return None

    def _offer_place(self) -> None:
        """Under the lock. Let one piece of work in, and wait until it has a job or is gone."""
        self._workers = 1
        try:
            self._fill_places()
            self._wait(lambda: self._job or self._is_idle(), _LONGEST_HOLD)
        finally:
            self._workers = 0

    def _run(self, job: _Job) -> Any:
        try:
            job.slot.lender, self.is_in_job = threading.current_thread(), True
            result = contextvars.copy_context().run(job.function)
            job.outcome.set_result(result)
        finally:
            job.slot.lender, self.is_in_job = None, False
            if not job.outcome.done():
                job.outcome.set_exception(Cancelled("its thread was interrupted"))
        with self._changed:  # so that the next in its lane is ready for the next call
            self._wait(self._is_idle, _LONGEST_HOLD)
        return result

    def _is_idle(self) -> bool:
        return self._is_refusing or (not self._asked and self._running == len(self._aside))

    def _wait(self, condition: Callable[[], object], timeout: float) -> None:
        wait_in_steps(partial(self._changed.wait_for, condition), timeout)

    # Where it differs from its base. All of these run under the lock.

    def _choose(self, slots: Iterable[Slot]) -> Slot:
        self._workers = 0  # an offer is for one
        slot = min(slots, key=lambda each: each.entered_at)
        if slot in self._aside:
            slot.patience *= 2  # or work that is always a little slow might never get to its job
        return slot

    def _let_back_in(self) -> None:
        """Every change of the work that is ready, running or aside ends here."""
        super()._let_back_in()
        self._changed.notify_all()
