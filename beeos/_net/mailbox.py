"""The bounded queues between a socket's thread and everyone else."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, Callable

from .._threads import Pool, call_each

MAX_MESSAGE = 16 << 20  # bytes, in either direction
_MAX_QUEUED = 10_000  # messages; together they also hold at most MAX_MESSAGE bytes
_MAX_UNREAD = 4 << 20  # past this many bytes not yet taken by the user, the socket is not read
_OVERHEAD = 256  # counted for each event, so that empty ones are bounded too


class Outbox:
    """Its owner's lock guards it."""

    def __init__(self) -> None:
        self._items: deque[tuple[Any, int]] = deque()
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self._items)

    def fits(self, size: int) -> bool:
        return self._size + size <= MAX_MESSAGE and len(self._items) < _MAX_QUEUED

    def put(self, item: Any, size: int) -> int:
        """Gives the queue's new length."""
        self._items.append((item, size))
        self._size += size
        return len(self._items)

    def take(self, budget: int) -> list[Any]:
        taken = []
        while self._items and budget > 0:
            item, size = self._items.popleft()
            taken.append(item)
            self._size -= size
            budget -= size + 1
        return taken


class Inbox:
    """Events that the socket's thread gathers, and a callback thread runs in order."""

    def __init__(self, name: str, on_room: Callable[[], None]) -> None:
        self.callbacks = Pool(f"{name}-callback", 1)
        self._on_room = on_room
        self._events: list[tuple[list[Callable[..., object]], tuple[Any, ...]]] = []
        self._gathered = 0
        self._lock = threading.Lock()  # guards the count below
        self._unread = 0

    @property
    def full(self) -> bool:
        return self._unread > _MAX_UNREAD

    def add(self, listeners: list[Callable[..., object]], size: int, *args: Any) -> None:
        if listeners:
            self._events.append((listeners, args))
            self._gathered += size + _OVERHEAD

    def hand_over(self) -> None:
        """One job for all that has gathered: a thread switch per message would cost the most."""
        events, size = self._events, self._gathered

        def run() -> None:
            for listeners, args in events:
                call_each(listeners, *args)
            self.count(-size)

        if events:
            self._events, self._gathered = [], 0
            self.count(size)
            self.callbacks.submit(run)

    def count(self, change: int) -> None:
        with self._lock:
            was_full = self.full
            self._unread += change
        if was_full and not self.full:
            self._on_room()
