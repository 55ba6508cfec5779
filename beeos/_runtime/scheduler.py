"""Runs work on a bounded number of workers, in order within each lane, and keeps timers.

A lane is a queue, such as one conversation's, and a slot is a place in it. Only the first slot of a
lane runs its work, or the first few of a wide lane, and those behind hold no worker. A slot keeps
its place, with or without work, until it is left. Work that only waits may step aside, so that
other work takes its place, and may later step back.

Any thread may call. Work runs on the `worker` threads, and timers on the `timer` thread. The
scheduler's lock guards the lanes, every slot and the counts. The timers' lock, and then a pool's,
are taken inside it. Neither work nor a timer's callback runs under any of them.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import threading
from collections import OrderedDict, deque
from functools import partial
from typing import Callable, Hashable, Iterable, Iterator, TypeVar

from .host import steady
from .threads import Pool, WatchedEvent, call_each

log = logging.getLogger("beeos.harness")

_T = TypeVar("_T")
Work = Callable[[], object]

SLOW_AFTER = 0.5  # seconds of waiting, after which work steps aside
MAX_ASIDE = 256
MAX_WAITING = 1_000  # slots behind others in their lanes that count as needing no worker
_LONGEST_SLEEP = 3600.0


class Timers:
    """Calls back at moments of the steady clock, on one thread. A callback must not block."""

    def __init__(self) -> None:
        self._pool = Pool("timer", 1)
        self._changed = threading.Condition(threading.RLock())
        self._timers: dict[Hashable, tuple[float, Work]] = {}
        self._wake_at: float | None = None  # when the thread looks next; None if it has no job
        self._closed = False

    def keep_thread(self) -> None:
        self._pool.keep()

    def set(self, key: Hashable, moment: float, callback: Work) -> None:
        """Replace the timer of this key."""
        with self._changed:
            self.clear(key)
            if self._closed or moment == math.inf:
                return
            self._timers[key] = moment, callback
            if self._wake_at is None:
                self._wake_at = moment
                self._pool.submit(self._run)
            elif moment < self._wake_at:
                self._wake_at = moment
                self._changed.notify()

    def clear(self, key: Hashable) -> None:
        with self._changed:
            self._timers.pop(key, None)

    def close(self) -> None:
        """No timer fires after this."""
        with self._changed:
            self._closed, self._timers = True, {}
            self._changed.notify()
        self._pool.join(1)

    def _run(self) -> None:
        while callback := self._wait_for_next():
            call_each([callback])
            del callback  # or it would stay in memory through the wait

    def _wait_for_next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._timers:
                # Nearly all are cleared before they fire, so a search costs less than a heap.
                key = min(self._timers, key=lambda each: self._timers[each][0])
                self._wake_at = self._timers[key][0]
                if self._wake_at <= steady():
                    return self._timers.pop(key)[1]
                del key  # or it would stay in memory through the wait
                self._changed.wait(min(self._wake_at - steady(), _LONGEST_SLEEP))
            self._wake_at = None
            return None


class Slot:
    """Its scheduler's lock guards it."""

    def __init__(self, lane: Hashable, name: str, width: int) -> None:
        self.lane, self.name, self.width = lane, name, width
        self.work: Work | None = None  # until a worker takes it
        self.worker: threading.Thread | None = None  # while the work runs
        self.lender: threading.Thread | None = None  # while it runs a part of that work
        self.left = False
        self.entered_at = steady()
        self.patience = SLOW_AFTER

    @property
    def thread(self) -> threading.Thread | None:
        """Where its work is now."""
        return self.lender or self.worker


