"""Which of the agent's sessions belongs to which conversation, in the state folder."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path

from beeos.errors import StateError

from ._connection import log
from ._protocol import at

FILE_NAME = "acp-sessions.json"
MAX_PAIRS = 2_000
_VERSION = 1


class Pairs:
    """With no folder, they are kept in memory. Past the limit, the least recently used go."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / FILE_NAME
        self._lock = threading.Lock()  # guards the file and the dict
        self._pairs: dict[str, str] | None = None
        self._read()  # only to check it: under a standby, the live process still changes it

    def get(self, conversation_id: str) -> str | None:
        with self._lock:
            return self._loaded().get(conversation_id)

    def put(self, conversation_id: str, session_id: str | None) -> None:
        with self._lock:
            pairs = self._loaded()
            before = pairs.pop(conversation_id, None)
            if session_id:
                pairs[conversation_id] = session_id
            while len(pairs) > MAX_PAIRS:
                del pairs[next(iter(pairs))]
            if self._path and (before != session_id or not self._path.exists()):
                try:
                    _write(self._path, pairs)
                except OSError as error:
                    if before and not session_id:  # what was cleared must not come back
                        pairs[conversation_id] = before
                        raise
                    log.error("%s cannot be written: %s", self._path, error.strerror)

    def _loaded(self) -> dict[str, str]:
        if self._pairs is None:
            self._pairs = self._read()
        return self._pairs

    def _read(self) -> dict[str, str]:
        if not (self._path and self._path.exists()):
            return {}
        try:
            document = json.loads(self._path.read_bytes())
            version, pairs = at(document, "version"), at(document, "sessions")
            if version != _VERSION:
                raise ValueError(f"it is of version {version!r}, and this release reads {_VERSION}")
            if not (isinstance(pairs, dict) and all(isinstance(s, str) for s in pairs.values())):
                raise ValueError("its sessions are not a map of ids")
        except (OSError, ValueError, RecursionError) as error:
            raise StateError(
                f"{self._path} cannot be used: {error}. Repair it, or delete it; "
                "each conversation then starts a new session from its history"
            ) from None
        return pairs


def _write(path: Path, pairs: dict[str, str]) -> None:
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "w", encoding="utf-8") as file:
        file.write(json.dumps({"version": _VERSION, "sessions": pairs}, indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
