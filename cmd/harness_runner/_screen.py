"""Showing a reply as it grows: its text on stdout, and all else on stderr."""

from __future__ import annotations

import json
import sys
from typing import Any

from ._escapes import printable

_SHOWN = 200  # characters of a tool's arguments or result


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Screen:
    def __init__(self) -> None:
        self.text = ""
        self.parts: list[Any] = []
        self._thinking = False  # a line of thinking is open on stderr
        self._shown: set[tuple[int, str]] = set()  # agents repeat earlier forms of a part

    def show(self, text: str, parts: list[Any]) -> None:
        for index, part in enumerate(parts):
            before = self.parts[index] if index < len(self.parts) else {}
            if part["type"] == "thinking":
                self._think(part["text"][len(before.get("text", "")) :])
            elif (index, line := _line(part)) not in self._shown:
                self._shown.add((index, line))
                self.aside(f"[updated {line}]" if before else f"[{line}]")
        if text != self.text:
            self._end_thinking()
            # A rewritten reply starts again on a new line.
            new = text[len(self.text) :] if text.startswith(self.text) else f"\n{text}"
            print(printable(new) if sys.stdout.isatty() else new, end="", flush=True)
        self.text, self.parts = text, parts

    def aside(self, line: str) -> None:
        self._break_line()
        note(line)

    def end(self) -> None:
        self._end_thinking()
        if not self.text.endswith("\n"):
            print(flush=True)

    def _think(self, more: str) -> None:
        if more and not self._thinking:
            self._break_line()
            self._thinking, more = True, f"[thinking: {more}"
        print(printable(more), end="", file=sys.stderr, flush=True)

    def _end_thinking(self) -> None:
        if self._thinking:
            self._thinking = False
            note("]")

    def _break_line(self) -> None:
        if (
            not self._thinking
            and self.text
            and not self.text.endswith("\n")
            and sys.stdout.isatty()
        ):
            note("")
        self._end_thinking()


def _line(part: Any) -> str:
    if part["type"] == "tool_use":
        return f"tool: {part['name']} {_short(part.get('arguments', ''))}".rstrip()
    if part["type"] == "tool_result":
        return f"{'tool failed' if part.get('is_error') else 'result'}: {_short(part['content'])}"
    if part["type"] == "file":
        return f"file: {part.get('name', part['url'])}, {part['mime_type']}; /save keeps it"
    return json.dumps(part, ensure_ascii=False)


def _short(value: Any) -> str:
    text = " ".join(
        (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split()
    )
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"
