"""Handling the signals that ask a process to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from functools import partial
from typing import Callable, Iterator

from ._forks import undone_in_children


def stop_signals() -> list[int]:
    """SIGHUP is one of them unless it is ignored, as under nohup, or the program uses it."""
    hang_up = getattr(signal, "SIGHUP", None)
    unused = [hang_up] if hang_up and signal.getsignal(hang_up) == signal.SIG_DFL else []
    return [signal.SIGTERM, signal.SIGINT, *unused]


@contextlib.contextmanager
def handling_signals(handler: Callable[..., object], *numbers: int) -> Iterator[None]:
    """Only the main thread can handle signals. On any other this does nothing."""
    with contextlib.ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            before = signal.getsignal(number) or signal.SIG_DFL
            restore.enter_context(undone_in_children(partial(signal.signal, number, before)))
            signal.signal(number, handler)
        yield
