"""One harness per state folder.

SQLite's locks are POSIX locks, which a process loses when it closes any descriptor of the file, as
a backup made from inside it does. Linux's open-file locks have no such flaw, and the two kinds keep
each other out. Other systems are left with SQLite's.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import struct
import sys
from functools import partial
from pathlib import Path

from .._forks import undone_in_children
from ..errors import StateError

LOCK_NAME = "lock"

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # fcntl names them only from Python 3.9
_FLOCK = struct.Struct("hhqqi0q")  # type, whence, start, length, pid
# An open-file lock names no process, so ours does that by how far it reaches past SQLite's bytes.
_SQLITES_END = 0x40000200
# The bytes on which SQLite shows that it has a database, and that database's index, open.
_DATABASE_IN_USE, _INDEX_IN_USE = (0x40000002, 510), (128, 1)


def claim(folder: Path) -> contextlib.ExitStack:
    """Hold the folder until the result is closed, or the process ends."""
    try:
        with contextlib.ExitStack() as held:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _lock(
                held, str(folder / LOCK_NAME), 0, _SQLITES_END + os.getpid(), exclusive=True
            ):
                lock = sqlite3.connect(str(folder / LOCK_NAME), timeout=0, check_same_thread=False)
                held.callback(lock.close)
                lock.execute("PRAGMA journal_mode = MEMORY")
                lock.execute("BEGIN EXCLUSIVE")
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
    try:
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError), open(folder / LOCK_NAME, "rb") as file:
                wish = _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)
                kind, _, _, length, pid = _FLOCK.unpack(fcntl.fcntl(file, _F_OFD_GETLK, wish))
                return None if kind == fcntl.F_UNLCK else int(max(pid, length - _SQLITES_END, 0))
        claim(folder).close()
    except StateError as error:
        if error.code != "in_use":
            raise
        return 0
    return None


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

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    held.enter_context(undone_in_children(partial(os.close, descriptor)))
    kind = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
    try:
        fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True
