"""A reply's text and parts, and the next patch that brings Cloud's copy up to date.

No I/O and no lock: the `Stream` that owns a draft guards it.
"""

from __future__ import annotations

import math

from ..errors import LimitError
from ..wire._assumed import Ending, check_part
from ..wire._json import encode, utf8
from ..wire._types import JsonObject, Message, MessagePatch, Part
from ._parts import Parts

MAX_REPLY = 16 << 20  # bytes of text and parts
MAX_PATCH = 128 << 10  # bytes of text; under 1 MiB even if every byte needs a JSON escape

_LEAST_PATCH = 4  # any one character


class Draft:
    def __init__(self, row: Message | None) -> None:
        self.body = bytearray(utf8(str(row.get("body", ""))) if row else b"")
        self.sent: int | None = len(self.body)  # None when Cloud's text must be replaced
        self.parts = Parts()
        self._text, self._thinking = _Joiner(), _Joiner()
        self._room = MAX_PATCH  # for text, and for whatever is joined in one patch
        if row:
            self.parts.inherit(row.get("parts", []))

    @property
    def unsent(self) -> int:
        return len(self.body) - (self.sent or 0)

    @property
    def changed(self) -> bool:
        return self.sent != len(self.body) or self.parts.changed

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
        if not data.startswith(self.body[: self.sent]):
            self.sent = None
        if data:
            self.parts.end_thought()
        self.body[:] = data

    def think(self, text: str) -> None:
        self.parts.think(self._thinking.feed(text).decode())

    def put_part(self, part: Part, index: int | None) -> int:
        check_part(part)
        data = encode({"parts": [part]})
        self._check_size(self.parts.growth(data, index))
        return self.parts.put(data, index)

    def finish(self) -> None:
        self.body += utf8(self._text.half)
        self._text = _Joiner()
        self.parts.finish()

    def take_patch(self, now: float = math.inf) -> MessagePatch:
        """The next patch, counted as sent; empty if nothing is due. If it fails, call `resend`."""
        patch = self._take_parts(now)
        if self.sent != len(self.body) and not (
            patch and self.parts.size + self.unsent > self._room
        ):
            start = self.sent or 0
            end = min(len(self.body), start + self._room)
            while end < len(self.body) and self.body[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
            text = self.body[start:end].decode()
            if self.sent is None:
                patch["body"] = text
            else:
                patch["body_append"], patch["body_from"] = text, start
            self.sent = end
        return patch

    def take_ending(self, ending: Ending, *, whole: bool) -> MessagePatch:
        """The ending, or a patch that must go first. If nothing else can pass, take it `whole`."""
        has_text = self.sent != len(self.body)
        size = len(self.body) * has_text + self.parts.size * self.parts.changed
        if self.changed and size > self._room and not whole:
            return self.take_patch()
        patch = self._take_parts()
        if has_text and len(self.body) <= self._room:
            patch["body"] = self.body.decode()
        patch["state"], patch["stop_reason"] = ending
        return patch

    def resend(self, patch: MessagePatch, *, had_no_effect: bool = False) -> None:
        if "body" in patch or "body_append" in patch:
            known = had_no_effect and self.sent is not None
            self.sent = patch.get("body_from") if known else None
        self.parts.changed |= "parts" in patch

    def send_less(self, patch: MessagePatch) -> bool:
        """Make the next patches smaller than one that was too large. False if none can be."""
        text = len(utf8(patch.get("body", patch.get("body_append", ""))))
        joined = "parts" in patch and len(patch) > 1
        if self._room <= _LEAST_PATCH or not (joined or text > _LEAST_PATCH):
            return False
        size = text + self.parts.size * ("parts" in patch)
        self._room = max(min(size, self._room) // 2, _LEAST_PATCH)
        return True

    def drop_all(self) -> None:
        self.sent, self.parts.changed = len(self.body), False

    def snapshot(self) -> JsonObject:
        own, inherited = self.parts.own, self.parts.inherited
        kept = None if inherited is None else len(inherited)
        return (
            {"body": self.body.decode(), "parts": own, "keptParts": kept}
            if self.body or own
            else {}
        )

    def restore(self, saved: JsonObject) -> None:
        if "body" in saved:
            self.replace(saved["body"])
            if saved["parts"]:
                self.parts.restore(saved["parts"], saved["keptParts"])

    def _take_parts(self, now: float = math.inf) -> MessagePatch:
        parts = self.parts.take(now)
        return {} if parts is None else {"parts": parts}

    def _check_size(self, growth: int) -> None:
        if len(self.body) + self.parts.size + growth > MAX_REPLY:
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
