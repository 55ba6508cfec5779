"""What is remembered of each conversation, so that only its end is read the next time.

Any thread may call. The one lock guards the entries and their total size, and is never held
across a request. An entry is replaced whole, so two readers of one conversation need not take
turns: whichever entry is stored last is true, and at worst a little behind.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Iterable, NamedTuple

MAX_REMEMBERED = 8 << 20  # bytes, for all conversations together
MAX_EACH = 1 << 20  # bytes of one conversation's turns, so that it cannot push all others out
_ENTRY_OVERHEAD, _TURN_OVERHEAD = 512, 64  # roughly what Python adds, in bytes


class Settled(NamedTuple):
    """The part of a conversation that will not change. The default stands for "nothing yet"."""

    version: object = None  # changes when the conversation is cleared
    up_to: int = -1  # no row at or below this offset will change
    turns: tuple[bytes, ...] = ()  # the newest turns up to there, as JSON, oldest first
    whole: bool = True  # there is no turn before these
    cursor: str | None = None  # of the page to go on from, if pages come oldest first
    ahead: int = 0  # turns that follow these, which were too large and are read each time

    def has_last(self, count: int) -> bool:
        """Whether the last `count` turns can be told without reading these offsets again."""
        return self.whole or len(self.turns) + self.ahead >= count

    @property
    def size(self) -> int:
        turns = sum(len(turn) + _TURN_OVERHEAD for turn in self.turns)
        return _ENTRY_OVERHEAD + len(self.cursor or "") + turns


def those_that_fit(newest_first: Iterable[bytes]) -> tuple[bytes, ...]:
    """The newest turns that one conversation may keep, oldest first."""
    kept, size = [], 0
    for turn in newest_first:
        size += len(turn) + _TURN_OVERHEAD
        if size > MAX_EACH:
            break
        kept.append(turn)
    return tuple(reversed(kept))


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, Settled] = OrderedDict()  # the longest unused first
        self._size = 0

    def get(self, conversation_id: str) -> Settled | None:
        with self._lock:
            return self._entries.get(conversation_id)

    def put(self, conversation_id: str, settled: Settled) -> None:
        size = settled.size
        with self._lock:
            self._forget(conversation_id)
            self._entries[conversation_id] = settled
            self._size += size
            while self._size > MAX_REMEMBERED:
                longest_unused = next(iter(self._entries))
                self._forget(longest_unused)

    def _forget(self, conversation_id: str) -> None:
        if conversation_id in self._entries:
            self._size -= self._entries.pop(conversation_id).size
