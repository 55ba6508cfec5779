"""Telling Cloud's own answers from those of a proxy or a login page in front of it.

The published reference does not state these signs; docs/assumptions.md lists them.
"""

from __future__ import annotations

from ..errors import ApiError


def is_page(body: str) -> bool:
    return body.lstrip("\ufeff \t\r\n").startswith("<")


def is_clouds_answer(status: int, body: bytes) -> bool:
    """Cloud accepts a call with a JSON object, or with 204."""
    text = body.strip(b"\xef\xbb\xbf \t\r\n")
    return status == 204 or (text.startswith(b"{") and text.endswith(b"}"))


def is_clouds_refusal(error: ApiError) -> bool:
    """Cloud's has a code, or is plain text with a status that no proxy makes up.

    A 413 is believed whoever sends it, since sending less helps either way.
    """
    plain = error.status in (409, 410, 422) and not is_page(error.body)
    return error.code is not None or plain or error.status == 413
