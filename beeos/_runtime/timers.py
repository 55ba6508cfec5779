"""Calling back at given moments, on one thread that runs only while a timer is set.

Any thread may set and clear timers. One lock guards them. No callback runs under it, and the only
lock taken under it is the pool's.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from typing import Callable, Hashable

from .clock import steady
from .threads import Pool, call_each

_LONGEST_SLEEP = 3600.0


class Timers:
    def __init__(self, name: str) -> None:
        self._pool = Pool(name, 1)
        self._changed = threading.Condition(threading.Lock())
        self._numbers = itertools.count()
        self._number_of: dict[Hashable, int] = {}
        self._timers: dict[int, tuple[Hashable, Callable[[], object]]] = {}
        # A heap of moments and numbers. A cleared timer's entry stays until it is met.
        self._moments: list[tuple[float, int]] = []
        self._wake_at: float | None = None  # when the thread looks next; None if it has no job

    def __len__(self) -> int:
        return len(self._timers)

    def keep_thread(self) -> None:
        """Start the thread now, and keep it until `join`."""
        self._pool.keep_one()

    def set(self, key: Hashable, moment: float, callback: Callable[[], object]) -> None:
        """Replace the timer of this key. The moment is on the steady clock; do not block in it."""
        with self._changed:
            self._clear(key)
            number = self._number_of[key] = next(self._numbers)
            self._timers[number] = key, callback
            heapq.heappush(self._moments, (moment, number))
            if self._wake_at is None:
                self._wake_at = moment
                self._pool.submit(self._run)
            elif moment < self._wake_at:
                self._wake_at = moment
                self._changed.notify()

    def clear(self, key: Hashable) -> bool:
        """False if no timer of this key was still to fire."""
        with self._changed:
            was_set = key in self._number_of
            self._clear(key)
            return was_set

    def clear_all(self) -> None:
        with self._changed:
            for key in list(self._number_of):
                self._clear(key)

    def join(self, timeout: float) -> None:
        """Wait until every timer has fired and the thread has ended. It can be used again."""
        with self._changed:
            self._changed.notify()  # it may be sleeping for a timer that was cleared
        self._pool.join(timeout)

    def _clear(self, key: Hashable) -> None:
        if key in self._number_of:
            del self._timers[self._number_of.pop(key)]
            if len(self._moments) > 2 * len(self._timers) + 64:
                self._moments = sorted(each for each in self._moments if each[1] in self._timers)

    def _run(self) -> None:
        while callback := self._wait_for_next():
            call_each([callback])
            del callback  # or it would stay in memory through the wait

    def _wait_for_next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._moments:
                moment, number = self._moments[0]
                if number not in self._timers:
                    heapq.heappop(self._moments)
                elif moment > steady():
                    self._wake_at = moment
                    self._changed.wait(min(moment - steady(), _LONGEST_SLEEP))
                else:
                    key, callback = self._timers[number]
                    self._clear(key)
                    return callback
            self._wake_at = None
            return None
