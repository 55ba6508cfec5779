"""The journal, which keeps a handler from running twice, and the lock on its folder.

An operation is `received` (it is known here, but its handler has not started), `began`,
`finished` (its verdict is known here), and then `settled` (Cloud has it), `refused` (Cloud will
not take it) or `abandoned` (given up).

Any thread may call, and each write is one transaction. The one lock, taken by `with self`, guards
the connection and the hold on the folder. It is held across writes to the disk, and no other part's
lock is taken under it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import struct
import sys
import threading
from functools import partial
from pathlib import Path
from typing import IO, Any, Iterator, NamedTuple

from ._runtime.host import expand, make_private, private_file, private_folder, undone_in_children
from .errors import StateError
from .wire._json import WRAPPED_DEPTH, clip_text, decode_batch, encode, utf8
from .wire._routes import REQUEST

__all__ = ["Entry", "unsettled"]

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
# One that was only received, and has failed no try, needs nobody's attention.
_UNSETTLED = "state != 'settled' AND (state != 'received' OR tries > 0) AND note IS NOT 'dismissed'"
_INSERT = "INSERT OR IGNORE INTO operations (id, method, state, run, verdict) VALUES (?,?,?,?,?)"


class Entry(NamedTuple):
    operation_id: str
    method: str
    state: str
    tries: int
    run: Any  # a prompt's registration with Cloud, or the ids and the time of a request's row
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

    def open(self) -> None:
        """Raises StateError, with the code "in_use" if another harness has the folder."""
        try:
            self._hold_folder()
            self._connect(None)
        except BaseException:
            self._claim.close()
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

    def requests(self, count: int) -> list[Entry]:
        """Other agents' requests, oldest first: the unanswered, and the last `count`."""
        last = "SELECT seq FROM operations WHERE method = :method ORDER BY seq DESC LIMIT :count"
        wanted = f"state IN ('received', 'began', 'finished') OR seq IN ({last})"
        query = f"SELECT {_COLUMNS} FROM operations WHERE method = :method AND ({wanted})"
        with self:
            rows = self._db.execute(f"{query} ORDER BY seq", {"method": REQUEST, "count": count})
            return [entry for entry in map(_entry, rows) if entry.run]

    def receive(self, operation_id: str, method: str, run: Any = None) -> None:
        """Record that a request came, or that a prompt had its turn and so may have a run."""
        with self:
            self._insert(operation_id, method, "received", run and encode(run), None)

    def begin(self, operation_id: str, method: str, run: Any, *, again: bool) -> bool:
        """Record, on the disk itself, that a handler starts. False if it may not."""
        saved = run and encode(run)
        with self:
            self._db.execute("PRAGMA synchronous = FULL")
            try:
                if self._insert(operation_id, method, "began", saved, None):
                    return True
                # A start that was cut short counts as a try. In SQL, a true comparison is 1.
                change = "state = 'began', run = ?, note = NULL, tries = tries + (state = 'began')"
                only_if = "state IN ('received', 'began')" if again else "state = 'received'"
                return self._update(change, (saved,), operation_id, only_if)
            finally:
                self._db.execute("PRAGMA synchronous = NORMAL")

    def finish(self, operation_id: str, method: str, run: Any, verdict: Any) -> Any:
        """Record a verdict before Cloud hears of it. The first one stands, and is returned."""
        saved, data = run and encode(run), encode(verdict, WRAPPED_DEPTH)
        with self:
            change = "state = 'finished', run = coalesce(?, run), verdict = ?, note = NULL"
            only_if = "verdict IS NULL AND state != 'settled'"
            if self._update(change, (saved, data), operation_id, only_if):
                return verdict
            if self._insert(operation_id, method, "finished", saved, data):
                return verdict
            earlier = self._find(operation_id)
        return earlier.verdict if earlier and earlier.verdict else verdict

    def settle(self, operation_id: str) -> None:
        """Cloud has the verdict, so only the fact is kept, and where a request came from."""
        change = "state = 'settled', run = CASE method WHEN ? THEN run END, verdict = NULL"
        with self:
            self._update(change, (REQUEST,), operation_id)
            self._has_settled = True

    def count_try(self, operation_id: str, method: str) -> None:
        with self:
            self._insert(operation_id, method, "received", None, None)
            self._update("tries = tries + 1, note = nullif(note, 'dismissed')", (), operation_id)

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
    """The operations that are running, cut short, refused or given up, and not dismissed.

    It only reads, so another process may call it beside a live harness.
    """
    where = os.path.join(expand(state_dir), FILE_NAME)
    if not os.path.exists(where):
        return []
    # With no log beside it, nobody has it open, and even a reader would leave files behind.
    how = "mode=ro" if os.path.exists(f"{where}-wal") else "immutable=1"
    query = f"SELECT {_COLUMNS} FROM operations WHERE {_UNSETTLED} ORDER BY seq"
    with _visiting(where, how) as db:
        return [_entry(row) for row in db.execute(query)] if _version(db, where) else []


def dismiss(folder: Path, operation_id: str) -> None:
    """Take an operation off that list. It may be called beside a live harness.

    One that was refused or given up is then settled, and its text is erased. Any other keeps its
    state, since Cloud may still deliver it, and is on the list again if that brings more trouble.
    """
    update, this = "UPDATE operations SET", f"WHERE id = ? AND {_UNSETTLED}"
    is_over = "state IN ('refused', 'abandoned')"
    erase = f"{update} state = 'settled', verdict = NULL, note = NULL {this} AND {is_over}"
    with _visiting(str(folder / FILE_NAME), "mode=rw") as db:
        db.execute("PRAGMA secure_delete = ON")
        db.execute(erase, (operation_id,))
        db.execute(f"{update} note = 'dismissed' {this}", (operation_id,))
        db.execute(_EMPTY_LOG)


@contextlib.contextmanager
def _visiting(where: str, how: str) -> Iterator[sqlite3.Connection]:
    """Open a journal without holding its folder."""
    try:
        uri = f"{Path(where).absolute().as_uri()}?{how}"
        with contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as db:
            yield db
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


# The file locks that keep a state folder to one harness. Any thread may call.
#
# SQLite's locks are POSIX locks, which a process loses when it closes any descriptor of the file,
# as a backup made from inside it does. Linux's open-file locks have no such flaw, and the two kinds
# keep each other out. Other systems are left with SQLite's.
#
# Windows can be asked about a lock only by taking it, which would turn a starting harness away. So
# there the holder also locks one further byte as a sign, and those who only look try that one.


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
