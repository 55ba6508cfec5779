"""One operation's progress reports, sent in order by a thread that is not the handler's.

Any thread may add one. The lock guards the queue, and is not held while a report is sent.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Callable

from .._runtime.threads import Pool
from ..wire._types import JsonObject

_MAX_UNSENT = 16  # past this, the oldest are dropped: newer ones say more


class Progress:
    """`send(payload)` says whether Cloud took it. If not, those behind it are dropped too."""

    def __init__(self, senders: Pool, send: Callable[[JsonObject], bool]) -> None:
        self._senders, self._send = senders, send
        self._changed = threading.Condition(threading.Lock())  # guards the two below
        self._unsent: deque[JsonObject] = deque(maxlen=_MAX_UNSENT)
        self._sending = False

    def add(self, payload: JsonObject) -> None:
        with self._changed:
            self._unsent.append(payload)
            if not self._sending:
                self._sending = True
                self._senders.submit(self._send_one)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sending)

    def _send_one(self) -> None:
        """A sender's job. The next report goes to the back of the senders' queue."""
        with self._changed:
            payload = self._unsent.popleft()
        taken = False
        try:
            taken = self._send(payload)
        finally:  # whatever happens, since the final response waits for this
            with self._changed:
                if taken and self._unsent:
                    self._senders.submit(self._send_one)
                else:
                    self._unsent.clear()
                    self._sending = False
                    self._changed.notify_all()
