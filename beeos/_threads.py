"""The threads that run jobs and user callbacks."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections import deque
from typing import Any, Callable, Hashable, Iterable, TypeVar

log = logging.getLogger("beeos")

Listener = TypeVar("Listener", bound=Callable[..., object])

_IDLE_LIFETIME = 60.0
_MAX_CALLBACKS = 1_024


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"beeos-{name}", daemon=True)
    thread.start()
    return thread


def join(thread: threading.Thread | None, timeout: float) -> None:
    if thread and thread is not threading.current_thread():
        thread.join(max(0.0, timeout))


def call_each(listeners: Iterable[Callable[..., object]], *args: Any) -> None:
    for listener in listeners:
        try:
            listener(*args)
        except BaseException:  # sys.exit() in user code must not take our thread with it
            log.exception("%s failed", getattr(listener, "__qualname__", "a callback"))


class Job:
    def __init__(self, work: Callable[[], object] | None, lane: Hashable) -> None:
        self.work, self.lane = work, lane  # with no work, it holds a place
        self.thread: threading.Thread | None = None  # while it runs


class Pool:
    """Up to `size` threads, started on demand. Callers bound how much they submit.

    Jobs of one lane run one at a time and in order, and hold no thread while they wait.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._numbers = itertools.count(1)
        self._changed = threading.Condition(threading.Lock())  # guards all below
        self._ready: deque[Job] = deque()
        self._lanes: dict[Hashable, deque[Job]] = {}  # the jobs behind each lane's first
        self._barriers: set[Job] = set()  # held places that are first in their lanes
        self._threads: set[threading.Thread] = set()
        self._written_off: set[threading.Thread] = set()
        self._idle = 0
        self._joining = 0
        self._linger = True  # whether an idle thread waits for more work
        self._least = 0

    @property
    def waiting(self) -> int:
        return len(self._ready)

    def keep_one(self) -> None:
        """Keep a thread until `join`, so that jobs still run if the system refuses more."""
        with self._changed:
            self._least, self._linger = 1, True
            if not self._threads:
                self._hire()

    def submit(self, work: Callable[[], object], lane: Hashable = None) -> Job:
        job = Job(work, lane)
        with self._changed:
            self._linger = True
            if lane in self._lanes:
                self._lanes[lane].append(job)
            else:
                if lane is not None:
                    self._lanes[lane] = deque()
                self._ready.append(job)
                self._staff()
        return job

    def hold_place(self, job: Job) -> Job:
        """A place right behind an unfinished job. None passes it until `fill` or `discard`."""
        place = Job(None, job.lane)
        with self._changed:
            behind = self._lanes[job.lane]
            behind.insert(behind.index(job) + 1 if job in behind else 0, place)
        return place

    def fill(self, place: Job, work: Callable[[], object]) -> Job:
        with self._changed:
            place.work = work
            if place in self._barriers:
                self._barriers.remove(place)
                self._ready.append(place)
                self._staff()
        return place

    def discard(self, job: Job) -> None:
        """Forget a job, unless it has started."""
        with self._changed:
            if job in self._ready or job in self._barriers:
                (self._ready if job.work else self._barriers).remove(job)
                self._advance(job)
                self._staff()
            elif job in self._lanes.get(job.lane, ()):
                self._lanes[job.lane].remove(job)

    def write_off(self, job: Job) -> bool:
        """Stop waiting for a running job: free its lane and replace its thread.

        At most `size` threads are written off at a time. Past that, this returns False.
        """
        with self._changed:
            if job.thread not in self._threads or len(self._written_off) >= self._size:
                return False
            self._threads.remove(job.thread)
            self._written_off.add(job.thread)
            self._advance(job)
            self._staff()
            return True

    def join(self, timeout: float) -> None:
        """Let the threads finish what is queued and end. A later `submit` starts new ones."""
        deadline = time.monotonic() + timeout
        with self._changed:
            self._joining += 1
            self._least, self._linger = 0, False
            self._changed.notify_all()
            threads = self._threads | self._written_off
        for thread in threads:
            join(thread, deadline - time.monotonic())
        with self._changed:
            self._joining -= 1

    def _advance(self, job: Job) -> None:
        if self._lanes.get(job.lane):
            first = self._lanes[job.lane].popleft()
            (self._ready.append if first.work else self._barriers.add)(first)
        else:
            self._lanes.pop(job.lane, None)

    def _staff(self) -> None:
        if len(self._ready) > self._idle and len(self._threads) < self._size:
            try:
                self._hire()
            except RuntimeError as error:
                log.error("the %s pool stays at %d: %s", self._name, len(self._threads), error)
        self._changed.notify()

    def _hire(self) -> None:
        self._threads.add(spawn(f"{self._name}-{next(self._numbers)}", self._serve))
        self._idle += 1

    def _is_spare(self) -> bool:
        """Wait for work, and say whether this idle thread should end."""
        if self._joining or not self._linger:
            return True
        woken = self._changed.wait(_IDLE_LIFETIME)
        return not (woken or self._ready) and len(self._threads) > self._least

    def _serve(self) -> None:
        me = threading.current_thread()
        while True:
            with self._changed:
                while not self._ready:
                    if self._is_spare():
                        self._idle -= 1
                        self._threads.remove(me)
                        return
                self._idle -= 1
                job = self._ready.popleft()
                job.thread = me
            assert job.work
            call_each([job.work])
            with self._changed:
                job.thread = None
                if me in self._written_off:
                    self._written_off.remove(me)
                    return
                self._idle += 1
                self._advance(job)
            del job  # an idle thread must not keep a prompt in memory


class Callbacks(Pool):
    """Runs user callbacks in order, away from the thread that has news for them."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name}-callback", 1)

    def post(self, listeners: list[Callable[..., object]], *args: Any) -> None:
        if self.waiting >= _MAX_CALLBACKS:
            log.error("a callback is stuck with %d events behind it; dropping one", self.waiting)
        elif listeners:
            self.submit(lambda: call_each(listeners, *args))
