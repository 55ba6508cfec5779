"""Runs work on a bounded number of workers, in order within each lane, and keeps timers.

A lane is a queue, such as one conversation's, and a slot is a place in it. Only the first slot of a
lane runs its work, and those behind it hold no worker. A slot keeps its place, with or without
work, until it is left. Work that only waits may step aside, so that other work takes its place.

Any thread may call. Work runs on the `worker` threads, and timers on the `timer` thread. One lock
guards the lanes, every slot and the counts. Neither work nor a timer's callback runs under it, and
the only locks taken under it are the timers' and the pool's.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import threading
from collections import OrderedDict, deque
from functools import partial
from typing import Callable, Hashable

from .host import steady
from .threads import Pool, call_each

# Calling back at given moments, on one thread that runs only while a timer is set.
#
# Any thread may set and clear timers. One lock guards them. No callback runs under it, and the only
# lock taken under it is the pool's.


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


log = logging.getLogger("beeos.harness")

Work = Callable[[], object]

MAX_ASIDE = 256


class Slot:
    """Its scheduler's lock guards it."""

    def __init__(self, lane: Hashable, name: str) -> None:
        self.lane, self.name = lane, name
        self.work: Work | None = None  # until a worker takes it
        self.worker: threading.Thread | None = None  # while the work runs
        self.left = False
        self.entered_at = steady()


class Scheduler:
    """Work that goes on for `grace` seconds after its slot was left is stuck.

    Its lane then moves on, and up to `workers` stuck workers are replaced.
    """

    def __init__(
        self,
        workers: int,
        grace: float = math.inf,
        name: str = "worker",
        stack_of: Callable[[threading.Thread], str] = lambda worker: "",
    ) -> None:
        self._workers, self._grace, self._stack_of = workers, grace, stack_of
        self._pool = Pool(name, 2 * workers + MAX_ASIDE)
        self._timers = Timers("timer")
        self._lock = threading.RLock()
        self._lanes: dict[Hashable, deque[Slot]] = {}
        self._ready: OrderedDict[Slot, None] = OrderedDict()  # waiting only for a worker
        self._busy = 0  # workers, those that are stuck or aside included
        self._aside: set[Slot] = set()
        self._closed = False
        self.stuck: set[Slot] = set()
        self.waiting = 0  # slots that are behind another in their lane

    def keep_worker(self) -> None:
        """Keep a thread until `close`, so that work still runs if the system refuses more."""
        self._pool.keep_one()

    def keep_timer(self) -> None:
        """The same for the timer thread."""
        self._timers.keep_thread()

    def close(self, timeout: float) -> None:
        """Stop the timers, and wait up to `timeout` seconds for the workers."""
        with self._lock:
            self._closed = True
            self._timers.clear_all()
        self._timers.join(1)
        self._pool.join(timeout)

    def enter(self, lane: Hashable, name: str) -> Slot:
        """Take the last place in a lane. `name` is for the log."""
        slot = Slot(lane, name)
        with self._lock:
            if lane in self._lanes:
                self.waiting += 1
            self._lanes.setdefault(lane, deque()).append(slot)
        return slot

    def run(self, slot: Slot, work: Work | None) -> None:
        """Give a slot its work, or with None take back work that has not begun."""
        with self._lock:
            if not slot.left:
                slot.work = work
                self._ready.pop(slot, None)
                self._mark_if_ready(slot)
                self._add_worker()

    def leave(self, slot: Slot) -> None:
        """Give up a place. If its work is running, the lane waits for that, up to the grace."""
        with self._lock:
            if slot.left:
                return
            slot.left, slot.work = True, None
            self._ready.pop(slot, None)
            if slot.worker is None:
                self._vacate(slot)
                self._add_worker()
            elif slot.worker is not threading.current_thread():
                self.set_timer(slot, steady() + self._grace, partial(self._mark_stuck, slot))

    def step_aside(self, slot: Slot) -> None:
        """Let a slot's running work go on without counting as a worker."""
        with self._lock:
            if slot.worker and len(self._aside) < MAX_ASIDE:
                self._aside.add(slot)
                self._add_worker()

    def is_aside(self, slot: Slot) -> bool:
        return slot in self._aside

    def set_timer(self, key: Hashable, moment: float, callback: Work) -> None:
        """Call back at a moment of the steady clock. The callback must not block."""
        with self._lock:
            if moment < math.inf and not self._closed:
                self._timers.set(key, moment, callback)

    def clear_timer(self, key: Hashable) -> None:
        self._timers.clear(key)

    def _capacity(self) -> int:
        return self._workers + min(len(self.stuck), self._workers) + len(self._aside)

    def _mark_if_ready(self, slot: Slot) -> None:
        if slot.work and not slot.worker and self._lanes[slot.lane][0] is slot:
            self._ready[slot] = None

    def _vacate(self, slot: Slot) -> None:
        lane = self._lanes[slot.lane]
        lane.remove(slot)
        if lane:
            self.waiting -= 1
            self._mark_if_ready(lane[0])
        else:
            del self._lanes[slot.lane]

    def _add_worker(self) -> None:
        if self._ready and self._busy < self._capacity():
            self._busy += 1
            self._pool.submit(self._work)

    def _work(self) -> None:
        slot = None
        while True:
            with self._lock:
                if slot:
                    self._after_work(slot)
                if not self._ready or self._busy > self._capacity():
                    self._busy -= 1
                    return
                slot, _ = self._ready.popitem(last=False)
                work, slot.work = slot.work, None
                slot.worker = threading.current_thread()
                self._add_worker()
            assert work
            call_each([work])

    def _after_work(self, slot: Slot) -> None:
        slot.worker = None
        self._timers.clear(slot)
        self._aside.discard(slot)
        if slot in self.stuck:
            self.stuck.remove(slot)
        elif slot.left:
            self._vacate(slot)
        else:
            self._mark_if_ready(slot)

    def _mark_stuck(self, slot: Slot) -> None:
        with self._lock:
            worker = slot.worker
            if worker is None:
                return
            self.stuck.add(slot)
            replaced = len(self.stuck) <= self._workers
            self._vacate(slot)
            self._add_worker()
        log.error(
            "operation %r: its handler still runs %g s after `cancelled` was set; %s\n%s",
            slot.name,
            self._grace,
            "a new worker takes its place" if replaced else "a worker is lost to it",
            self._stack_of(worker).rstrip(),
            extra={"operation_id": slot.name},
        )
