"""A reply's typed parts. Cloud replaces them whole, so large ones are sent less often.

No I/O and no lock.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

from ..errors import LimitError
from ..wire._clip import MARK, clip_json, clip_text, text_size
from ..wire._json import as_object, decode, encode

_MAX_PARTS = 1023 << 10  # bytes; a request holds 1 MiB, with the patch's other fields
_ROOM = 768 << 10  # bytes of those that tools may fill
_THINKING_ROOM = 576 << 10  # less, so that thinking leaves room for tools
_WRAPPING = len('{"parts":[]}') - len(",")  # what a part takes alone, and not in the list
_CLIPPABLE = {"thinking": "text", "tool_use": "arguments", "tool_result": "content"}
_RATE, _THINKING_RATE = 128 << 10, 4 << 10  # bytes a second
_LONGEST_PAUSE = 5.0
_INTERRUPTED = {"content": "The tool was interrupted.", "is_error": True}


class PartList:
    """Cloud's list is `inherited + own`. Thinking grows in place, as the last of our own."""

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
        self._thinking_is_clipped = self._tools_are_clipped = False

    @property
    def room(self) -> int:
        return max(0, _ROOM - self.size)

    @property
    def due(self) -> float:
        rate = _THINKING_RATE if self._only_thought else _RATE
        return self._sent_at + min(self.size / rate, _LONGEST_PAUSE)

    @property
    def needs_inherited(self) -> bool:
        return self.changed and self.inherited is None

    def hurry(self) -> None:
        """Make what has changed due at once."""
        self._sent_at = -math.inf

    def inherit(self, parts: list[Any]) -> None:
        self.inherited = self._stored = list(parts)
        self.size += len(encode(parts)) if parts else 0
        self._make_room()

    def growth(self, data: bytes, index: int | None) -> int:
        return len(data) - _WRAPPING - (0 if index is None else self._sizes[index])

    def put(self, data: bytes, index: int | None) -> int:
        """`data` is the JSON of `{"parts": [part]}`, so that later changes cannot reach it."""
        growth = self.growth(data, index)
        if growth > 0 and self.size + growth > _MAX_PARTS:
            raise LimitError(f"a reply's parts hold at most {_MAX_PARTS >> 10} KiB; attach a file")
        self.size += growth
        if index is None or self.own[index] is self.own[-1]:
            self.end_thought()
        if index is None:
            index = len(self.own)
            self.own.append(None)
            self._sizes.append(0)
        self.own[index] = decode(data, exact=True)["parts"][0]
        self._sizes[index] += growth
        self.changed, self._only_thought = True, False
        return index

    def leave_out_tool(self) -> None:
        """Say, once, that there were more tools than are shown."""
        if not self._tools_are_clipped:
            self._tools_are_clipped = True
            mark = {"type": "tool_use", "id": "tool-clipped", "name": MARK, "state": "done"}
            self.put(encode({"parts": [mark]}), None)

    def think(self, text: str) -> None:
        """Thinking that would leave too little room for tools and files is clipped, once."""
        if not text or self._thinking_is_clipped:
            return
        if not self._thought:
            try:
                self.put(b'{"parts":[{"type":"thinking","text":"","state":"streaming"}]}', None)
            except LimitError:  # not even the mark would fit
                return
        growth, room = text_size(text), max(0, _THINKING_ROOM - self.size)
        if growth > room:
            text, self._thinking_is_clipped = clip_text(text, room), True
            growth = text_size(text)
        self._thought.append(text)
        self._sizes[-1] += growth
        self.size += growth
        self.changed = True

    def end_thought(self) -> None:
        if self._thought:
            self._gather_thought("done")
            self._thought = []
            self.changed, self._only_thought = True, False

    def interrupt_tools(self) -> None:
        """Give each tool that is still running a result, or it would look as if it had worked."""
        parts = [as_object(part) for part in (*(self.inherited or ()), *self.own)]
        answered = [part.get("tool_use_id") for part in parts if part.get("type") == "tool_result"]
        for part in parts:
            is_running = part.get("type") == "tool_use" and part.get("state") == "streaming"
            if is_running and part.get("id") not in answered:
                result = {"type": "tool_result", "tool_use_id": part.get("id"), **_INTERRUPTED}
                with contextlib.suppress(LimitError):
                    self.put(encode({"parts": [result]}), None)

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
        if now < math.inf:
            self._sent_at = now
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
        self._sizes = [len(encode(part)) + len(",") for part in own]
        self.size = len(encode(self.inherited + own))
        self._make_room()

    def revert(self) -> None:
        """Go back to those that Cloud holds, and change only what is still streaming there."""
        self.own, self.size, self.changed = [], 0, False
        self._sizes = []
        self.inherit(self._stored)
        self.finish()

    def _make_room(self) -> None:
        """Inherited parts may be read after ours are written. Our thinking and tools give way."""
        for index in reversed(range(len(self.own))):
            excess = self.size - _MAX_PARTS
            if excess <= 0:
                return
            self.end_thought()
            part = self.own[index]
            field = _CLIPPABLE.get(part["type"])
            if field in part:
                limit = max(0, len(encode(part[field])) - len('""') - excess)
                data = encode({"parts": [{**part, field: clip_json(part[field], limit)}]})
                if self.growth(data, index) < 0:
                    self.put(data, index)

    def _gather_thought(self, state: str) -> None:
        self._thought = ["".join(self._thought)]
        self.own[-1] = {"type": "thinking", "text": self._thought[0], "state": state}