class Scheduler:
    """Work that goes on for `grace` seconds after its slot was left is stuck.

    Its lane then moves on, and up to `workers` stuck workers are replaced. `on_room()` is called
    when slow work has made `spare` grow.
    """

    def __init__(
        self,
        workers: int,
        grace: float = math.inf,
        name: str = "worker",
        stack_of: Callable[[threading.Thread], str] = lambda worker: "",
        on_room: Callable[[], object] = lambda: None,
    ) -> None:
        self._workers, self._grace = workers, grace
        self._stack_of, self._on_room = stack_of, on_room
        self._pool = Pool(name, 2 * max(workers, 1) + MAX_ASIDE)
        self.timers = Timers()
        self._lock = threading.RLock()
        self._lanes: dict[Hashable, deque[Slot]] = {}
        self._ready: OrderedDict[Slot, None] = OrderedDict()  # waiting only for a worker
        self._returning: dict[Slot, threading.Event] = {}  # aside, and waiting to step back
        self._running = 0  # work that has a thread, whether or not it is stuck or aside
        self._asked = 0  # threads that were asked for and have not come yet
        self._aside: set[Slot] = set()
        self._slow: set[object] = set()  # the waits that have taken long
        self.stuck: set[Slot] = set()
        self.waiting = 0  # slots that must wait for others in their lane

    @property
    def spare(self) -> int:
        """How many slots need no worker now. It takes no lock."""
        return min(self.waiting, MAX_WAITING) + min(len(self._slow), MAX_ASIDE)

    def keep_worker(self) -> None:
        """Keep a thread until `close`, so that work still runs if the system refuses more."""
        self._pool.keep()

    def close(self, timeout: float) -> None:
        """Stop the timers, and wait up to `timeout` seconds for the workers."""
        self.timers.close()
        self._pool.join(timeout)

    def submit(self, lane: Hashable, work: Work) -> None:
        """Run work in its lane, and then leave that."""
        slot = self.enter(lane, "")
        self.run(slot, partial(call_each, [work, partial(self.leave, slot)]))

    def enter(self, lane: Hashable, name: str, width: int = 1) -> Slot:
        """Take the last place in a lane, whose first `width` slots run. `name` is for the log."""
        slot = Slot(lane, name, width)
        with self._lock:
            if len(self._lanes.get(lane, ())) >= width:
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
                self._fill_places()

    def leave(self, slot: Slot) -> None:
        """Give up a place. If its work is running, the lane waits for that, up to the grace."""
        with self._lock:
            if slot.left:
                return
            slot.left, slot.work = True, None
            self._ready.pop(slot, None)
            if slot.worker is None:
                self._vacate(slot)
                self._fill_places()
            elif slot.worker is not threading.current_thread():
                self.timers.set(slot, steady() + self._grace, partial(self._mark_stuck, slot))

    def call(self, slot: Slot, function: Callable[[], _T], stop: WatchedEvent) -> _T:
        """Running work calls the user's code through this, which here is on its own worker."""
        return function()

    def step_aside(self, slot: Slot) -> None:
        """Let a slot's running work go on without counting as a worker."""
        with self._lock:
            if slot.worker and len(self._aside) < MAX_ASIDE:
                self._aside.add(slot)
                self._fill_places()

    def step_back(self, slot: Slot, stop: WatchedEvent) -> float:
        """Wait until work that is aside counts as a worker again. Gives the seconds waited."""
        if slot not in self._aside:
            return 0
        may_go_on, began = threading.Event(), steady()
        with self._lock:
            self._returning[slot] = may_go_on
            self._fill_places()
            if may_go_on.is_set():
                return 0
        with stop.watched_by(may_go_on.set):
            if not stop.is_set():
                may_go_on.wait()
        with self._lock:
            self._returning.pop(slot, None)
        return steady() - began

    @contextlib.contextmanager
    def waiting_for_cloud(self, slot: Slot) -> Iterator[None]:
        """If this takes long, the slot is slow, and its worker steps aside."""
        thread, is_over = threading.current_thread(), False

        def mark_slow() -> None:
            with self._lock:
                if is_over:
                    return
                self._slow.add(mark_slow)
                if slot.worker is thread:  # a reporter may be waiting while the handler still runs
                    self.step_aside(slot)
            self._on_room()

        self.timers.set(mark_slow, steady() + slot.patience, mark_slow)
        try:
            yield
        finally:
            with self._lock:
                is_over = True
                self.timers.clear(mark_slow)
                self._slow.discard(mark_slow)

    def _free_places(self) -> int:
        replaced = min(len(self.stuck), self._workers)
        return self._workers + replaced + len(self._aside) - self._running

    def _mark_if_ready(self, slot: Slot) -> None:
        front = itertools.islice(self._lanes.get(slot.lane, ()), slot.width)
        if slot.work and not slot.worker and slot in front:
            self._ready[slot] = None

    def _vacate(self, slot: Slot) -> None:
        lane = self._lanes[slot.lane]
        lane.remove(slot)
        if len(lane) >= slot.width:
            self.waiting -= 1
            self._mark_if_ready(lane[slot.width - 1])
        elif not lane:
            del self._lanes[slot.lane]

    def _choose(self, slots: Iterable[Slot]) -> Slot:
        """The one that gets a free place."""
        return next(iter(slots))

    def _let_back_in(self) -> None:
        """The last to come goes first, since what it learnt while it was aside is the freshest."""
        while self._returning and self._free_places() > 0:
            slot = self._choose(reversed(self._returning))
            self._aside.remove(slot)
            self._returning.pop(slot).set()

    def _fill_places(self) -> None:
        self._let_back_in()
        if self._asked < min(len(self._ready), self._free_places()):
            self._asked += 1
            self._pool.submit(self._work)

    def _work(self) -> None:
        slot = None
        while True:
            with self._lock:
                if slot:
                    self._after_work(slot)
                else:
                    self._asked -= 1
                self._let_back_in()
                if not self._ready or self._free_places() <= 0:
                    return
                slot = self._choose(self._ready)
                del self._ready[slot]
                work, slot.work = slot.work, None
                slot.worker = threading.current_thread()
                self._running += 1
                self._fill_places()
            assert work
            call_each([work])

    def _after_work(self, slot: Slot) -> None:
        slot.worker = None
        self._running -= 1
        self.timers.clear(slot)
        self._aside.discard(slot)
        if slot in self.stuck:
            self.stuck.remove(slot)
        elif slot.left:
            self._vacate(slot)
        else:
            self._mark_if_ready(slot)

    def _mark_stuck(self, slot: Slot) -> None:
        with self._lock:
            worker = slot.thread
            if worker is None:
                return
            self.stuck.add(slot)
            replaced = len(self.stuck) <= self._workers
            self._vacate(slot)
            self._fill_places()
        log.error(
            "operation %r: its handler still runs %g s after `cancelled` was set; %s\n%s",
            slot.name,
            self._grace,
            "a new worker takes its place" if replaced else "a worker is lost to it",
            self._stack_of(worker).rstrip(),
            extra={"operation_id": slot.name},
        )
