"""A reply's text and parts, and the next patch that brings Cloud's copy up to date.

No I/O and no lock: the `Stream` that owns a draft guards it.
"""

from __future__ import annotations

import math
from typing import Any

from ..errors import LimitError
from ..wire._assumed import Ending, check_part
from ..wire._json import decode, encode, utf8
from ..wire._types import JsonObject, Message, MessagePatch, Part

MAX_REPLY = 16 << 20  # bytes of text and parts
MAX_PATCH = 128 << 10  # bytes of text; under 1 MiB even if every byte needs a JSON escape

_LEAST_PATCH = 4  # any one character
_PARTS_RATE = 128 << 10  # bytes a second. Parts go whole, so large ones go less often.
_LONGEST_PAUSE = 5.0


class Draft:
    def __init__(self, row: Message | None) -> None:
        self.body = bytearray(utf8(str(row.get("body", ""))) if row else b"")
        self.sent: int | None = len(self.body)  # None when Cloud's text must be replaced
        self.parts: list[Any] = []
        self.inherited: list[Any] | None = None  # the parts that came before ours, once read
        self.parts_changed = False
        self._part_sizes: list[int] = []
        self._parts_size = 0
        self._parts_sent_at = -math.inf
        self._room = MAX_PATCH  # for text, and for whatever is joined in one patch
        if row:
            self.inherit(row.get("parts", []))

    @property
    def unsent(self) -> int:
        return len(self.body) - (self.sent or 0)

    @property
    def changed(self) -> bool:
        return self.sent != len(self.body) or self.parts_changed

    @property
    def parts_due(self) -> float:
        return self._parts_sent_at + min(self._parts_size / _PARTS_RATE, _LONGEST_PAUSE)

    def inherit(self, parts: list[Any]) -> None:
        self.inherited = list(parts)
        self._parts_size += len(encode(parts)) if parts else 0

    def append(self, text: str) -> None:
        data = _encoded(text)
        self._check_size(len(data))
        self.body += data

    def replace(self, text: str) -> None:
        data = _encoded(text)
        self._check_size(len(data) - len(self.body))
        if not data.startswith(self.body[: self.sent]):
            self.sent = None
        self.body[:] = data

    def put_part(self, part: Part, index: int | None) -> int:
        check_part(part)
        data = encode({"parts": [part]})
        growth = len(data) - (0 if index is None else self._part_sizes[index])
        self._check_size(growth)
        if index is None:
            index = len(self.parts)
            self.parts.append(None)
            self._part_sizes.append(0)
        # A copy, so that the caller's later changes cannot reach the sender.
        self.parts[index] = decode(data, exact=True)["parts"][0]
        self._part_sizes[index] = len(data)
        self._parts_size += growth
        self.parts_changed = True
        return index

    def take_patch(self, now: float = math.inf) -> MessagePatch:
        """The next patch, counted as sent; empty if nothing is due. If it fails, call `resend`."""
        patch = self._take_parts() if now >= self.parts_due else {}
        if patch and now < math.inf:
            self._parts_sent_at = now
        if self.sent != len(self.body) and not (
            patch and self._parts_size + self.unsent > self._room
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
        size = len(self.body) * has_text + self._parts_size * self.parts_changed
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
        self.parts_changed |= "parts" in patch

    def send_less(self, patch: MessagePatch) -> bool:
        """Make the next patches smaller than one that was too large. False if none can be."""
        text = len(utf8(patch.get("body", patch.get("body_append", ""))))
        joined = "parts" in patch and len(patch) > 1
        if self._room <= _LEAST_PATCH or not (joined or text > _LEAST_PATCH):
            return False
        size = text + self._parts_size * ("parts" in patch)
        self._room = max(min(size, self._room) // 2, _LEAST_PATCH)
        return True

    def drop_parts(self) -> None:
        self.parts_changed = False

    def drop_text(self) -> None:
        self.sent = len(self.body)

    def snapshot(self) -> JsonObject:
        kept = None if self.inherited is None else len(self.inherited)
        content = {"body": self.body.decode(), "parts": self.parts, "keptParts": kept}
        return content if self.body or self.parts else {}

    def restore(self, saved: JsonObject) -> None:
        if "body" in saved:
            self.replace(saved["body"])
            if saved["parts"]:
                self.inherited = (self.inherited or [])[: saved["keptParts"]]
                self.parts, self.parts_changed = saved["parts"], True
                self._parts_size = len(encode(self.inherited + self.parts))

    def _take_parts(self) -> MessagePatch:
        if not self.parts_changed or self.inherited is None:
            return {}
        self.parts_changed = False
        return {"parts": self.inherited + self.parts}

    def _check_size(self, growth: int) -> None:
        if len(self.body) + self._parts_size + growth > MAX_REPLY:
            raise LimitError(f"a reply holds at most {MAX_REPLY >> 20} MiB")


def _encoded(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"a reply takes str, not {type(text).__name__}")
    return utf8(text)
