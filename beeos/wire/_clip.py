"""Cutting text and JSON down to a limit. What is cut ends in a mark that says so."""

from __future__ import annotations

import json
from typing import Any

from ..errors import LimitError
from ._json import check_depth, decode_batch, encode

MARK = "… (clipped)"


def text_size(text: str) -> int:
    """The bytes that text takes between the quotes of a JSON string."""
    return len(encode(text)) - 2


def clip_text(text: str, limit: int) -> str:
    """The text if its `text_size` is within the limit, or else as much as fits with the mark."""
    data = encode(text[: limit + 1])[1:-1]
    if len(data) <= limit:
        return text
    for end in range(limit - text_size(MARK), 0, -1):
        try:
            return str(json.loads(f'"{data[:end].decode()}"')) + MARK
        except ValueError:  # the cut is inside a character or an escape
            continue
    return MARK


def clip_json(value: Any, limit: int) -> Any:
    """JSON that is over the limit becomes the start of its text."""
    if isinstance(value, str):
        return clip_text(value, limit)
    data = encode(value)
    return value if len(data) <= limit else clip_text(data.decode(), limit)


def clip_depth(value: Any, depth: int) -> Any:
    """A copy with the mark in place of each list or object that lies deeper than this."""
    if not isinstance(value, (dict, list, tuple)):
        return value
    if depth == 0:
        return MARK
    if isinstance(value, dict):
        return {name: clip_depth(item, depth - 1) for name, item in value.items()}
    return [clip_depth(item, depth - 1) for item in value]


def decode_clipped(data: bytes | str, depth: int, *, exact: bool = False) -> Any:
    """Decode what others wrote, where one item that is too deep must not spoil the rest."""
    value = decode_batch(data, exact=exact)
    try:
        check_depth(value, depth)
    except LimitError:
        return clip_depth(value, depth)
    return value
