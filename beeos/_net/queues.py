"""What waits to leave on a socket, and what has come and waits for the user's own call.

The socket loop's lock guards both.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any, Hashable

from .._runtime.host import steady
from ..errors import LimitError

MAX_MESSAGE = 16 << 20  # bytes, in either direction
_MAX_QUEUED = 10_000  # messages; together they also hold at most MAX_MESSAGE bytes
_SHORT_SIZE, _SHORT_COUNT = 65_536, 256
_MAX_UNREAD = 4 << 20  # bytes
_OVERHEAD = 256  # counted for each message that has come, so that tiny ones are bounded too
UNREAD_FOR = 15.0  # seconds. A terminal's own feeder may pause for ten.
_GAP = None, 0


class _Lane:
    def __init__(self) -> None:
        self.items: deque[tuple[Any, int]] = deque()
        self.size = 0


class Outbox:
    """The messages that wait for a socket's thread.

    Each terminal or canvas has a lane, and lanes take turns. A short lane may go past the bound, up
    to twice that, so that one which floods the queue keeps no other out.
    """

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


class Inbox:
    """While it is full the socket is left unread, so that a slow taker loses nothing.

    That cannot last, since the server's pings go unanswered too. So once nothing has been taken for
    a while, further messages are dropped, and `take` says so when it gets to their place.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._items: deque[tuple[Any, int]] = deque()
        self._size, self._changed_at = 0, 0.0
        self.has_taker = False  # until then it holds nothing back

    def __len__(self) -> int:
        return len(self._items)

    @property
    def is_full(self) -> bool:
        return self._size > _MAX_UNREAD

    @property
    def holds_back(self) -> bool:
        return self.has_taker and self.is_full and steady() < self._changed_at + UNREAD_FOR

    def put(self, item: Any, size: int) -> None:
        if not self.is_full or self.holds_back:
            self._items.append((item, size + _OVERHEAD))
            self._size, self._changed_at = self._size + size + _OVERHEAD, steady()
        elif self._items[-1] is not _GAP:
            self._items.append(_GAP)

    def take(self, most: float) -> list[Any]:
        self.has_taker = True
        if self._items and self._items[0] is _GAP:
            self._items.popleft()
            said = f"over {_MAX_UNREAD >> 20} MiB were left unread, so what came next was dropped"
            raise LimitError(f"the {self._name} socket: {said}", code="overflow")
        taken: list[Any] = []
        while self._items and self._items[0] is not _GAP and len(taken) < most:
            item, size = self._items.popleft()
            self._size, self._changed_at = self._size - size, steady()
            taken.append(item)
        return taken
