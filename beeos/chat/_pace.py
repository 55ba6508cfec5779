"""When one reply's next patch may leave. No I/O and no lock; times are on the steady clock.

Each reply learns only from its own patches, so a conversation in trouble slows down no other.
"""

from __future__ import annotations

import math

from .._net.scope import PERSISTENT
from ..errors import BeeOSError

_LONGEST_GAP = 5.0  # seconds that slow answers and 429s can stretch the interval to
_RECOVERY = 0.8  # the share of that stretch which is left after a patch has passed


class Pace:
    """A patch that has failed for `patience` seconds is given up."""

    def __init__(self, interval: float, patience: float) -> None:
        self._interval = self._gap = interval
        self._patience = patience
        self._delays = PERSISTENT.delays()
        self._failing_since = math.inf
        self.failures = 0  # in a row
        self.next_at = -math.inf

    def passed(self, began: float, now: float) -> None:
        """A slow Cloud is given as long again before the next patch."""
        if self.failures:
            self._delays, self._failing_since, self.failures = PERSISTENT.delays(), math.inf, 0
        rested = now + min(now - began, _LONGEST_GAP) if self._interval else now
        self.next_at = max(began + self._gap, rested)
        self._gap = max(self._interval, self._gap * _RECOVERY)

    def failed(self, error: BeeOSError, now: float) -> bool:
        """Set the moment of the next try. False if there is to be none."""
        self.failures += 1
        self._failing_since = min(self._failing_since, now)
        if error.status == 429:
            self._gap = max(self._interval, min(2 * self._gap, _LONGEST_GAP))
        self.next_at = now + max(next(self._delays), self._gap, error.retry_after or 0)
        return self.next_at <= self._failing_since + self._patience
