"""Our threads, the way they call users' code, the event that stops their work, and pools.

Any thread may call anything here. Each `Pool` has one lock, which guards its jobs, its
threads and its counts. No job runs and no other lock of ours is taken while it is held, so a job
may be submitted under any lock.
"""

from __future__ import annotations

import contextvars
import itertools
import logging
import os
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Any, Callable, Iterable, NoReturn, TypeVar

from ..errors import BeeOSError
from .callbacks import check_result
from .forks import Birthplace

log = logging.getLogger("beeos")

_T = TypeVar("_T")

_IDLE_LIFETIME = 60.0  # seconds after which a pool's idle thread ends
_MAX_FAILURES = 10  # in a minute

# The threads that we started. A stop joins them, so none of them may wait for a stop to finish.
# A set marks them, and not a subclass, because gevent may replace Thread after this import.
_own: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
# Those that run an event loop, each with whether it has been warned of a call that waits.
_event_loops: weakref.WeakKeyDictionary[threading.Thread, bool] = weakref.WeakKeyDictionary()


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=call_each, args=([target],), name=f"beeos-{name}", daemon=True)
    _own.add(thread)
    thread.start()
    return thread


def spawn_loop(
    name: str, loop: Callable[[], object], on_fatal: Callable[[BeeOSError], object] | None = None
) -> threading.Thread:
    """A loop that fails is logged and entered again.

    One that keeps failing is given to `on_fatal`. With none, it is entered again less often.
    """

    def supervise() -> None:
        failures: deque[float] = deque(maxlen=_MAX_FAILURES)
        while True:
            try:
                loop()
                return
            except Exception as error:
                log.exception("the %s thread failed", name)
                failures.append(time.monotonic())
                keeps_failing = len(failures) == _MAX_FAILURES and failures[-1] - failures[0] < 60
                if keeps_failing and on_fatal is not None:
                    on_fatal(BeeOSError(f"the {name} thread keeps failing: {error!r}"))
                    return
            time.sleep(1 if keeps_failing else 0.1)  # short enough for a stop, which joins it

    return spawn(name, supervise)


def on_own_thread() -> bool:
    return threading.current_thread() in _own


def mark_as_event_loop() -> None:
    """This thread runs async handlers from now on, all of which stall whenever it waits."""
    _event_loops[threading.current_thread()] = False


def on_event_loop() -> bool:
    return bool(_event_loops) and threading.current_thread() in _event_loops


def warn_if_on_event_loop(what: str) -> None:
    """Call this before waiting for the network. It warns once for each loop."""
    if on_event_loop() and not _event_loops[threading.current_thread()]:
        _event_loops[threading.current_thread()] = True
        log.warning(
            "%s waits for the network on the event loop, which stalls every async handler. "
            "Make such calls with `await asyncio.to_thread(call, ...)` (logged once)",
            what,
            stack_info=True,
        )


def join(thread: threading.Thread | None, timeout: float) -> None:
    """Wait for a thread, unless there is none or it is this one."""
    if thread and thread is not threading.current_thread():
        thread.join(max(0.0, timeout))


def call_user_code(function: Callable[..., _T], *args: Any) -> _T:
    """Call a function that may be the user's, and give its result or raise its error.

    If it forks on one of our threads, only the parent comes back from here. The child would
    otherwise go on to report the parent's work, and then wait in a pool for ever.
    """
    if not on_own_thread():
        return function(*args)
    birthplace = Birthplace()
    try:
        result = function(*args)
    except BaseException as error:
        if birthplace.forked:
            _end_child(error)
        raise
    if birthplace.forked:
        _end_child(None)
    return result


def _end_child(error: BaseException | None) -> NoReturn:
    """End as a child does whose plain thread is over, without unwinding through our code.

    That is: an exception is printed, the threads that the child started finish, and the status
    is 0, whatever sys.exit() was given.
    """
    try:
        this = threading.current_thread()
        if error is not None:
            details = (type(error), error, error.__traceback__, this)
            threading.excepthook(threading.ExceptHookArgs(details))
        for thread in threading.enumerate():
            if thread not in _own:
                thread.join()
    finally:
        os._exit(0)


