"""Which of the agent's sessions belongs to which conversation, in the state folder.

Every worker comes here. `_lock` guards the pairs, and is not held while the file is written.
`_writing` guards the file and is taken first. One write saves all the changes that waited for it.
"""

from __future__ import annotations

import contextlib
import json
import threading
from pathlib import Path
from typing import Any, NamedTuple

from beeos import backoff, replace_file
from beeos.errors import StateError

from ._connection import log
from ._protocol import at, text_at

FILE_NAME = "acp-sessions.json"
MAX_PAIRS = 2_000
_VERSION = 2
_WHILE_IT_IS_READ = backoff.BackoffPolicy(8, 20, 500, 2)  # as by a virus scanner on Windows


class Pair(NamedTuple):
    session_id: str
    generation: str | None = None  # of the history that it knows. Each clear begins another.
    has_failed: bool = False  # in its last turn


class Pairs:
    """With no folder, they are kept in memory. Past the limit, the least recently used go."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / FILE_NAME
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._saved: dict[str, Pair] | None = None  # what we last wrote
        self._pairs: dict[str, Pair] | None = None
        self._is_behind = False  # the last save failed, as on Windows while the file is being read
        self._read()  # only to check it: under a standby, the live process still changes it
        if self._path:
            with contextlib.suppress(OSError):  # there may be none yet
                self._path.chmod(0o600)

    def get(self, conversation_id: str) -> Pair | None:
        with self._lock:
            return self._loaded().get(conversation_id)

    def put(self, conversation_id: str, pair: Pair | None) -> None:
        with self._lock:
            pairs = self._loaded()
            before = pairs.pop(conversation_id, None)
            if pair:
                pairs[conversation_id] = pair
            while len(pairs) > MAX_PAIRS:
                del pairs[next(iter(pairs))]
        path = self._path
        if not path or (before == pair and not self._is_behind and path.exists()):
            return
        removed = None if pair else before  # it must not come back, so that save is not put off
        try:
            backoff.retry(
                lambda: self._save(path),
                _WHILE_IT_IS_READ,
                retryable=lambda error: bool(removed) and isinstance(error, PermissionError),
            )
        except OSError as error:
            self._is_behind = True
            if removed:
                with self._lock:
                    pairs[conversation_id] = removed
                raise
            log.error("%s cannot be written: %s", path, error.strerror)

    def _save(self, path: Path) -> None:
        with self._writing:
            with self._lock:
                pairs = dict(self._loaded())
            if pairs != self._saved or not path.exists():
                _write(path, pairs)
                self._saved = pairs
            self._is_behind = False

    def _loaded(self) -> dict[str, Pair]:
        if self._pairs is None:
            self._pairs = self._read()
        return self._pairs

    def _read(self) -> dict[str, Pair]:
        if not (self._path and self._path.exists()):
            return {}
        try:
            document = json.loads(self._path.read_bytes())
            version, pairs = at(document, "version"), at(document, "sessions")
            if version not in (1, _VERSION):
                raise ValueError(f"it is of version {version!r}, and this release reads 1 and 2")
            if not isinstance(pairs, dict):
                raise ValueError("its sessions are not a map")
            return {name: _pair_in(entry, version) for name, entry in pairs.items()}
        except (OSError, ValueError, RecursionError) as error:
            raise StateError(
                f"{self._path} cannot be used: {error}. Repair it, or delete it; "
                "each conversation then starts a new session from its history"
            ) from None


def _pair_in(entry: Any, version: int) -> Pair:
    session_id = entry if version == 1 else at(entry, "session_id")
    if not isinstance(session_id, str):
        raise ValueError("one of its sessions has no id")
    return Pair(session_id, text_at(entry, "generation") or None, at(entry, "has_failed") is True)


def _write(path: Path, pairs: dict[str, Pair]) -> None:
    entries = {name: pair._asdict() for name, pair in pairs.items()}
    replace_file(path, json.dumps({"version": _VERSION, "sessions": entries}, indent=1) + "\n")
