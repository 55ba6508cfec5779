"""Whether one process's memory, threads and descriptors stay flat. Linux only.

They are sampled in the part of a run that has no kills. That begins with each unfair hardship once,
so that the bounded pools reach their peak first.
"""

from __future__ import annotations

import os
import re
import statistics
from pathlib import Path
from typing import Callable, Iterator

_ALLOWED = {"MB": 8, "threads": 8, "descriptors": 8}  # growth
# Pools keep the threads and connections of a burst for a minute, which can be most of a quarter.
# In a longer quarter, the least count is the one between bursts.
_LEVEL: dict[str, Callable[[list[float]], float]] = {
    "MB": statistics.median,
    "threads": min,
    "descriptors": min,
}


class Usage:
    def __init__(self) -> None:
        self.samples: list[dict[str, float]] = []

    def sample(self, pid: int) -> None:
        status = Path(f"/proc/{pid}/status").read_text()
        kilobytes, threads = map(int, re.findall(r"(?:VmRSS|Threads):\s+(\d+)", status))
        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        self.samples.append({"MB": kilobytes / 1e3, "threads": threads, "descriptors": descriptors})

    def change(self) -> dict[str, list[float]]:
        """The levels of the second and the last quarter. The first is the warm-up."""
        quarter = len(self.samples) // 4
        spans = self.samples[quarter : 2 * quarter + 1], self.samples[-quarter - 1 :]
        return {
            name: [round(_LEVEL[name]([each[name] for each in span]), 1) for span in spans]
            for name in _ALLOWED
        }

    def violations(self) -> Iterator[tuple[str, str]]:
        for name, (before, after) in self.change().items() if self.samples else ():
            if after - before > _ALLOWED[name]:
                yield "flat usage", f"{name} grew from {before} to {after}"
