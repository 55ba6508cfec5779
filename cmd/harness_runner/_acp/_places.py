"""Where a conversation's session works, and where its attachments are put."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from beeos.errors import ConfigError

FILES_PREFIX = ".beeos-attachments-"


class Place(NamedTuple):
    cwd: Path
    name: str  # stands for the conversation in a path

    @property
    def files(self) -> Path:
        return self.cwd / f"{FILES_PREFIX}{self.name}"


class Places:
    """With `workspaces`, each conversation works in a folder of its own there."""

    def __init__(self, workspaces: str | None) -> None:
        self._is_shared = workspaces is None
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
        if conversation_id and not self._is_shared:
            cwd /= f"{start}-{digest}" if start else digest
        return Place(cwd, digest[:12])

    def folders_for_files(self) -> list[Path]:
        """The `files` of all places, as far as they exist."""
        return list(self.root.glob(f"{'' if self._is_shared else '*/'}{FILES_PREFIX}*"))
