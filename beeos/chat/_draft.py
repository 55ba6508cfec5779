"""A reply's text and parts, and the next patch that brings Cloud's copy up to date.

No I/O and no lock: the `Stream` that owns a draft guards it.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

from ..errors import LimitError
from ..wire._assumed import Ending, check_part
from ..wire._json import MARK, as_object, clip_json, clip_text, decode, encode, storable, text_size
from ..wire._types import JsonObject, Message, MessagePatch, Part

MAX_REPLY = 16 << 20  # bytes of text and parts
MAX_PATCH = 128 << 10  # bytes of text; under 1 MiB even if every byte needs a JSON escape

_LEAST_PATCH = 4  # any one character
_MAX_MISMATCHES = 5  # in a row; each is answered by sending the whole text


class Mark(NamedTuple):
    """A moment in the writing of a reply. Each of the two only ever rises."""

    text: tuple[int, int]  # how often it was rewritten, and its length since
    parts: int  # how often they have left, once those of this moment have


class Draft:
    def __init__(self, row: Message | None) -> None:
        self.body = bytearray(storable(str(row.get("body", ""))) if row else b"")
        self.sent: int | None = len(self.body)  # bytes that Cloud has; None if unknown
        self.parts = PartList()
        self._text, self._thinking = _Joiner(), _Joiner()
        self._room = MAX_PATCH  # for text, and for whatever is joined in one patch
        self._has_sent_text = False
        self._mismatches = 0
        self._rewrites = 0
        self._stored = self._in_flight = self.mark()
        self._is_turn_of_parts = False  # where they and the text do not fit one patch
        self.only_ending_passes = False  # as it is while the conversation is being cleared
        if row:
            self.parts.inherit(row.get("parts", []))

    @property
    def unsent(self) -> int:
        return len(self.body) - (self.sent or 0)

    @property
    def changed(self) -> bool:
        return self._text_changed or self.parts.changed

    @property
    def due(self) -> float:
        """The moment, on the steady clock, until which what has changed should gather."""
        return self.parts.due if self.parts.changed and not self._text_changed else -math.inf

    @property
    def is_urgent(self) -> bool:
        """Whether the first text is unsent, or a full patch, which waiting could not add to."""
        return self.unsent >= MAX_PATCH or (not self._has_sent_text and self._text_changed)

    @property
    def shows_nothing(self) -> bool:
        return not self.body.strip() and all(part["type"] == "thinking" for part in self.parts.own)

    def mark(self) -> Mark:
        return Mark((self._rewrites, len(self.body)), self.parts.times_taken + self.parts.changed)

    def has_stored(self, mark: Mark) -> bool:
        """Whether Cloud has all that was written by then, or what has replaced it."""
        return self._stored.text >= mark.text and self._stored.parts >= mark.parts

    def append(self, text: str) -> None:
        data = self._text.feed(text)
        self._check_size(len(data))
        if data:
            self.parts.end_thought()
            self.body += data

    def replace(self, text: str) -> None:
        self._text = _Joiner()
        data = self._text.feed(text)
        self._check_size(len(data) - len(self.body))
        self._set_body(data)

    def think(self, text: str) -> None:
        self.parts.think(self._thinking.feed(text).decode())

    def put_part(self, part: Part, index: int | None) -> int:
        check_part(part)
        data = encode({"parts": [part]})
        self._check_size(self.parts.growth(data, index))
        return self.parts.put(data, index)

    def finish(self, ending: Ending) -> None:
        self.body += storable(self._text.half)
        self._text = _Joiner()
        if ending.state in ("cancelled", "failed"):
            self.parts.interrupt_tools()
        self.parts.finish()
        self._is_turn_of_parts = True

    def take_patch(self, now: float = math.inf) -> MessagePatch:
        """The next patch, or an empty one if nothing is due. `confirm` it, or `take_back`."""
        both_are_due = self._text_changed and self.parts.is_due(now)
        is_crowded = both_are_due and self.parts.size + self.unsent > self._room
        text_waits = is_crowded and self._is_turn_of_parts
        self._is_turn_of_parts = is_crowded and not text_waits
        patch: MessagePatch = {} if self._is_turn_of_parts else self._take_parts(now)
        if self._text_changed and not text_waits:
            start = self.sent or 0
            end = min(len(self.body), start + self._room)
            while end < len(self.body) and self.body[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
            text = self.body[start:end].decode()
            if self.sent is None:
                patch["body"] = text
            else:
                patch["body_append"], patch["body_from"] = text, start
            self.sent, self._has_sent_text = end, True
        sent = self._stored.text if text_waits else (self._rewrites, self.sent or 0)
        self._in_flight = Mark(
            sent, self.parts.times_taken if "parts" in patch else self._stored.parts
        )
        return patch

    def take_ending(self, ending: Ending) -> MessagePatch:
        """The ending, or a patch that must go first because the two are too large together."""
        size = len(self.body) if self._text_changed else 0
        if self.parts.changed:
            size += self.parts.size
        if size > self._room and not self.only_ending_passes:
            return self.take_patch()
        patch = self._take_parts()
        if self._text_changed and len(self.body) <= self._room:
            patch["body"] = self.body.decode()
        patch["state"], patch["stop_reason"] = ending
        return patch

    def confirm(self, patch: MessagePatch) -> None:
        """Cloud has taken this patch."""
        self._stored = self._in_flight
        if "body_append" in patch:
            self._mismatches = 0
        if "parts" in patch:
            self.parts.confirm(patch["parts"])

    def take_back(self, patch: MessagePatch, refusal: str | None = None) -> bool:
        """Count a failed patch as unsent. True if the next one will differ so that it may pass."""
        if "body" in patch or "body_append" in patch:
            # Only after "too large" is it certain where Cloud's text ends.
            is_certain = refusal == "too large" and self.sent is not None
            self.sent = patch.get("body_from") if is_certain else None
        if "parts" in patch:
            self.parts.changed = True
        if refusal == "too large":
            return self._shrink(patch)
        if refusal == "mismatch":
            self._mismatches += 1
            return self._mismatches <= _MAX_MISMATCHES
        if refusal == "clearing" and not self.only_ending_passes:
            self.only_ending_passes = True
            return True
        return False

    def drop_all(self) -> None:
        self.sent, self.parts.changed = len(self.body), False

    def snapshot(self) -> JsonObject:
        """What the journal keeps. `keptParts` counts the parts that came before ours."""
        own, inherited = self.parts.own, self.parts.inherited
        if not (self.body or own):
            return {}
        kept = None if inherited is None else len(inherited)
        return {"body": self.body.decode(), "parts": list(own), "keptParts": kept}

    def restore(self, saved: JsonObject) -> None:
        if "body" in saved:
            self._set_body(storable(saved["body"]))  # it was accepted once, so no limit applies
            if saved["parts"]:
                self.parts.restore(saved["parts"], saved["keptParts"])

    @property
    def _text_changed(self) -> bool:
        return self.sent != len(self.body)

    def _set_body(self, data: bytes) -> None:
        if not data.startswith(self.body):
            self._rewrites += 1
        if not data.startswith(self.body[: self.sent]):
            self.sent = None
        if data:
            self.parts.end_thought()
        self.body[:] = data

    def _shrink(self, patch: MessagePatch) -> bool:
        """Make the next patches smaller than one that was too large. False if none can be."""
        size = len(storable(patch.get("body", patch.get("body_append", ""))))
        can_be_split = size > _LEAST_PATCH or ("parts" in patch and len(patch) > 1)
        if self._room <= _LEAST_PATCH or not can_be_split:
            return False
        if "parts" in patch:
            size += self.parts.size
        self._room = max(min(size, self._room) // 2, _LEAST_PATCH)
        return True

    def _take_parts(self, now: float = math.inf) -> MessagePatch:
        return {"parts": self.parts.take(now)} if self.parts.is_due(now) else {}

    def _check_size(self, growth: int) -> None:
        if growth > 0 and len(self.body) + self.parts.size + growth > MAX_REPLY:
            raise LimitError(f"a reply holds at most {MAX_REPLY >> 20} MiB")


class _Joiner:
    """A stream may be cut between the two halves of a surrogate pair. This holds back the first."""

    half = ""

    def feed(self, text: str) -> bytes:
        if not isinstance(text, str):
            raise TypeError(f"a reply takes str, not {type(text).__name__}")
        text, self.half = self.half + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.half = text[:-1], text[-1]
        return storable(text)


# A reply's typed parts. Cloud replaces them whole, so large ones are sent less often.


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
        self.times_taken = 0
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

    def is_due(self, now: float) -> bool:
        return self.changed and self.inherited is not None and now >= self.due

    def take(self, now: float) -> list[Any]:
        """All of them, counted as sent."""
        assert self.inherited is not None
        self.times_taken += 1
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
