"""The bounded queue of messages that wait for a socket's thread to send them.

Each terminal or canvas has a lane, and lanes take turns. A short lane may go past the bound, up to
twice that, so that one which floods the queue keeps no other out.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any, Hashable

MAX_MESSAGE = 16 << 20  # bytes, in either direction
_MAX_QUEUED = 10_000  # messages; together they also hold at most MAX_MESSAGE bytes
_SHORT_SIZE, _SHORT_COUNT = 65_536, 256


class _Lane:
    def __init__(self) -> None:
        self.items: deque[tuple[Any, int]] = deque()
        self.size = 0


class Outbox:
    """It has no lock of its own: the socket loop's lock guards it."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[Hashable, _Lane] = OrderedDict()  # none is empty
        self._size = self._count = 0

    def __len__(self) -> int:
        return self._count

    def is_short(self, name: Hashable) -> bool:
        lane = self._lanes.get(name)
        return lane is None or (lane.size < _SHORT_SIZE and len(lane.items) < _SHORT_COUNT)

    def fits(self, size: int, name: Hashable) -> bool:
        times = 2 if self.is_short(name) else 1
        return self._size + size <= times * MAX_MESSAGE and self._count < times * _MAX_QUEUED

    def put(self, item: Any, size: int, name: Hashable) -> int:
        """Gives the queue's new length."""
        if name not in self._lanes:
            self._lanes[name] = _Lane()
        lane = self._lanes[name]
        lane.items.append((item, size))
        lane.size += size
        self._size += size
        self._count += 1
        return self._count

    def take(self, budget: int) -> list[Any]:
        """Remove and give each lane's oldest item in turn, until they add up to `budget` bytes."""
        taken = []
        while self._lanes and budget > 0:
            name, lane = next(iter(self._lanes.items()))
            item, size = lane.items.popleft()
            taken.append(item)
            lane.size -= size
            self._size -= size
            self._count -= 1
            budget -= size + 1
            if lane.items:
                self._lanes.move_to_end(name)
            else:
                del self._lanes[name]
        return taken
