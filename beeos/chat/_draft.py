"""A reply's text and parts, and the next patch that brings Cloud's copy up to date.

No I/O and no lock: the `Stream` that owns a draft guards it.
"""

from __future__ import annotations

from typing import Any

from ..errors import LimitError
from ..wire._assumed import Ending, check_part
from ..wire._json import decode, encode, utf8
from ..wire._types import Message, MessagePatch, Part

MAX_REPLY = 16 << 20  # bytes of text and parts
MAX_PATCH = 128 << 10  # bytes of text; under 1 MiB even if every byte needs a JSON escape


class Draft:
    def __init__(self, row: Message | None) -> None:
        self.body = bytearray(utf8(str(row.get("body", ""))) if row else b"")
        self.parts: list[Any] = []
        # The parts that the message had before ours. None until it has been read.
        self.inherited: list[Any] | None = list(row.get("parts", [])) if row else None
        self.sent: int | None = len(self.body)  # None when Cloud's text must be replaced
        self.parts_changed = False
        self._part_sizes: list[int] = []
        self._parts_size = 0

    @property
    def unsent(self) -> int:
        return len(self.body) - (self.sent or 0)

    @property
    def changed(self) -> bool:
        return self.sent != len(self.body) or self.parts_changed

    def append(self, text: str) -> None:
        data = _encoded(text)
        self._check_size(len(data))
        self.body += data

    def replace(self, text: str) -> None:
        data = _encoded(text)
        self._check_size(len(data) - len(self.body))
        self.body[:], self.sent = data, None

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

    def take_patch(self) -> MessagePatch:
        """The next patch, counted as sent. If it fails, call `resend`."""
        patch = self._take_parts()
        if self.sent != len(self.body):
            start = self.sent or 0
            end = min(len(self.body), start + MAX_PATCH)
            while end < len(self.body) and self.body[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
            text = self.body[start:end].decode()
            if self.sent is None:
                patch["body"] = text
            else:
                patch["body_append"], patch["body_from"] = text, start
            self.sent = end
        return patch

    def take_ending(self, ending: Ending) -> MessagePatch:
        patch = self._take_parts()
        if self.sent != len(self.body) and len(self.body) <= MAX_PATCH:
            patch["body"] = self.body.decode()
        patch["state"], patch["stop_reason"] = ending
        return patch

    def resend(self, patch: MessagePatch) -> None:
        if "body" in patch or "body_append" in patch:
            self.sent = None
        self.parts_changed |= "parts" in patch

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
