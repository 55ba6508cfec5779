"""Handling the signals that ask a process to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Callable, Iterator


@contextlib.contextmanager
def handling_signals(handler: Callable[..., object]) -> Iterator[None]:
    """Only the main thread can handle signals. On any other this does nothing."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                before = signal.signal(number, handler)
                restore.callback(signal.signal, number, before or signal.SIG_DFL)
        yield
