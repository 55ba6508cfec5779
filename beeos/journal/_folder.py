"""The file locks that keep a state folder to one harness. Any thread may call.

SQLite's locks are POSIX locks, which a process loses when it closes any descriptor of the file, as
a backup made from inside it does. Linux's open-file locks have no such flaw, and the two kinds keep
each other out. Other systems are left with SQLite's.

Windows can be asked about a lock only by taking it, which would turn a starting harness away. So
there the holder also locks one further byte as a sign, and those who only look try that one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import sys
from functools import partial
from pathlib import Path
from typing import IO

from .._runtime.forks import undone_in_children
from .._runtime.paths import private_file, private_folder
from ..errors import StateError

if sys.platform == "win32":
    import msvcrt

LOCK_NAME = "lock"

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # fcntl names them only from Python 3.9
_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, pid
# An open-file lock names no process, so ours does that by how far it reaches past SQLite's bytes.
_SQLITES_END = 0x40000200
# The bytes on which SQLite shows that it has a database, and that database's index, open.
_DATABASE_IN_USE, _INDEX_IN_USE = (0x40000002, 510), (128, 1)

# Folders that a process holds by SQLite's lock, with its id. It must not open their lock files.
_held_by_sqlite: set[tuple[int, Path]] = set()


def claim(folder: Path) -> contextlib.ExitStack:
    """Hold the folder until the result is closed, or the process ends."""
    import sqlite3  # the relay's client uses this module too, and needs no SQLite

    try:
        with contextlib.ExitStack() as held:
            private_folder(folder)
            private_file(folder / LOCK_NAME)
            path = str(folder / LOCK_NAME)
            if not _lock(held, path, 0, _SQLITES_END + os.getpid(), exclusive=True):
                lock = sqlite3.connect(path, timeout=0, check_same_thread=False)
                held.callback(lock.close)
                lock.execute("PRAGMA journal_mode = MEMORY")
                lock.execute("BEGIN EXCLUSIVE")
                _put_up_sign_on_windows(held, path)
                _held_by_sqlite.add(ours := (os.getpid(), folder.resolve()))
                held.callback(_held_by_sqlite.discard, ours)
            return held.pop_all()
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, BlockingIOError) or "is locked" in str(error):
            message = f"the state folder {folder} is in use by another harness"
            raise StateError(message, code="in_use") from None
        raise StateError(f"the state folder {folder} cannot be written: {error}") from None


def holder(folder: Path) -> int | None:
    """The id of the process that holds the folder, 0 if it does not show, or None if none does."""
    if not (folder / LOCK_NAME).exists():
        return None
    if (os.getpid(), folder.resolve()) in _held_by_sqlite:
        return 0
    if lock_file := open_lock(folder):
        with lock_file:
            return holder_of(lock_file)
    try:
        with open(folder / LOCK_NAME, "rb") as file:
            return 0 if _is_locked(file) else None
    except OSError as error:
        raise StateError(f"the state folder {folder} cannot be read: {error}") from None


def _is_locked(file: IO[bytes]) -> bool:
    if sys.platform == "win32":
        file.seek(_SQLITES_END)
        with contextlib.suppress(OSError):
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            return False
    else:
        with contextlib.suppress(BlockingIOError, PermissionError):
            os.lockf(file.fileno(), os.F_TEST, 0)
            return False
    return True


def _put_up_sign_on_windows(held: contextlib.ExitStack, path: str) -> None:
    if sys.platform == "win32":
        file = held.enter_context(open(path, "rb"))  # noqa: SIM115
        file.seek(_SQLITES_END)
        msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)  # waits for one who is looking
        held.callback(msvcrt.locking, file.fileno(), msvcrt.LK_UNLCK, 1)


def open_lock(folder: Path) -> IO[bytes] | None:
    """The lock file, to ask `holder_of` about. None if there is none, or the system cannot say."""
    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(open(folder / LOCK_NAME, "rb"))
        holder_of(file)  # raises where there are no open-file locks
        stack.pop_all()
        return file
    return None


def holder_of(lock_file: IO[bytes]) -> int | None:
    """As `holder`, for a lock file that may have been deleted since it was opened."""
    if sys.platform == "win32":
        raise OSError("there are no open-file locks")
    import fcntl

    question = _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)  # what would block a lock on all of it?
    kind, _, _, length, pid = _FLOCK.unpack(fcntl.fcntl(lock_file, _F_OFD_GETLK, question))
    if kind == fcntl.F_UNLCK:
        return None
    return int(max(pid, length - _SQLITES_END, 0))


def show_in_use(held: contextlib.ExitStack, database: str) -> None:
    """Keep another process from taking an open database for abandoned, and removing its log."""
    _lock(held, database, *_DATABASE_IN_USE, exclusive=False)
    _lock(held, f"{database}-shm", *_INDEX_IN_USE, exclusive=False)


def file_ids(*paths: str | Path) -> list[tuple[int, int] | None]:
    """What tells each file from one that was put in its place."""
    return [_file_id(path) for path in paths]


def _file_id(path: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def _lock(
    held: contextlib.ExitStack, path: str, start: int, length: int, *, exclusive: bool
) -> bool:
    """False if the system has no open-file locks. Raises BlockingIOError if another has it."""
    if sys.platform != "linux":
        return False
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    held.enter_context(undone_in_children(partial(os.close, descriptor)))
    kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True
