"""Running a client's listeners in order, away from the thread that has news for them.

Any thread may post an event, and one `…-callback` thread calls the listeners. The queue is bounded
in bytes. A source that can pause, such as a socket, stops reading while the queue is `full`. One
that cannot, such as the lease thread, uses `post_or_drop`.

`_lock` guards the waiting events and the count of bytes. Nothing is called while it is held.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from typing import Any, Callable, NamedTuple, Sequence

from .threads import Pool, call_each

log = logging.getLogger("beeos")

Listeners = Sequence[Callable[..., object]]

_MAX_BYTES = 4 << 20
_OVERHEAD = 256  # counted for each event, so that empty ones are bounded too
_UNKNOWN_SIZE = 4_096  # a guess for an event such as an exception: about 1,000 of them fit


class _Event(NamedTuple):
    listeners: Listeners
    args: tuple[Any, ...]
    size: int


class CallbackQueue:
    """`on_room()` is called whenever the queue stops being full."""

    def __init__(self, name: str, on_room: Callable[[], object] = lambda: None) -> None:
        self._pool = Pool(f"{name}-callback", 1)
        self._on_room = on_room
        self._lock = threading.Lock()
        self._waiting: deque[_Event] = deque()
        self._bytes = 0

    @property
    def full(self) -> bool:
        return self._bytes > _MAX_BYTES

    @property
    def is_busy(self) -> bool:
        return self._bytes > 0

    def post(self, listeners: Listeners, *args: Any, size: int = 0) -> None:
        """Queue `listener(*args)` for each listener. It never waits and never drops."""
        if not listeners:
            return
        event = _Event(listeners, args, size + _OVERHEAD)
        with self._lock:
            first = not self._waiting
            self._waiting.append(event)
            self._bytes += event.size
        # One job takes all that has gathered, which saves a thread switch for each message.
        # If the system refused the pool its thread, submitting again asks for one again.
        if first or not self._pool.has_threads:
            self._pool.submit(self._run_waiting)

    def post_or_drop(self, listeners: Listeners, *args: Any) -> None:
        if self.full:
            log.error("a callback is stuck and the queue behind it is full; dropping an event")
        else:
            self.post(listeners, *args, size=_UNKNOWN_SIZE)

    def count_bytes(self, change: int) -> None:
        """Adjust the count. Input that waits for the user elsewhere can share the bound so."""
        with self._lock:
            was_full = self.full
            self._bytes += change
            has_room_again = was_full and not self.full
        if has_room_again:
            self._on_room()

    def join(self, timeout: float) -> None:
        """Wait until what is queued has run and the thread has ended. It can be used again."""
        self._pool.join(timeout)

    def _run_waiting(self) -> None:
        with self._lock:
            events, self._waiting = self._waiting, deque()
        while events:
            event = events.popleft()
            call_each(event.listeners, *event.args)
            self.count_bytes(-event.size)
