"""The journal's one table. Any thread may call; each write is one transaction.

An operation is `received` (it has had its turn, but its handler has not started), `began`,
`finished` (its verdict is known here), and then `settled` (Cloud has it), `refused` (Cloud will
not take it) or `abandoned` (given up).

The harness's workers and its intake write here, and the upkeep thread restores lost files. The one
lock, taken by `with self`, guards the connection and the hold on the folder. It is held across
writes to the disk, and no other part's lock is taken under it.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from pathlib import Path
from typing import Any, NamedTuple

from .._runtime.paths import expand, make_private, private_file
from ..errors import StateError
from ..wire._clip import clip_text
from ..wire._json import WRAPPED_DEPTH, decode_batch, encode, utf8
from ._folder import LOCK_NAME, claim, file_ids, show_in_use

FILE_NAME = "journal.sqlite3"
VERSION = 1

_KEEP_ON_DISK, _KEEP_IN_MEMORY = 100_000, 10_000
_PRUNE_EVERY = 256
_COLUMNS = "id, method, state, tries, run, verdict, note"
_SCHEMA = f"""
BEGIN;
CREATE TABLE operations (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    method TEXT NOT NULL,
    state TEXT NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0,
    run BLOB,
    verdict BLOB,
    note TEXT
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_EMPTY_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"  # gives 0 first, unless a reader is in the way
_BUSY_TIMEOUT_MS = 5_000  # as sqlite3.connect sets it
_INSERT = "INSERT OR IGNORE INTO operations (id, method, state, run, verdict) VALUES (?,?,?,?,?)"


class Entry(NamedTuple):
    operation_id: str
    method: str
    state: str
    tries: int
    run: Any  # a prompt's registration with Cloud
    verdict: Any  # the final response and the reply, until Cloud has them
    note: str | None  # why it was refused or given up


class Journal:
    """With no folder it lives in memory."""

    _db: sqlite3.Connection
    _opened: list[tuple[int, int] | None]  # the ids of its files

    def __init__(self, folder: Path | None) -> None:
        self._where = str(folder / FILE_NAME) if folder else ":memory:"
        self._keep = _KEEP_ON_DISK if folder else _KEEP_IN_MEMORY
        self._lock = threading.Lock()
        self._folder = folder  # None in memory, and once it is closed
        self._files = [self._where + end for end in ("", "-wal", "-shm")]
        self._claim = contextlib.ExitStack()  # closing it frees the folder
        self._open = contextlib.ExitStack()  # closing it closes the database
        self._has_settled = True  # since the log was last emptied
        self._claimed: object = None  # the id of the lock file that is held
        try:
            self._hold_folder()
            self._connect(None)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._open.close()
            self._claim.close()
            self._folder = None

    def restore_if_lost(self) -> bool:
        """If the files were deleted or replaced, take the folder and write them again."""
        with self:
            if not self._folder:
                return False
            self._hold_folder()
            if file_ids(*self._files) == self._opened:
                return False
            copy = _connect(":memory:")
            self._db.backup(copy)
            self._open.close()
            self._db, self._opened = copy, []  # the copy serves if the rest fails
            for path in self._files:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            self._connect(copy)
            copy.close()
            return True

    def empty_log(self) -> None:
        """The write-ahead log keeps the text of settled replies until it is emptied."""
        with self:
            if self._folder and self._has_settled:
                self._db.execute("PRAGMA busy_timeout = 0")  # a reader only puts it off
                try:
                    self._has_settled = self._db.execute(_EMPTY_LOG).fetchone()[0] != 0
                finally:
                    self._db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")

    def _hold_folder(self) -> None:
        """The new lock is taken before the old one is freed, which a standby relies on."""
        if self._folder and file_ids(self._folder / LOCK_NAME) != self._claimed:
            before, self._claim = self._claim, claim(self._folder)
            self._claimed = file_ids(self._folder / LOCK_NAME)
            before.close()

    def _connect(self, content: sqlite3.Connection | None) -> None:
        try:
            if self._folder:
                private_file(Path(self._where))  # SQLite gives the two that it makes the same mode
                for path in self._files[1:]:
                    make_private(Path(path))
            with contextlib.ExitStack() as opened:
                db = opened.enter_context(contextlib.closing(_connect(self._where)))
                if content:
                    content.backup(db)
                if _version(db, self._where) == 0:
                    db.executescript(_SCHEMA)
                db.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    # Only with these does a flush on macOS get past the drive's own cache.
                    "PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON;"
                    "PRAGMA secure_delete = ON;"  # or a settled reply's text stays in a free page
                    "PRAGMA cache_size = -512; PRAGMA journal_size_limit = 4194304;"
                    f"PRAGMA user_version = {VERSION};"  # a write, to find a read-only disk now
                )
                if self._folder:
                    show_in_use(opened, self._where)
                self._db, self._opened = db, file_ids(*self._files)
                self._open = opened.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise _broken(self._where, error) from None

    def find(self, operation_id: str) -> Entry | None:
        with self:
            return self._find(operation_id)

    def receive(self, operation_id: str, method: str) -> None:
        """Record that an operation has had its turn, so Cloud may have a run for it."""
        with self:
            self._insert(operation_id, method, "received", None, None)

    def begin(self, operation_id: str, method: str, run: Any, *, again: bool) -> bool:
        """Record, on the disk itself, that a handler starts. False if it may not."""
        saved = run and encode(run)
        with self:
            self._db.execute("PRAGMA synchronous = FULL")
            try:
                if self._insert(operation_id, method, "began", saved, None):
                    return True
                # A start that was cut short counts as a try. In SQL, a true comparison is 1.
                change = "state = 'began', run = ?, tries = tries + (state = 'began')"
                only_if = "state IN ('received', 'began')" if again else "state = 'received'"
                return self._update(change, (saved,), operation_id, only_if)
            finally:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def finish(self, operation_id: str, method: str, run: Any, verdict: Any) -> Any:
        """Record a verdict before Cloud hears of it. The first one stands, and is returned."""
        saved, data = run and encode(run), encode(verdict, WRAPPED_DEPTH)
        with self:
            change = "state = 'finished', run = coalesce(?, run), verdict = ?"
            only_if = "verdict IS NULL AND state != 'settled'"
            if self._update(change, (saved, data), operation_id, only_if):
                return verdict
            if self._insert(operation_id, method, "finished", saved, data):
                return verdict
            earlier = self._find(operation_id)
        return earlier.verdict if earlier and earlier.verdict else verdict

    def settle(self, operation_id: str) -> None:
        """Cloud has the verdict, so only the fact is kept."""
        with self:
            self._update("state = 'settled', run = NULL, verdict = NULL", (), operation_id)
            self._has_settled = True

    def count_try(self, operation_id: str, method: str) -> None:
        with self:
            self._insert(operation_id, method, "received", None, None)
            self._update("tries = tries + 1", (), operation_id)

    def set_aside(self, operation_id: str, method: str, state: str, note: str) -> None:
        operation_id, note = utf8(operation_id).decode(), utf8(clip_text(note, 8_192)).decode()
        with self:
            self._insert(operation_id, method, state, None, None)
            self._update("state = ?, note = ?", (state, note), operation_id)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._lock.release()
        if isinstance(error, (OSError, sqlite3.Error)):
            raise _broken(self._where, error) from None

    def _find(self, operation_id: str) -> Entry | None:
        query = f"SELECT {_COLUMNS} FROM operations WHERE id = ?"
        rows = self._db.execute(query, (operation_id,)).fetchall()
        return _entry(rows[0]) if rows else None

    def _update(self, change: str, values: tuple[Any, ...], id: str, only_if: str = "1") -> bool:
        query = f"UPDATE operations SET {change} WHERE id = ? AND {only_if}"
        return self._db.execute(query, (*values, id)).rowcount > 0

    def _insert(self, *values: Any) -> bool:
        cursor = self._db.execute(_INSERT, values)
        inserted, seq = cursor.rowcount > 0, cursor.lastrowid or 0
        if inserted and seq % _PRUNE_EVERY == 0 and seq > self._keep:
            # Behind the newest entries, only a bounded number of unsettled ones stay.
            self._db.execute(
                "DELETE FROM operations WHERE seq <= :old AND seq NOT IN ("
                "SELECT seq FROM operations WHERE seq <= :old AND state != 'settled' "
                "ORDER BY seq DESC LIMIT :spared)",
                {"old": seq - self._keep, "spared": self._keep // 10},
            )
        return inserted


def unsettled(state_dir: str | os.PathLike[str]) -> list[Entry]:
    """The operations that are running, cut short, refused or given up.

    It only reads, so another process may call it beside a live harness.
    """
    where = os.path.join(expand(state_dir), FILE_NAME)
    if not os.path.exists(where):
        return []
    # With no log beside it, nobody has it open, and even a reader would leave files behind.
    how = "mode=ro" if os.path.exists(f"{where}-wal") else "immutable=1"
    try:
        uri = f"{Path(where).absolute().as_uri()}?{how}"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            # One that was only received, and has failed no try, needs nobody's attention.
            is_open = "state != 'settled' AND (state != 'received' OR tries > 0)"
            query = f"SELECT {_COLUMNS} FROM operations WHERE {is_open} ORDER BY seq"
            return [_entry(row) for row in db.execute(query)] if _version(db, where) else []
    except (OSError, sqlite3.Error) as error:
        raise _broken(where, error) from None


def _connect(where: str) -> sqlite3.Connection:
    return sqlite3.connect(where, isolation_level=None, check_same_thread=False)


def _version(db: sqlite3.Connection, where: str) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise StateError(
            f"the journal {where} is of version {version}, and this release reads {VERSION}. "
            "It was left untouched; upgrade beeos"
        )
    return version


def _entry(row: tuple[Any, ...]) -> Entry:
    operation_id, method, state, tries, run, verdict, note = row
    run, verdict = (data and decode_batch(data, exact=True) for data in (run, verdict))
    return Entry(operation_id, method, state, tries, run, verdict, note)


def _broken(where: str, error: Exception) -> StateError:
    return StateError(f"the journal {where} cannot be used: {error}. Check the disk and its rights")
