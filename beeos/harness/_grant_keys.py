"""Getting the keys that grants are checked with, and holding the deliveries that wait for them.

One background thread fetches: at the start, for as long as there are no keys, and whenever a
delivery needs one that is not cached. The reader adds deliveries. `_changed` guards those and the
two flags below it, and is never held during a fetch or a check.
"""

from __future__ import annotations

import logging
import threading
from typing import Callable, NamedTuple

from .. import backoff
from .._runtime.clock import steady
from .._runtime.threads import Pool
from ..errors import GrantError
from ..grants._keyset import KeyCache
from ._services import log

MAX_WAIT = 30.0  # seconds for which a delivery waits for its key
_TRY_EVERY = 0.5

# Is told whether this is the last try, and says whether the delivery's fate is decided.
Admit = Callable[[bool], bool]


class _Waiting(NamedTuple):
    kid: str
    admit: Admit
    until: float


class GrantKeys:
    def __init__(self, cache: KeyCache, background: Pool) -> None:
        self._cache, self._background = cache, background
        self.are_missing = False  # the last fetch failed
        self._changed = threading.Condition()
        self._waiting: list[_Waiting] = []
        self._is_running = self._is_closed = False

    def start(self) -> None:
        with self._changed:
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                self._background.submit(self._run)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def has(self, kid: str) -> bool:
        return self._cache.cached(kid) is not None

    def admit_when_there(self, kid: str, admit: Admit) -> None:
        """At once if the key is cached, unless earlier deliveries of that key still wait."""
        with self._changed:
            must_wait = not self.has(kid) or any(each.kid == kid for each in self._waiting)
        if must_wait or not admit(False):
            with self._changed:
                self._waiting.append(_Waiting(kid, admit, steady() + MAX_WAIT))
                self.start()

    def _run(self) -> None:
        delays = backoff.RECONNECT.delays()
        while not self._is_closed:
            self._fetch()
            tried = self._waiting.copy()
            decided = [each for each in tried if _try(each)]
            with self._changed:
                has_newcomers = len(self._waiting) > len(tried)
                self._waiting = [each for each in self._waiting if each not in decided]
                if not (self._waiting or self.are_missing):
                    self._is_running = False
                    return
                if not (has_newcomers or self._is_closed):
                    self._changed.wait(_TRY_EVERY if self._waiting else next(delays))

    def _fetch(self) -> None:
        try:
            self._cache.current()
        except GrantError as error:
            is_news = not (self.are_missing or self._is_closed)
            said = "not ready, as no grant can be checked (--grants off skips that check): %s"
            log.log(logging.ERROR if is_news else logging.DEBUG, said, error)
            self.are_missing = True
        else:
            if self.are_missing:
                log.info("the keys for grants are there now")
            self.are_missing = False


def _try(waiting: _Waiting) -> bool:
    try:
        return waiting.admit(steady() >= waiting.until)
    except Exception:  # the others must not wait behind it
        log.exception("a delivery could not be admitted")
        return True
