"""Cloud's clock, for what goes on the wire."""

from __future__ import annotations

import functools
import logging
import time
from email.utils import mktime_tz, parsedate_tz

from .._runtime.clock import steady

log = logging.getLogger("beeos.clock")

_TOLERANCE = 1.0  # servers may cache their Date for a second
_WORTH_A_WARNING = 30.0


@functools.lru_cache(maxsize=4)
def http_date(text: str) -> float | None:
    try:
        parts = parsedate_tz(text)
        return float(mktime_tz(parts)) if parts else None
    except (ValueError, OverflowError, IndexError):
        return None


class CloudClock:
    """This machine's clock, corrected by the Date header of Cloud's answers."""

    def __init__(self) -> None:
        self.offset = 0.0
        self._warned = False

    def now(self) -> float:
        return time.time() + self.offset

    def to_steady(self, cloud_time: float) -> float:
        return steady() + cloud_time - self.now()

    def learn(self, date: str | None, round_trip: float) -> None:
        stamped = http_date(date) if date else None
        if stamped is None:
            return
        # Date drops the fraction, and was stamped at some point of the round trip.
        if stamped - _TOLERANCE <= self.now() <= stamped + 1 + round_trip + _TOLERANCE:
            return
        self.offset = stamped + 0.5 - time.time()
        if abs(self.offset) > _WORTH_A_WARNING and not self._warned:
            self._warned = True
            side = "behind" if self.offset > 0 else "ahead of"
            log.warning(
                "this machine's clock is %.0f s %s Cloud's; using Cloud's", abs(self.offset), side
            )
