"""Looking after the state folder on a thread of its own, so that no heartbeat waits for the disk.

The `lease` thread asks for a round, and the `upkeep` thread does it.
"""

from __future__ import annotations

import threading
from typing import Callable

from .._runtime.threads import Pool


class Upkeep:
    def __init__(self, chore: Callable[[], object]) -> None:
        self._chore, self._pool = chore, Pool("upkeep", 1)
        self._is_queued = False  # so that at most one round waits behind a slow one
        self.identity_lock = threading.Lock()  # held while the identity's file is written

    def start(self) -> None:
        self._pool.keep_one()

    def ask(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self._pool.submit(self._run)

    def join(self, timeout: float) -> None:
        self._pool.join(timeout)

    def _run(self) -> None:
        self._is_queued = False
        self._chore()
