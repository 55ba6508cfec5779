"""Showing other people's text: steering no terminal, and with every cut marked."""

from __future__ import annotations

import json
import re
from typing import Any

MARK = "… (clipped)"  # as the SDK has it
LATEST_OUTPUT = "latest output"  # among the arguments of a tool that is still running
LATEST_LINES = 20

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed
_RETURN_AT_A_LINES_END = re.compile(r"\r(?=\n|\Z)")


def printable(text: str) -> str:
    """The text with each control character spelled out, as Python would write it."""
    text = _RETURN_AT_A_LINES_END.sub("", text)
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def has_undecoded_bytes(text: str) -> bool:
    """For text that was decoded with "surrogateescape"."""
    return bool(re.search("[\udc80-\udcff]", text))


def clipped(text: str, limit: int) -> str:
    """At most this many of its characters, and a mark if there were more."""
    return text if len(text) <= limit else text[:limit] + MARK


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
