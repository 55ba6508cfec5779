"""What a forked child must not keep: our locks, listening sockets and signal handlers."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from typing import Any, Callable, Iterator

_cleanups: list[Callable[[], object]] = []
_masks: list[tuple[int, Any]] = []  # each thread that is forking, with the signals it had blocked


class Birthplace:
    """The process that made something. A forked child has a copy of it, but not its threads."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def forked(self) -> bool:
        """Whether this is a child of that process."""
        return self._pid != os.getpid()


@contextlib.contextmanager
def undone_in_children(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` once in each process: here on leaving, and in a child right after its fork."""
    _register()
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        if cleanup in _cleanups:
            _cleanups.remove(cleanup)
            cleanup()


@functools.lru_cache(maxsize=None)
def _register() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_hold_signals, after_in_parent=_resume, after_in_child=_clean_up)


def _hold_signals() -> None:
    """A signal that reached the child before its handlers are put back would be lost."""
    stopping = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    _masks.append((threading.get_ident(), signal.pthread_sigmask(signal.SIG_BLOCK, stopping)))


def _resume() -> None:
    for entry in reversed(_masks.copy()):
        if entry[0] == threading.get_ident():
            _masks.remove(entry)
            signal.pthread_sigmask(signal.SIG_SETMASK, entry[1])


def _clean_up() -> None:
    try:
        while _cleanups:
            _cleanups.pop()()
    finally:
        _resume()
        _masks.clear()
