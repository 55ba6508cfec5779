"""The threads that send what no caller waits for, such as a reply's patches. Any thread may call.

What a user is waiting to see goes out at once. The middles of replies take turns at a rate that
all of them share, and have threads of their own, so they never stand in the way of the rest.
A job sends one request. Until its turn comes it is only a timer, and holds no thread.

The lock guards the moment of the next free turn, and nothing is called while it is held.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import Callable

from .._runtime.clock import steady
from .._runtime.threads import Pool
from .._runtime.timers import Timers

TURNS_A_SECOND = 300

Job = Callable[[], object]


class Senders:
    """`interval` is the least time between two patches of one reply. With 0, nothing is paced."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.at_once = Pool("sender", 256)
        self._paced = Pool("paced-sender", 256)
        self._timers = Timers("pacer")
        self._lock = threading.Lock()
        self._next_turn = 0.0

    def keep_threads(self) -> None:
        """Keep a thread of each kind until `join`, in case the system refuses more."""
        self.at_once.keep_one()
        self._paced.keep_one()
        self._timers.keep_thread()

    def in_turn(self, job: Job, earliest: float) -> None:
        """Run a job at its turn, and not before `earliest`. That replaces any turn that it had."""
        self.withdraw(job)
        now = turn = steady()
        if self.interval:
            with self._lock:
                turn = max(self._next_turn, now)
                self._next_turn = turn + 1 / TURNS_A_SECOND
        if max(turn, earliest) > now:
            self._timers.set(job, max(turn, earliest), partial(self._paced.submit, job))
        else:
            self._paced.submit(job)

    def withdraw(self, job: Job) -> None:
        """Give up a job's turn. One whose turn has come runs all the same."""
        if self._timers.clear(job):
            with self._lock:  # or replies that flush often would use up turns that they never take
                self._next_turn -= 1 / TURNS_A_SECOND

    def join(self, timeout: float) -> None:
        """Let the jobs finish, and those that they lead to. A later job starts new threads."""
        deadline = steady() + timeout
        while True:
            for part in (self._timers, self.at_once, self._paced):
                part.join(deadline - steady())
            is_busy = self._timers or self.at_once.has_threads or self._paced.has_threads
            if not is_busy or steady() >= deadline:
                return
