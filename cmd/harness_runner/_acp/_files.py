"""Where a conversation's session works, the files that it sends, and those that it is sent.

Attachments are kept where the agent cannot look. For a turn they are copied into the session's
folder, because agents ask before they read anything outside it, and afterwards the copies are
removed. A file that the agent could touch is read through no link, since one could lead to the key.

A conversation's files are used only by the worker that holds its session. `_lock` guards `_lent`,
and is held while the files of other conversations are removed.
"""

from __future__ import annotations

import contextlib
import errno
import filecmp
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
import threading
from pathlib import Path
from typing import IO, Iterator, NamedTuple, Sequence

from beeos import BeeOSError
from beeos.chat import Attachment
from beeos.errors import ConfigError

from ._connection import log

FILES_PREFIX = ".beeos-attachments-"
MAX_SENT = 100 << 20  # bytes of a file that the agent sends


class Place(NamedTuple):
    cwd: Path
    name: str  # stands for the conversation in a path

    @property
    def files(self) -> Path:
        return self.cwd / f"{FILES_PREFIX}{self.name}"


class Places:
    """With `workspaces`, each conversation works in a folder of its own there."""

    def __init__(self, workspaces: str | None) -> None:
        self.is_shared = workspaces is None
        self.root = Path(os.path.expanduser(workspaces or "")).resolve()
        if workspaces is not None and not workspaces.strip():
            raise ConfigError("--workspaces needs a folder")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"--workspaces {self.root} cannot be made: {error.strerror}"
            ) from None

    def of(self, conversation_id: str) -> Place:
        """The id may hold anything, so only a harmless start of it and its hash are used."""
        digest = hashlib.sha256(conversation_id.encode(errors="replace")).hexdigest()[:24]
        start = re.sub("[^A-Za-z0-9]+", "-", conversation_id)[:36].strip("-")
        cwd = self.root
        if conversation_id and not self.is_shared:
            cwd /= f"{start}-{digest}" if start else digest
        return Place(cwd, digest[:12])

    def folders_for_files(self) -> list[Path]:
        """The `files` of all places, as far as they exist."""
        return list(self.root.glob(f"{'' if self.is_shared else '*/'}{FILES_PREFIX}*"))


def open_to_send(place: Place, typed: str, hidden: Sequence[Path]) -> IO[bytes]:
    """A file that the agent names. The runner can read more than the agent, and must not for it."""
    try:
        path = Path(os.path.realpath(place.cwd / typed))
        if place.cwd not in (path, *path.parents):
            raise BeeOSError(f"that path leads outside {place.cwd}; copy the file there first")
        inner = path.relative_to(place.files if place.files in path.parents else place.cwd)
        if any(name.startswith(".") for name in inner.parts) or _lies_in(path, hidden):
            raise BeeOSError("that file is hidden, and hidden files are not sent")
        file = _open_plain(path)
    except (OSError, ValueError) as error:
        raise BeeOSError(
            f"that file cannot be read ({getattr(error, 'strerror', error)})"
        ) from None
    if os.fstat(file.fileno()).st_size > MAX_SENT:
        file.close()
        raise BeeOSError(f"that file is too large; the limit is {MAX_SENT >> 20} MiB")
    return file


def _lies_in(path: Path, hidden: Sequence[Path]) -> bool:
    """Compares the files themselves, as each may have other names."""
    steps = list(filter(os.path.exists, (path, *path.parents)))
    return any(each.samefile(secret) for secret in filter(os.path.exists, hidden) for each in steps)


def _open_plain(path: Path) -> IO[bytes]:
    """No step of the absolute path may be a link, even if the agent swaps one in just now."""
    if sys.platform == "win32":  # where nothing is hidden from the agent anyway
        return open(path, "rb")
    folder_only = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.ExitStack() as opened:
        folder = None
        for name in path.parent.parts:
            folder = os.open(name, folder_only, dir_fd=folder)
            opened.callback(os.close, folder)
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a plain file")
    return open(descriptor, "rb")


# Attachments: kept for their conversation, and lent to its turns.


FOLDER_NAME = "acp-attachments.v1"
MAX_EACH, MAX_ALL = 256 << 20, 1 << 30  # bytes, for one conversation and for all
_LEAST_SIZE = 256 << 10  # counted for each file, so that tiny ones are bounded too
# An attachment's name never starts with a dot.
_GENERATION, _IGNORE, _DRAFT = ".generation", ".gitignore", ".draft"


class File(NamedTuple):
    attachment: Attachment
    kept: Path
    lent: Path


class Loan(NamedTuple):
    new: list[File]
    earlier: list[Path]


