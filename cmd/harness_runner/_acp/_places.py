"""Where a conversation's session works, and where its attachments are put."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from beeos.errors import ConfigError


class Place(NamedTuple):
    cwd: Path
    files: Path  # inside `cwd`, because agents ask before they read anything outside it
    spare: Path  # outside it, for files that the agent need not or cannot find there

    def folder_for_files(self) -> Path:
        """It hides itself from git, and is removed with the session."""
        try:
            self.files.mkdir(exist_ok=True)
            if not self.files.is_symlink():
                (self.files / ".gitignore").write_text("*\n")
                return self.files
        except OSError:
            pass  # `cwd` is read-only
        return self.spare

    def remove_files(self) -> None:
        for folder in (self.files, self.spare):
            shutil.rmtree(folder, ignore_errors=True)


class Places:
    """With `workspaces`, each conversation works in a folder of its own there."""

    def __init__(self, workspaces: str | None, temporary: Path) -> None:
        self._temporary, self._is_shared = temporary, workspaces is None
        self._root = Path(os.path.expanduser(workspaces or "")).resolve()
        if workspaces is not None and not workspaces.strip():
            raise ConfigError("--workspaces needs a folder")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"--workspaces {self._root} cannot be made: {error.strerror}"
            ) from None

    def of(self, conversation_id: str) -> Place:
        """The id may hold anything, so only a harmless start of it and its hash are used."""
        digest = hashlib.sha256(conversation_id.encode(errors="replace")).hexdigest()[:24]
        start = re.sub("[^A-Za-z0-9]+", "-", conversation_id)[:36].strip("-")
        cwd = self._root
        if conversation_id and not self._is_shared:
            cwd /= f"{start}-{digest}" if start else digest
        return Place(cwd, cwd / f".beeos-attachments-{digest[:12]}", self._temporary / digest)
