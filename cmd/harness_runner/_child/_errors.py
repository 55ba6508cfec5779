"""A child's stderr, on its way to the log."""

from __future__ import annotations

import time
from collections import deque
from typing import Callable

from .._escapes import clipped

_MAX_LOG_LINE = 8_192
_LINES_A_SECOND = 200


class Errors:
    """Logs stderr by lines. Of a flood, each second's first lines are logged."""

    def __init__(self, log: Callable[[str], object]) -> None:
        self._log, self._rest = log, b""
        self._second = self._count = 0
        self.last: deque[str] = deque(maxlen=5)

    def feed(self, data: bytes) -> None:
        data = self._rest + data
        *lines, self._rest = (data + b"\n" * (len(data) > _MAX_LOG_LINE)).split(b"\n")
        if self._second != int(time.monotonic()):
            self._second, self._count = int(time.monotonic()), 0
        for line in filter(bytes.strip, lines):
            self._count += 1
            if self._count > _LINES_A_SECOND:
                if self._count == _LINES_A_SECOND + 1:
                    self._log("(too many lines; some are left out)")
                return
            self.last.append(clipped(line.decode(errors="replace").rstrip(), _MAX_LOG_LINE))
            self._log(self.last[-1])