class Attachments:
    """Copies go to `spare` if a session's folder cannot be written."""

    def __init__(self, root: Path, spare: Path, places: Places) -> None:
        self._root, self._spare, self._places = root, spare, places
        self._lock = threading.Lock()
        self._lent: set[Path] = set()  # the kept folders of the turns that are under way
        self._has_swept = False

    def forget(self, place: Place) -> None:
        for folder in (self._root / place.name, place.files, self._spare / place.name):
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def lending(
        self, place: Place, generation: str | None, attachments: Sequence[Attachment]
    ) -> Iterator[Loan]:
        """Keep a prompt's attachments, and lend them together with the earlier ones.

        Each clear begins a new `generation`, which ends the files of the last.
        """
        kept = self._root / place.name
        with contextlib.ExitStack() as ending:
            with self._lock:
                self._sweep_once()
                self._lent.add(kept)
            ending.callback(self._finish, kept, has_grown=bool(attachments))
            with contextlib.suppress(OSError):
                if generation and (kept / _GENERATION).read_text("utf-8") != generation:
                    self.forget(place)
            earlier, loan = _files_in(kept), Loan([], [])
            if earlier or attachments:
                self._open(kept, generation)
                lent = self._folder_to_lend_to(place)
                ending.callback(_take_back, kept, lent)
                loan.earlier.extend(_lend(path, lent) for path in earlier)
                for attachment in attachments:
                    path = _keep(attachment, kept, lent)
                    loan.new.append(File(attachment, path, _lend(path, lent)))
            yield loan

    def _open(self, kept: Path, generation: str | None) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        kept.mkdir(mode=0o700, exist_ok=True)
        if generation and not (kept / _GENERATION).exists():
            (kept / _GENERATION).touch(mode=0o600)
            (kept / _GENERATION).write_text(generation, "utf-8")

    def _folder_to_lend_to(self, place: Place) -> Path:
        with contextlib.suppress(OSError):
            place.files.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not place.files.is_symlink():
                place.files.chmod(0o700)
                with contextlib.suppress(FileExistsError), open(place.files / _IGNORE, "x") as file:
                    file.write("*\n")
                return place.files
        (self._spare / place.name).mkdir(mode=0o700, exist_ok=True)
        return self._spare / place.name

    def _sweep_once(self) -> None:
        """Take back what a crash left. Not at the start, when a standby's peer may be using it."""
        if not self._has_swept:
            self._has_swept = True
            for lent in self._places.folders_for_files():
                if (kept := self._root / lent.name[len(FILES_PREFIX) :]).is_dir():
                    _take_back(kept, lent)

    def _finish(self, kept: Path, *, has_grown: bool) -> None:
        with self._lock:
            self._lent.remove(kept)
            if has_grown:
                _trim(_files_in(kept), MAX_EACH)
                idle = [each for each in self._root.glob("*") if each not in self._lent]
                _trim([path for each in idle for path in _files_in(each)], MAX_ALL)


def _files_in(kept: Path) -> list[Path]:
    return sorted(kept.glob("[!.]*"))


def _keep(attachment: Attachment, kept: Path, lent: Path) -> Path:
    path = attachment.save(kept)
    path.chmod(0o600)
    if os.path.lexists(lent / path.name):  # the agent's own file has that name
        return path.rename(kept / f"{path.stem}-{secrets.token_hex(4)}{path.suffix}")
    return path


def _lend(path: Path, lent: Path) -> Path:
    copy, draft = lent / path.name, lent / _DRAFT
    if not os.path.lexists(copy):
        draft.unlink(missing_ok=True)
        with open(path, "rb") as source, open(draft, "xb") as target:  # "x" follows no link
            shutil.copyfileobj(source, target)
        os.replace(draft, copy)
    return copy


def _take_back(kept: Path, lent: Path) -> None:
    """Changes to the copies are kept. Files that the agent has added there are left."""
    if lent.is_symlink():
        return
    for path in _files_in(kept):
        with contextlib.suppress(OSError):
            copy = lent / path.name
            if not (copy.is_symlink() or filecmp.cmp(path, copy, shallow=False)):
                _keep_changed(copy, path)
            copy.unlink()
    with contextlib.suppress(OSError):
        (lent / _DRAFT).unlink(missing_ok=True)
        if set(os.listdir(lent)) <= {_IGNORE}:
            shutil.rmtree(lent)


def _keep_changed(copy: Path, path: Path) -> None:
    draft = path.with_name(_DRAFT)
    draft.touch(mode=0o600)
    real = copy.parents[1].resolve() / copy.parent.name / copy.name
    with _open_plain(real) as source, open(draft, "wb") as target:
        shutil.copyfileobj(source, target)
    os.replace(draft, path)


def _trim(paths: list[Path], limit: int) -> None:
    """Keep as many of these files as fit within the limit, the newest first."""
    with contextlib.suppress(FileNotFoundError):  # a clear has made room meanwhile
        for path in sorted(paths, key=os.path.getmtime, reverse=True):
            size = max(path.stat().st_size, _LEAST_SIZE)
            if size <= limit:
                limit -= size
            else:
                log.warning("the attachment %s is removed to make room", path)
                path.unlink()
                if not _files_in(path.parent):
                    shutil.rmtree(path.parent)
