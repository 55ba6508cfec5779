"""One operation's progress reports, sent in order by a thread that is not the handler's."""

from __future__ import annotations

import threading
from collections import deque
from typing import Callable

from .._threads import Pool
from ..wire._types import JsonObject
from ._services import log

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
                self._senders.submit(self._keep_sending)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sending)

    def _keep_sending(self) -> None:
        taken = True
        while True:
            with self._changed:
                if not (taken and self._unsent):
                    self._unsent.clear()
                    self._sending = False
                    self._changed.notify_all()
                    return
                payload = self._unsent.popleft()
            try:
                taken = self._send(payload)
            except Exception:  # the final response waits for this loop to end
                log.exception("a progress report failed")
                taken = False
