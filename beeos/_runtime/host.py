"""The machine and the process that we are a guest in: its clock, paths, forks and signals."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import stat
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

from ..errors import ConfigError

# Python's monotonic clock stops during a suspend, which would make an expired lease look valid.
_COUNTS_SLEEP = "CLOCK_MONOTONIC" if sys.platform == "darwin" else "CLOCK_BOOTTIME"
steady: Callable[[], float] = time.monotonic
if sys.platform == "win32":
    # This one counts a suspend too. The monotonic clock moves in steps of 16 ms there, which is
    # too coarse to tell whether a Stop came before or after a gap in the socket.
    steady = time.perf_counter
elif hasattr(time, _COUNTS_SLEEP):
    steady = functools.partial(time.clock_gettime, getattr(time, _COUNTS_SLEEP))


# The one sentence with which Windows is refused what it lacks.


POSIX_ONLY = (
    "the terminal, the relay and `send` need a POSIX system, so they do not work on Windows"
)


def require_posix() -> None:
    if sys.platform == "win32":
        raise ConfigError(POSIX_ONLY)


# Paths as people type them, and files that only their owner may open.


def expand(path: str | os.PathLike[str]) -> str:
    """Replace a leading `~`. One that names no home would become a folder called `~`."""
    typed = os.fsdecode(path)
    is_file_name = "." in typed and not os.path.dirname(typed)  # as Office's ~$a.docx is
    if is_file_name and os.name == "nt":
        return typed  # Windows would make up a home for a user of that name
    text = os.path.expanduser(typed)
    if text.startswith("~") and not is_file_name:
        raise ConfigError(f"{text} starts with a home folder that is not known; give a full path")
    return text


def private_folder(folder: Path) -> None:
    """Make a folder, or close an existing one to other users.

    One such as /tmp, a home or a project serves others too, so its mode is left alone. It shows
    that by its sticky bit, or by the folders in it.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        if not (folder.stat().st_mode & stat.S_ISVTX or any(map(Path.is_dir, folder.iterdir()))):
            make_private(folder)


def private_file(path: Path) -> None:
    """Make an empty file, or close an existing one to other users without opening it."""
    if not path.exists():
        path.touch(mode=0o600)
    make_private(path)


def replace_file(path: str | os.PathLike[str], text: str) -> None:
    """Save text so that a crash leaves the old file or the new one, and only our user can read it.

    It is on the disk when this returns. One thread at a time may replace a file.
    """
    path = Path(path)
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with open(draft, "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    if os.name == "posix":
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_private(path: Path) -> None:
    with contextlib.suppress(OSError):  # it is not there, is not ours, or its disk has no modes
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & 0o077:
            path.chmod(mode & ~0o077)


# What a forked child must not keep: our locks, listening sockets and signal handlers.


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
    if sys.platform != "win32":
        stopping = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        _masks.append((threading.get_ident(), signal.pthread_sigmask(signal.SIG_BLOCK, stopping)))


def _resume() -> None:
    for entry in reversed(_masks.copy()):
        if sys.platform != "win32" and entry[0] == threading.get_ident():
            _masks.remove(entry)
            signal.pthread_sigmask(signal.SIG_SETMASK, entry[1])


def _clean_up() -> None:
    try:
        while _cleanups:
            _cleanups.pop()()
    finally:
        _resume()
        _masks.clear()


# Handling the signals that ask a process to stop.


# On Windows, no signal ends a wait for a lock, so its handler runs only between two waits.
# Elsewhere, Python can sleep through a signal that comes just as a wait begins.
_LONGEST_WAIT = 0.1 if sys.platform == "win32" else 5.0


def stop_signals() -> list[int]:
    """SIGHUP and Windows' Ctrl-Break count unless they are ignored, as under nohup, or in use."""
    other = getattr(signal, "SIGBREAK" if sys.platform == "win32" else "SIGHUP")
    if signal.getsignal(other) == signal.SIG_DFL:
        return [signal.SIGTERM, signal.SIGINT, other]
    return [signal.SIGTERM, signal.SIGINT]


def press_ctrl_c() -> None:
    """From any thread, have the main thread run its handler for SIGINT."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)  # which, unlike that, ends the main thread's wait


def wait_in_steps(wait: Callable[[float], object], timeout: float | None) -> None:
    """Call `wait(seconds)` until its result is true or the time is over, so Ctrl-C is heard."""
    deadline = math.inf if timeout is None else steady() + timeout
    hears_signals = threading.current_thread() is threading.main_thread()
    step = _LONGEST_WAIT if hears_signals else 3600.0
    while (left := deadline - steady()) > step:
        if wait(step):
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
