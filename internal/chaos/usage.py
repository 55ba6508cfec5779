"""Whether one process's memory, threads and descriptors stay flat. Linux only.

Memory is sampled in the part of a run that has no kills. That begins with each unfair hardship
once, so that the bounded pools reach their peak first. Pools keep the threads and connections of a
burst for a minute, so under load their count says little. It is taken at rest instead: from a fresh
process, and from the enduring one after the storm.
"""

from __future__ import annotations

import os
import re
import statistics
from pathlib import Path
from typing import Iterator

REST = 70  # seconds, in which the pools let go of all that is idle
_ALLOWED_GROWTH = 8  # MB, threads or descriptors


class Usage:
    def __init__(self) -> None:
        self.megabytes: list[float] = []
        self.at_rest: dict[str, list[float]] = {"threads": [], "descriptors": []}

    def sample(self, pid: int) -> None:
        self.megabytes.append(_status(pid, "VmRSS") / 1e3)

    def count_at_rest(self, pid: int) -> None:
        self.at_rest["threads"].append(_status(pid, "Threads"))
        self.at_rest["descriptors"].append(len(os.listdir(f"/proc/{pid}/fd")))

    def change(self) -> dict[str, list[float]]:
        """Each level before and after. Memory's are the second and the last quarter's medians."""
        quarter = len(self.megabytes) // 4
        spans = self.megabytes[quarter : 2 * quarter + 1], self.megabytes[-quarter - 1 :]
        return {"MB": [round(statistics.median(span), 1) for span in spans], **self.at_rest}

    def violations(self) -> Iterator[tuple[str, str]]:
        for name, levels in self.change().items() if self.megabytes else ():
            if levels[-1] - levels[0] > _ALLOWED_GROWTH:
                yield "flat usage", f"{name} grew from {levels[0]} to {levels[-1]}"


def _status(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
