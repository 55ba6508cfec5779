"""What the agent has said to one session, and nobody has dealt with yet.

The connection's reader adds and never waits, since it reads for every session. Whoever attends
to the session takes. One condition guards the whole inbox.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import Callable, Iterator

from ._protocol import Json, message_in

MAX_UNREAD = 32 << 20  # bytes


class Inbox:
    """Messages wait as lines, because parsed ones take several times the memory.

    `on_line` runs on the reader after each is added, so it must not wait.
    """

    def __init__(self, on_line: Callable[[], object]) -> None:
        self._on_line = on_line
        self._changed = threading.Condition()
        self._lines: deque[bytearray] = deque()
        self._size = 0
        self.has_overflowed = False  # it then takes no more, until this is cleared

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    def add(self, line: bytearray) -> bool:
        """False if there is no room."""
        with self._changed:
            if self._size + len(line) > MAX_UNREAD:
                self.has_overflowed = True
            is_taken = not self.has_overflowed
            if is_taken:
                self._lines.append(line)
                self._size += len(line)
            self._changed.notify_all()
        self._on_line()
        return is_taken

    def wake(self) -> None:
        """Have `take` look at its `unless` again."""
        with self._changed:
            self._changed.notify_all()

    def peek(self) -> Iterator[Json]:
        """The messages that wait now, which stay where they are."""
        with self._changed:
            lines = list(self._lines)
        return (message_in(line) or {} for line in lines)

    def take(self, timeout: float | None, unless: Callable[[], object] = bool) -> Json | None:
        """The next message. If there is none, wait for it, unless or until `unless()` is true."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines or unless(), timeout)
            if not self._lines:
                return None
            line = self._lines.popleft()
            self._size -= len(line)
        return message_in(line) or {}
