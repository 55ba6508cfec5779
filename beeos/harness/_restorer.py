"""Writing the state folder again when it was deleted or replaced under a live harness.

Only the lease's `upkeep` thread comes here, so there is no lock.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import StateError
from ._services import Services, log

if TYPE_CHECKING:
    from ._relay import Relay


class Restorer:
    def __init__(self, folder: Path, services: Services, relay: Relay | None) -> None:
        self._folder, self._services, self._relay = folder, services, relay
        self._failed_last_time = False

    def restore_if_lost(self) -> None:
        try:
            if self._services.journal.restore_if_lost():
                said = "the journal in %s was deleted or replaced; it is saved again"
                log.warning(said, self._folder)
            if self._relay:
                self._relay.restore_if_lost()
            self._failed_last_time = False
        except StateError as error:
            # One failure may be a race with whatever is still deleting the folder.
            if self._failed_last_time or error.code == "in_use":
                self._services.fail(error)
            self._failed_last_time = True
