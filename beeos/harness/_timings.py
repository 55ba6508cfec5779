"""How long each operation took: a line in the log, and histograms for /metrics.

Whichever thread ends an operation comes here. The lock guards the histograms.
"""

from __future__ import annotations

import bisect
import copy
import logging
import threading
from dataclasses import dataclass, field

from .._runtime.clock import steady
from ..wire._methods import METHODS, REQUEST

log = logging.getLogger("beeos.harness")

BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)  # seconds


@dataclass
class Timeline:
    """Moments on the steady clock. Those that never came stay None."""

    operation_id: str
    method: str
    conversation_id: str | None
    arrived_at: float = field(default_factory=steady)
    began_at: float | None = None  # its handler
    first_text_at: float | None = None  # when Cloud had stored that


@dataclass
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))  # by bucket
    total: float = 0.0


class Timings:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._histograms: dict[tuple[str, str], Histogram] = {}  # by kind of time, and method

    def histograms(self) -> dict[tuple[str, str], Histogram]:
        with self._lock:
            return copy.deepcopy(self._histograms)

    def record(self, timeline: Timeline, outcome: str) -> None:
        """All three times count from the operation's arrival."""
        moments = {
            "wait": timeline.began_at,
            "first_text": timeline.first_text_at,
            "duration": steady(),
        }
        times = {kind: at - timeline.arrived_at for kind, at in moments.items() if at is not None}
        # Cloud may name any method, and each label would be kept for ever.
        method = timeline.method if timeline.method in (*METHODS, REQUEST) else "other"
        with self._lock:
            for kind, seconds in times.items():
                if (kind, method) not in self._histograms:
                    self._histograms[kind, method] = Histogram()
                histogram = self._histograms[kind, method]
                histogram.counts[bisect.bisect_left(BOUNDS, seconds)] += 1
                histogram.total += seconds
        if log.isEnabledFor(logging.INFO):
            id, conversation_id = timeline.operation_id, timeline.conversation_id
            fields = {"method": method, "conversation_id": conversation_id, "outcome": outcome}
            rounded = {kind: round(seconds, 3) for kind, seconds in times.items()}
            log.info(
                "operation %r ended: method=%s conversation=%r outcome=%s %s",
                id,
                method,
                conversation_id,
                outcome,
                " ".join(f"{kind}={seconds:.3f}s" for kind, seconds in times.items()),
                extra={"operation_id": id, "summary": {**fields, **rounded}},
            )
