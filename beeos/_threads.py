"""Our threads, the event that stops their work, and the pools that run jobs and callbacks."""

from __future__ import annotations

import itertools
import logging
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from functools import partial
from typing import Any, Callable, Iterable, TypeVar

from ._callbacks import check_result
from .errors import BeeOSError

log = logging.getLogger("beeos")

_T = TypeVar("_T")

_IDLE_LIFETIME = 60.0
_MAX_CALLBACKS = 1_024
_MAX_FAILURES = 10  # in a minute

# A stop joins these, so none of them may wait for a stop. They are no subclass of Thread, which
# gevent may replace after this import.
_own: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(None, call_each, f"beeos-{name}", ([target],), daemon=True)
    _own.add(thread)
    thread.start()
    return thread


def spawn_loop(
    name: str, loop: Callable[[], object], on_fatal: Callable[[BeeOSError], object] | None = None
) -> threading.Thread:
    """A loop that fails is logged and entered again. One that keeps failing is fatal."""

    def supervise() -> None:
        failures: deque[float] = deque(maxlen=_MAX_FAILURES)
        while True:
            try:
                loop()
                return
            except Exception as error:
                log.exception("the %s thread failed", name)
                failures.append(time.monotonic())
                if len(failures) == _MAX_FAILURES and failures[-1] - failures[0] < 60:
                    fatal = BeeOSError(f"the {name} thread keeps failing: {error!r}")
                    (on_fatal or partial(log.critical, "%s"))(fatal)
                    return
            time.sleep(0.1)

    return spawn(name, supervise)


def on_own_thread() -> bool:
    return threading.current_thread() in _own


def join(thread: threading.Thread | None, timeout: float) -> None:
    if thread and thread is not threading.current_thread():
        thread.join(max(0.0, timeout))


def call_each(listeners: Iterable[Callable[..., object]], *args: Any) -> None:
    for listener in listeners:
        try:
            check_result(listener(*args))
        except BaseException:  # sys.exit() in user code must not take our thread with it
            log.exception("%s failed", getattr(listener, "__qualname__", "a callback"))


class Stop(threading.Event):
    """An event that also calls its `watchers`, which end the waits that cannot be on an event.

    They run on the thread that sets it. Add one first, then look at `is_set`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.watchers: set[Callable[[], object]] = set()

    def set(self) -> None:
        super().set()
        call_each(self.watchers.copy())


class Pool:
    """Up to `size` threads, started on demand. Callers bound how much they submit."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._numbers = itertools.count(1)
        self._changed = threading.Condition(threading.Lock())  # guards all below
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = self._joining = self._least = 0
        self._linger = True  # whether an idle thread waits for more work

    def keep_one(self) -> None:
        """Keep a thread until `join`, so that jobs still run if the system refuses more."""
        with self._changed:
            self._least, self._linger = 1, True
            if not self._threads:
                self._add_thread()

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._linger = True
            self._jobs.append(job)
            if len(self._jobs) > self._idle and len(self._threads) < self._size:
                try:
                    self._add_thread()
                except RuntimeError as error:
                    log.error("the %s pool stays at %d: %s", self._name, len(self._threads), error)
            self._changed.notify()

    def begin(self, job: Callable[[], _T]) -> Callable[[], _T]:
        """Start a job, and give a call that waits for its result or raises its error.

        If no thread has taken the job by then, that call runs it.
        """
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

        self.submit(run)
        return lambda: job() if future.cancel() else future.result()

    def join(self, timeout: float) -> None:
        """Let the threads finish what is queued and end. A later `submit` starts new ones."""
        deadline = time.monotonic() + timeout
        with self._changed:
            self._joining += 1
            self._least, self._linger = 0, False
            self._changed.notify_all()
            threads = self._threads.copy()
        for thread in threads:
            join(thread, deadline - time.monotonic())
        with self._changed:
            self._joining -= 1

    def _add_thread(self) -> None:
        self._threads.add(spawn(f"{self._name}-{next(self._numbers)}", self._serve))
        self._idle += 1

    def _is_spare(self) -> bool:
        """Wait for work, and say whether this idle thread should end."""
        if self._joining or not self._linger:
            return True
        woken = self._changed.wait(_IDLE_LIFETIME)
        return not (woken or self._jobs) and len(self._threads) > self._least

    def _serve(self) -> None:
        while True:
            with self._changed:
                while not self._jobs:
                    if self._is_spare():
                        self._idle -= 1
                        self._threads.remove(threading.current_thread())
                        return
                self._idle -= 1
                job = self._jobs.popleft()
            call_each([job])
            del job  # an idle thread must not keep a prompt in memory
            with self._changed:
                self._idle += 1


class Callbacks(Pool):
    """Runs user callbacks in order, away from the thread that has news for them."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name}-callback", 1)

    def post(self, listeners: list[Callable[..., object]], *args: Any) -> None:
        if len(self._jobs) >= _MAX_CALLBACKS:
            log.error("a callback is stuck with %d events behind it; dropping one", _MAX_CALLBACKS)
        elif listeners:
            self.submit(lambda: call_each(listeners, *args))
