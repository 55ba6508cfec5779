"""A reply's typed parts. Cloud replaces them whole, so large ones are sent less often.

No I/O and no lock.
"""

from __future__ import annotations

import math
from typing import Any

from ..wire._json import as_object, decode, encode

_ROOM = 768 << 10  # bytes that thinking and tools may fill, of the 1 MiB that a request holds
_RATE, _THINKING_RATE = 128 << 10, 4 << 10  # bytes a second
_LONGEST_PAUSE = 5.0


class Parts:
    def __init__(self) -> None:
        self.own: list[Any] = []
        self.inherited: list[Any] | None = None  # those that came before ours, once read
        self.size = 0
        self.changed = False
        self._sizes: list[int] = []
        self._stored: list[Any] = []  # as Cloud last took them
        self._thought: list[str] = []  # the pieces of the thinking part that grows, the last part
        self._only_thought = True  # nothing else has changed since they were last sent
        self._sent_at = -math.inf

    @property
    def room(self) -> int:
        return max(0, _ROOM - self.size)

    @property
    def due(self) -> float:
        rate = _THINKING_RATE if self._only_thought else _RATE
        return self._sent_at + min(self.size / rate, _LONGEST_PAUSE)

    def inherit(self, parts: list[Any]) -> None:
        self.inherited = self._stored = list(parts)
        self.size += len(encode(parts)) if parts else 0

    def growth(self, data: bytes, index: int | None) -> int:
        return len(data) - (0 if index is None else self._sizes[index])

    def put(self, data: bytes, index: int | None) -> int:
        """`data` is the JSON of `{"parts": [part]}`, so that later changes cannot reach it."""
        self.size += self.growth(data, index)
        if index is None or self.own[index] is self.own[-1]:
            self.end_thought()
        if index is None:
            index = len(self.own)
            self.own.append(None)
            self._sizes.append(0)
        self.own[index], self._sizes[index] = decode(data, exact=True)["parts"][0], len(data)
        self.changed, self._only_thought = True, False
        return index

    def think(self, text: str) -> None:
        """Thinking that would leave too little room for tools and files is left out."""
        text = text[: max(0, self.room - _ROOM // 4) // 6]  # an escape takes six bytes
        if not text:
            return
        if not self._thought:
            self.put(b'{"parts":[{"type":"thinking","text":"","state":"streaming"}]}', None)
        growth = len(encode(text)) - 2
        self._thought.append(text)
        self._sizes[-1] += growth
        self.size += growth
        self.changed = True

    def end_thought(self) -> None:
        if self._thought:
            self._gather_thought("done")
            self._thought = []
            self.changed, self._only_thought = True, False

    def finish(self) -> None:
        """Leave no part streaming."""
        self.end_thought()
        for parts in (self.own, self.inherited or []):
            for index, part in enumerate(parts):
                if as_object(part).get("state") == "streaming":
                    parts[index], self.changed = {**part, "state": "done"}, True

    def take(self, now: float) -> list[Any] | None:
        """All of them, counted as sent, if they have changed and are due."""
        if not self.changed or self.inherited is None or now < self.due:
            return None
        if self._thought:
            self._gather_thought("streaming")
        self.changed, self._only_thought = False, True
        self._sent_at = self._sent_at if now == math.inf else now
        return self.inherited + self.own

    def confirm(self, parts: list[Any]) -> None:
        self._stored = parts

    def restore(self, own: list[Any], kept: int | None) -> None:
        """`kept` counts those that came before ours, if that was known when they were saved."""
        stored = self.inherited or []
        if kept is None and stored[-len(own) :] == own:  # they were sent after they were saved
            kept = -len(own)
        self.inherited = stored[:kept]
        self.own, self.changed = own, True
        self.size = len(encode(self.inherited + own))

    def revert(self) -> None:
        """Go back to those that Cloud holds, and change only what is still streaming there."""
        self.own, self.size, self.changed = [], 0, False
        self.inherit(self._stored)
        self.finish()

    def _gather_thought(self, state: str) -> None:
        self._thought = ["".join(self._thought)]
        self.own[-1] = {"type": "thinking", "text": self._thought[0], "state": state}
