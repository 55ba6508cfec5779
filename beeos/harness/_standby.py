"""What a standby knows of the live harness that it waits for. One thread at a time uses this.

A state folder that looks free may only have been deleted or replaced under the live harness, which
restores it at its next heartbeat. A standby that took it then would register as a stranger, and
lock the live one out. So the standby watches the lock file that kept it out, even when that file
has lost its name. It also remembers the identity, in case the live one dies before it restores it.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import IO

from ..errors import StateError
from ..journal import _folder
from ..lease import _identity
from ._services import log


class Standby:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock_file: IO[bytes] | None = None
        self._identity: _identity.Identity | None = None

    def watch_holder(self) -> None:
        """Call this when the folder has just been found in use."""
        self.close()
        self._lock_file = _folder.open_lock(self._folder)
        self._remember_identity()

    def must_wait(self) -> bool:
        """Whether the watched lock is still held. If not, the folder is worth a try."""
        if self._lock_file and _folder.holder_of(self._lock_file) is not None:
            self._remember_identity()
            return True
        self.close()
        return False

    def restore_identity(self) -> None:
        """Call this once the folder is ours."""
        if self._identity and _identity.load(self._folder) is None:
            _identity.save(self._folder, self._identity)
            log.warning("%s was deleted; its identity is saved again", self._folder)

    def close(self) -> None:
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None

    def _remember_identity(self) -> None:
        with contextlib.suppress(StateError):  # a damaged file is the live one's to restore
            self._identity = _identity.load(self._folder) or self._identity
