"""Keeping other people's text from steering a terminal."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed
_RETURN_AT_A_LINES_END = re.compile(r"\r(?=\n|\Z)")


def printable(text: str) -> str:
    """The text with each control character spelled out, as Python would write it."""
    text = _RETURN_AT_A_LINES_END.sub("", text)
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)
