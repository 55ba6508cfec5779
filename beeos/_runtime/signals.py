"""Handling the signals that ask a process to stop."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import threading
from functools import partial
from typing import Callable, Iterator

from .clock import steady
from .forks import undone_in_children

# On Windows, no signal ends a wait for a lock, so its handler runs only between two waits.
# Elsewhere, Python can sleep through a signal that comes just as a wait begins.
_LONGEST_WAIT = 0.1 if sys.platform == "win32" else 5.0


def stop_signals() -> list[int]:
    """SIGHUP and Windows' Ctrl-Break count unless they are ignored, as under nohup, or in use."""
    other = getattr(signal, "SIGBREAK" if sys.platform == "win32" else "SIGHUP")
    if signal.getsignal(other) == signal.SIG_DFL:
        return [signal.SIGTERM, signal.SIGINT, other]
    return [signal.SIGTERM, signal.SIGINT]


def wait_in_steps(wait: Callable[[float], object], timeout: float | None) -> None:
    """Call `wait(seconds)` until its result is true or the time is over, so Ctrl-C is heard."""
    deadline = math.inf if timeout is None else steady() + timeout
    while (left := deadline - steady()) > _LONGEST_WAIT:
        if wait(_LONGEST_WAIT):
            return
    wait(max(left, 0))


def wait_for_end(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(_LONGEST_WAIT)


@contextlib.contextmanager
def handling_signals(handler: Callable[..., object], *numbers: int) -> Iterator[None]:
    """Only the main thread can handle signals. On any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as restore:
        for number in numbers:
            before = signal.getsignal(number) or signal.SIG_DFL
            restore.enter_context(undone_in_children(partial(signal.signal, number, before)))
            signal.signal(number, handler)
        yield
