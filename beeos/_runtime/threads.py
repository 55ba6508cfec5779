"""Our threads and pools, the way they call users' code, and the event that stops their work.

Any thread may call anything here. A `Pool` has one lock, which guards its jobs, its threads and its
counts. No job runs and no other lock of ours is taken while it is held, so a job may be submitted
under any lock. A `CallbackQueue` has one too, and calls nothing while it is held.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
import logging
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections import OrderedDict, deque
from concurrent.futures import Future
from typing import Any, Callable, Iterable, Iterator, NamedTuple, NoReturn, Sequence, TypeVar

from ..errors import BeeOSError, ConfigError
from .host import Birthplace, steady

log = logging.getLogger("beeos")

_T = TypeVar("_T")
_F = TypeVar("_F")

EXITS = (KeyboardInterrupt, SystemExit)  # on a thread of the user's, these are never swallowed

_IDLE_LIFETIME = 60.0  # seconds after which a pool's idle thread ends
_CATCH_UP = 0.1  # seconds of turns that were missed, and may still be taken
_MAX_FAILURES = 10  # in a minute

# The threads that we started. A stop joins them, so none of them may wait for a stop to finish.
# A set marks them, and not a subclass, because gevent may replace Thread after this import.
_own: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_lent: list[threading.Thread] = []
# Those that run an event loop, each with whether it has been warned of a call that waits.
_event_loops: weakref.WeakKeyDictionary[threading.Thread, bool] = weakref.WeakKeyDictionary()


# Checking the functions that users hand us

_ADVICE = "is a blocking function, and cannot be async; only the handlers of a Harness can"


def is_async(function: object) -> bool:
    """Whether it is declared so: a function, or an object that can be called."""
    while isinstance(function, functools.partial):
        function = function.func
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )


def blocking(function: _F, what: str = "a callback") -> _F:
    """Refuse an async function, which would never be awaited."""
    if is_async(function):
        raise ConfigError(f"{what} {_ADVICE}")
    return function


def check_result(result: _F) -> _F:
    """Some functions show that they are async only by what they return."""
    if inspect.iscoroutine(result):
        result.close()
        raise ConfigError(f"a callback {_ADVICE}")
    return result


# Threads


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
    thread = threading.current_thread()
    return thread in _own or thread in _lent


@contextlib.contextmanager
def as_own_thread() -> Iterator[None]:
    """A stop waits for a thread that the program lends us, so that one counts as ours meanwhile."""
    thread = threading.current_thread()
    try:
        _lent.append(thread)
        yield
    finally:
        _lent.remove(thread)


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


def stack_of(thread: threading.Thread) -> str:
    """Where it is, as text for an operator. It shows lines of code, and never values."""
    frame = sys._current_frames().get(thread.ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""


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
            if thread not in _own and thread is not this:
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
        except BaseException as error:  # sys.exit() in user code must not take our thread with it
            if isinstance(error, EXITS) and threading.current_thread() not in _own:
                raise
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

    @contextlib.contextmanager
    def watched_by(self, watcher: Callable[[], object]) -> Iterator[None]:
        self.watchers.add(watcher)
        try:
            yield
        finally:
            self.watchers.discard(watcher)


class Pool:
    """Up to `size` threads, started on demand. Callers bound how much they submit.

    A job goes to the thread that fell idle last, so that those left from a burst can end.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # to join
        self._count = 0  # threads, those that are starting included
        self._idle: list[threading.Lock] = []  # each idle thread sleeps until its own is released
        self._starting = 0  # threads that have yet to look for their first job
        self._joining = 0  # calls of `join` in progress
        self._least = 0  # threads that stay however long they are idle
        self._linger = True  # whether an idle thread waits for more work

    @property
    def has_threads(self) -> bool:
        return self._count > 0

    @property
    def is_kept(self) -> bool:
        return self._least > 0

    def keep(self, count: int = 1) -> None:
        """Keep so many threads until `join`, so that jobs still run if the system refuses more."""
        with self._lock:
            self._least, self._linger = count, True
        while self._count < count:
            self._add_thread()

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            self._linger = True
            self._jobs.append(job)
            if self._idle:
                self._idle.pop().release()
                return
        self.ask_for_thread()

    def ask_for_thread(self) -> None:
        """Start one if a job has none. The system may have refused the last one."""
        with self._lock:
            needs_thread = len(self._jobs) > self._starting
        try:
            if needs_thread:
                self._add_thread()
        except RuntimeError as error:
            log.error("the %s pool stays at %d: %s", self._name, self._count, error)

    def begin(self, job: Callable[[], _T]) -> Future[_T]:
        """Start a job. Cancelling its future succeeds only if no thread has taken it."""
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call_user_code(job))
                except BaseException as error:
                    future.set_exception(error)

        self.submit(run)
        return future

    def join(self, timeout: float) -> None:
        """Let the threads finish what is queued and end. A later `submit` starts new ones."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._joining += 1
            self._least, self._linger = 0, False
            while self._idle:
                self._idle.pop().release()
            threads = list(self._threads)
        for thread in threads:
            join(thread, deadline - time.monotonic())
        with self._lock:
            self._joining -= 1

    def _add_thread(self) -> None:
        """A start waits for the new thread, which in a crowd takes long, so the lock is let go."""
        with self._lock:
            if self._count >= self._size:
                return
            self._count, self._starting = self._count + 1, self._starting + 1
        try:
            thread = spawn(f"{self._name}-{next(self._numbers)}", self._serve)
        except RuntimeError:
            with self._lock:
                self._count, self._starting = self._count - 1, self._starting - 1
            raise
        with self._lock:
            self._threads.add(thread)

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
                self._count -= 1
                return None
            is_spare = not self._sleep(wake_up) and self._count > self._least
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


class Turns:
    """Lets threads go on at a steady rate, in their order of arrival.

    Only the first in line sleeps on a clock. If each did, they would all wake together after a
    stall, and hundreds of threads that want the interpreter at once bring it to a halt.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._line: OrderedDict[Callable[[], object], None] = OrderedDict()
        self._next_at = 0.0

    def ask(self, wake: Callable[[], object]) -> float:
        """Join the line, and give the turn's moment. It is infinite until `wake()` is called."""
        with self._lock:
            self._line.setdefault(wake)
            return self._next_at if next(iter(self._line)) == wake else math.inf

    def hold_back(self, seconds: float, if_longer_than: int) -> None:
        """Delay a long line, in favour of something more urgent."""
        with self._lock:
            if len(self._line) > if_longer_than:
                self._next_at = max(self._next_at, steady() - _CATCH_UP) + seconds

    def leave(self, wake: Callable[[], object], turn_takes: float) -> None:
        """Call it under no lock, since it wakes the next in line."""
        with self._lock:
            is_first = next(iter(self._line), None) == wake
            self._line.pop(wake, None)
            if not is_first:
                return
            self._next_at = max(self._next_at, steady() - _CATCH_UP) + turn_takes
            following = next(iter(self._line), None)
        if following:
            following()


