"""One harness per state folder."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from ..errors import StateError


def claim(folder: Path) -> sqlite3.Connection:
    """Hold the folder until the result is closed.

    SQLite's lock is portable, ends with the process, and is not inherited by a fork.
    """
    lock = None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = sqlite3.connect(str(folder / "lock"), timeout=0, check_same_thread=False)
        lock.execute("PRAGMA journal_mode = MEMORY")
        lock.execute("BEGIN EXCLUSIVE")
        return lock
    except (OSError, sqlite3.Error) as error:
        if lock:
            lock.close()
        if "locked" in str(error):
            raise StateError(
                f"the state folder {folder} is in use by another harness", code="in_use"
            ) from None
        raise StateError(f"the state folder {folder} cannot be written: {error}") from None
