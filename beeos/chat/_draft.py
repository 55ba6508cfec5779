"""A reply's text and parts, and the next patch that brings Cloud's copy up to date.

No I/O and no lock: the `Stream` that owns a draft guards it.
"""

from __future__ import annotations

import math

from ..errors import LimitError
from ..wire._assumed import Ending, check_part
from ..wire._json import encode, utf8
from ..wire._types import JsonObject, Message, MessagePatch, Part
from ._parts import PartList

MAX_REPLY = 16 << 20  # bytes of text and parts
MAX_PATCH = 128 << 10  # bytes of text; under 1 MiB even if every byte needs a JSON escape

_LEAST_PATCH = 4  # any one character
_MAX_MISMATCHES = 5  # in a row; each is answered by sending the whole text


class Draft:
    def __init__(self, row: Message | None) -> None:
        self.body = bytearray(utf8(str(row.get("body", ""))) if row else b"")
        self.sent: int | None = len(self.body)  # bytes that Cloud has; None if unknown
        self.parts = PartList()
        self._text, self._thinking = _Joiner(), _Joiner()
        self._room = MAX_PATCH  # for text, and for whatever is joined in one patch
        self._has_sent_text = False
        self._mismatches = 0
        self._only_ending_passes = False  # as it is while the conversation is being cleared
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
        """When there is next something to send, on the steady clock."""
        return -math.inf if self._text_changed else self.parts.due

    @property
    def is_urgent(self) -> bool:
        """Whether the first text is unsent, or a full patch, which waiting could not add to."""
        return self.unsent >= MAX_PATCH or (not self._has_sent_text and self._text_changed)

    @property
    def shows_nothing(self) -> bool:
        return not self.body.strip() and all(part["type"] == "thinking" for part in self.parts.own)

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
        self.body += utf8(self._text.half)
        self._text = _Joiner()
        if ending.state in ("cancelled", "failed"):
            self.parts.interrupt_tools()
        self.parts.finish()

    def take_patch(self, now: float = math.inf) -> MessagePatch:
        """The next patch, or an empty one if nothing is due. `confirm` it, or `take_back`."""
        patch = self._take_parts(now)
        crowded = "parts" in patch and self.parts.size + self.unsent > self._room
        if self._text_changed and not crowded:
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
        return patch

    def take_ending(self, ending: Ending) -> MessagePatch:
        """The ending, or a patch that must go first because the two are too large together."""
        size = len(self.body) if self._text_changed else 0
        if self.parts.changed:
            size += self.parts.size
        if size > self._room and not self._only_ending_passes:
            return self.take_patch()
        patch = self._take_parts()
        if self._text_changed and len(self.body) <= self._room:
            patch["body"] = self.body.decode()
        patch["state"], patch["stop_reason"] = ending
        return patch

    def confirm(self, patch: MessagePatch) -> None:
        """Cloud has taken this patch."""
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
        if refusal == "clearing" and not self._only_ending_passes:
            self._only_ending_passes = True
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
            self._set_body(utf8(saved["body"]))  # it was accepted once, so no limit applies
            if saved["parts"]:
                self.parts.restore(saved["parts"], saved["keptParts"])

    @property
    def _text_changed(self) -> bool:
        return self.sent != len(self.body)

    def _set_body(self, data: bytes) -> None:
        if not data.startswith(self.body[: self.sent]):
            self.sent = None
        if data:
            self.parts.end_thought()
        self.body[:] = data

    def _shrink(self, patch: MessagePatch) -> bool:
        """Make the next patches smaller than one that was too large. False if none can be."""
        size = len(utf8(patch.get("body", patch.get("body_append", ""))))
        can_be_split = size > _LEAST_PATCH or ("parts" in patch and len(patch) > 1)
        if self._room <= _LEAST_PATCH or not can_be_split:
            return False
        if "parts" in patch:
            size += self.parts.size
        self._room = max(min(size, self._room) // 2, _LEAST_PATCH)
        return True

    def _take_parts(self, now: float = math.inf) -> MessagePatch:
        parts = self.parts.take(now)
        return {} if parts is None else {"parts": parts}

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
        return utf8(text)