# Listeners


Listeners = Sequence[Callable[..., object]]

_MAX_BYTES = 4 << 20
_OVERHEAD = 256  # counted for each event, so that empty ones are bounded too
_UNKNOWN_SIZE = 4_096  # a guess for an event such as an exception: about 1,000 of them fit


class _Event(NamedTuple):
    listeners: Listeners
    args: tuple[Any, ...]
    size: int


class CallbackQueue:
    """Runs a client's listeners in order, away from the thread that has news for them.

    The queue is bounded in bytes. A source that can pause, such as a socket, stops reading while it
    is `full`, and `on_room()` is called when it no longer is. One that cannot pause, such as the
    lease thread, uses `post_or_drop`.
    """

    def __init__(self, name: str, on_room: Callable[[], object] = lambda: None) -> None:
        self._pool = Pool(f"{name}-callback", 1)
        self._on_room = on_room
        self._lock = threading.Lock()
        self._waiting: deque[_Event] = deque()
        self._bytes = 0

    @property
    def full(self) -> bool:
        return self._bytes > _MAX_BYTES

    @property
    def is_busy(self) -> bool:
        return self._bytes > 0

    def post(self, listeners: Listeners, *args: Any, size: int = 0) -> None:
        """Queue `listener(*args)` for each listener. It never waits and never drops."""
        if not listeners:
            return
        event = _Event(listeners, args, size + _OVERHEAD)
        with self._lock:
            first = not self._waiting
            self._waiting.append(event)
            self._bytes += event.size
        # One job takes all that has gathered, which saves a thread switch for each message.
        if first:
            self._pool.submit(self._run_waiting)
        elif not self._pool.has_threads:
            self._pool.ask_for_thread()

    def post_or_drop(self, listeners: Listeners, *args: Any) -> None:
        if self.full:
            log.error("a callback is stuck and the queue behind it is full; dropping an event")
        else:
            self.post(listeners, *args, size=_UNKNOWN_SIZE)

    def join(self, timeout: float) -> None:
        """Wait until what is queued has run and the thread has ended. It can be used again."""
        self._pool.join(timeout)

    def _run_waiting(self) -> None:
        with self._lock:
            events, self._waiting = self._waiting, deque()
        while events:
            event = events.popleft()
            call_each(event.listeners, *event.args)
            with self._lock:
                was_full = self.full
                self._bytes -= event.size
                has_room_again = was_full and not self.full
            if has_room_again:
                self._on_room()
