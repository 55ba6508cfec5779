"""The clock for leases, deadlines and timers."""

from __future__ import annotations

import functools
import sys
import time
from typing import Callable

# Python's monotonic clock stops during a suspend, which would make an expired lease look valid.
_COUNTS_SLEEP = "CLOCK_MONOTONIC" if sys.platform == "darwin" else "CLOCK_BOOTTIME"
steady: Callable[[], float] = time.monotonic
if sys.platform == "win32":
    # This one counts a suspend too. The monotonic clock moves in steps of 16 ms there, which is
    # too coarse to tell whether a Stop came before or after a gap in the socket.
    steady = time.perf_counter
elif hasattr(time, _COUNTS_SLEEP):
    steady = functools.partial(time.clock_gettime, getattr(time, _COUNTS_SLEEP))