def call_in_fresh_context(function: Callable[..., _T], *args: Any) -> _T:
    """`call_user_code` with no context variable set, as on a new thread."""
    return check_result(contextvars.Context().run(call_user_code, function, *args))


def call_each(listeners: Iterable[Callable[..., object]], *args: Any) -> None:
    """Call each in a fresh context, and log what it raises. Every job of ours runs this way."""
    for listener in listeners:
        try:
            call_in_fresh_context(listener, *args)
        except BaseException:  # sys.exit() in user code must not take our thread with it
            log.exception("%s failed", getattr(listener, "__qualname__", "a callback"))


class WatchedEvent(threading.Event):
    """An event that also calls its `watchers`, to end other waits, such as a socket's read.

    They run on the thread that sets it. A watcher that is added later is not called, so add it
    first and then look at `is_set`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.watchers: set[Callable[[], object]] = set()

    def set(self) -> None:
        super().set()
        call_each(self.watchers.copy())


class Pool:
    """Up to `size` threads, started on demand. Callers bound how much they submit.

    A job goes to the thread that fell idle last, so that those left from a burst can end.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle: list[threading.Lock] = []  # each idle thread sleeps until its own is released
        self._starting = 0  # threads that have yet to look for their first job
        self._joining = 0  # calls of `join` in progress
        self._least = 0  # threads that stay however long they are idle
        self._linger = True  # whether an idle thread waits for more work

    @property
    def has_threads(self) -> bool:
        return bool(self._threads)

    def keep_one(self) -> None:
        """Keep a thread until `join`, so that jobs still run if the system refuses more."""
        with self._lock:
            self._least, self._linger = 1, True
            if not self._threads:
                self._add_thread()

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._linger = True
            self._jobs.append(job)
            if self._idle:
                self._idle.pop().release()
            elif len(self._threads) < self._size and len(self._jobs) > self._starting:
                try:
                    self._add_thread()
                except RuntimeError as error:
                    log.error("the %s pool stays at %d: %s", self._name, len(self._threads), error)

    def begin(self, job: Callable[[], _T]) -> Callable[[], _T]:
        """Start a job, and give a call that waits for its result or raises its error.

        If no thread has taken the job by then, that call runs it.
        """
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call_user_code(job))
                except BaseException as error:
                    future.set_exception(error)

        def finish() -> _T:
            if future.cancel():  # which succeeds only if no thread has taken it
                return job()
            return future.result()

        self.submit(run)
        return finish

    def join(self, timeout: float) -> None:
        """Let the threads finish what is queued and end. A later `submit` starts new ones."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._joining += 1
            self._least, self._linger = 0, False
            while self._idle:
                self._idle.pop().release()
            threads = self._threads.copy()
        for thread in threads:
            join(thread, deadline - time.monotonic())
        with self._lock:
            self._joining -= 1

    def _add_thread(self) -> None:
        self._threads.add(spawn(f"{self._name}-{next(self._numbers)}", self._serve))
        self._starting += 1

    def _serve(self) -> None:
        wake_up = threading.Lock()
        wake_up.acquire()
        with self._lock:
            self._starting -= 1
            job = self._take(wake_up)
        while job is not None:
            call_each([job])
            del job  # an idle thread must not keep a prompt in memory
            with self._lock:
                job = self._take(wake_up)

    def _take(self, wake_up: threading.Lock) -> Callable[[], object] | None:
        """Wait for a job, letting go of the lock meanwhile. With None, this thread is to end."""
        is_spare = False
        while not self._jobs:
            if self._joining or not self._linger or is_spare:
                self._threads.remove(threading.current_thread())
                return None
            is_spare = not self._sleep(wake_up) and len(self._threads) > self._least
        return self._jobs.popleft()

    def _sleep(self, wake_up: threading.Lock) -> bool:
        """False if nobody woke this thread in time."""
        self._idle.append(wake_up)
        self._lock.release()
        woken = wake_up.acquire(timeout=_IDLE_LIFETIME)
        self._lock.acquire()
        if woken or wake_up.acquire(blocking=False):  # it may have come just too late
            return True
        self._idle.remove(wake_up)
        return False
