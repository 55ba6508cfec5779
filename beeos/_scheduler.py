"""Lanes, workers and timers. It knows nothing of Cloud, and any thread may call.

A turn is a place in a lane. Only the first turn of a lane runs its work, and those behind it hold
no worker. A turn keeps its place, with or without work, until it is left.
"""

from __future__ import annotations

import logging
import math
import threading
from collections import OrderedDict, deque
from functools import partial
from typing import Callable, Hashable

from ._net.clock import steady
from ._threads import Pool, call_each, join, spawn_loop
from .errors import BeeOSError

log = logging.getLogger("beeos.harness")

Work = Callable[[], object]


class Turn:
    """Its scheduler's lock guards it."""

    def __init__(self, lane: Hashable, name: str) -> None:
        self.lane, self.name = lane, name
        self.work: Work | None = None  # until a worker takes it
        self.worker: threading.Thread | None = None  # while the work runs
        self.left = False


class Scheduler:
    """Work that goes on for `grace` seconds after its turn was left is stuck.

    Its lane then moves on, and up to `workers` stuck workers are replaced.
    """

    def __init__(self, workers: int, grace: float = math.inf) -> None:
        self._workers, self._grace = workers, grace
        self._pool = Pool("worker", 2 * workers)
        self._timer_thread: threading.Thread | None = None
        self._changed = threading.Condition(threading.RLock())  # guards all below
        self._lanes: dict[Hashable, deque[Turn]] = {}
        self._ready: OrderedDict[Turn, None] = OrderedDict()
        self._busy = 0  # workers, the stuck ones included
        self._timers: dict[Hashable, tuple[float, Work]] = {}
        self._wake_at = math.inf
        self._closed = False
        self.stuck: set[Turn] = set()
        self.waiting = 0  # turns that are behind another in their lane

    def start(self, on_fatal: Callable[[BeeOSError], object]) -> None:
        """Needed only for timers and the grace."""
        self._pool.keep_one()
        self._timer_thread = spawn_loop("timer", self._run_timers, on_fatal)

    def close(self, timeout: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        join(self._timer_thread, 1)
        self._pool.join(timeout)

    def enter(self, lane: Hashable, name: str) -> Turn:
        turn = Turn(lane, name)
        with self._changed:
            self.waiting += lane in self._lanes
            self._lanes.setdefault(lane, deque()).append(turn)
        return turn

    def run(self, turn: Turn, work: Work | None) -> None:
        """Give a turn its work, or with None take back work that has not begun."""
        with self._changed:
            if not turn.left:
                turn.work = work
                self._ready.pop(turn, None)
                self._offer(turn)
                self._add_worker()

    def leave(self, turn: Turn) -> None:
        with self._changed:
            if turn.left:
                return
            turn.left, turn.work = True, None
            self._ready.pop(turn, None)
            if turn.worker is None:
                self._vacate(turn)
                self._add_worker()
            elif turn.worker is not threading.current_thread():
                self.set_timer(turn, steady() + self._grace, partial(self._mark_stuck, turn))

    def set_timer(self, key: Hashable, moment: float, callback: Work) -> None:
        """Call back at a moment of the steady clock. The callback must not block."""
        with self._changed:
            self._timers[key] = moment, callback
            if moment < self._wake_at:
                self._wake_at = moment
                self._changed.notify()

    def clear_timer(self, key: Hashable) -> None:
        with self._changed:
            self._timers.pop(key, None)

    def _capacity(self) -> int:
        return self._workers + min(len(self.stuck), self._workers)

    def _offer(self, turn: Turn) -> None:
        if turn.work and not turn.worker and self._lanes[turn.lane][0] is turn:
            self._ready[turn] = None

    def _vacate(self, turn: Turn) -> None:
        lane = self._lanes[turn.lane]
        lane.remove(turn)
        if lane:
            self.waiting -= 1
            self._offer(lane[0])
        else:
            del self._lanes[turn.lane]

    def _add_worker(self) -> None:
        if self._ready and self._busy < self._capacity():
            self._busy += 1
            self._pool.submit(self._work)

    def _work(self) -> None:
        turn = None
        while True:
            with self._changed:
                if turn:
                    self._after_work(turn)
                if not self._ready or self._busy > self._capacity():
                    self._busy -= 1
                    return
                turn, _ = self._ready.popitem(last=False)
                work, turn.work, turn.worker = turn.work, None, threading.current_thread()
                self._add_worker()
            assert work
            call_each([work])

    def _after_work(self, turn: Turn) -> None:
        turn.worker = None
        self._timers.pop(turn, None)
        if turn in self.stuck:
            self.stuck.remove(turn)
        elif turn.left:
            self._vacate(turn)
        else:
            self._offer(turn)

    def _mark_stuck(self, turn: Turn) -> None:
        with self._changed:
            if turn.worker is None:
                return
            self.stuck.add(turn)
            replaced = len(self.stuck) <= self._workers
            self._vacate(turn)
            self._add_worker()
        log.error(
            "operation %r: its handler still runs %g s after `cancelled` was set; %s",
            turn.name,
            self._grace,
            "a new worker takes its place" if replaced else "a worker is lost to it",
            extra={"operation_id": turn.name},
        )

    def _run_timers(self) -> None:
        while True:
            with self._changed:
                while not self._closed and steady() < self._wake_at:
                    self._changed.wait(min(self._wake_at - steady(), 3600))
                if self._closed:
                    return
                now = steady()
                keys = [key for key, (moment, _) in self._timers.items() if moment <= now]
                due = [self._timers.pop(key)[1] for key in keys]
                self._wake_at = min((each[0] for each in self._timers.values()), default=math.inf)
            call_each(due)
