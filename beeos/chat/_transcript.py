"""A conversation in the form that chat models take."""

from __future__ import annotations

from typing import Iterable, Sequence

from ..wire import _turns
from ..wire._json import utf8
from ._attachment import Attachment
from ._turn import Turn

_EMPTY = "[empty message]"
_NOTHING_EARLIER = "[no earlier message is shown]"


def messages(
    earlier: Iterable[Turn], text: str, attachments: Sequence[Attachment]
) -> list[dict[str, str]]:
    """The earlier turns and then a prompt. Strict models want the user first, and roles in turn."""
    said = [(turn.role, _content(turn.text, turn.attachments)) for turn in earlier]
    said.append(("user", _content(text, attachments) or _EMPTY))
    found: list[dict[str, str]] = []
    for role, content in said:
        if not content:
            continue
        if found and found[-1]["role"] == role:
            found[-1]["content"] += f"\n\n{content}"
        else:
            found.append({"role": role, "content": content})
    if found[0]["role"] != "user":
        found.insert(0, {"role": "user", "content": _NOTHING_EARLIER})
    return found


def _content(text: str, attachments: Sequence[Attachment]) -> str:
    # `file.name` may ask Cloud, and a file that is gone must not fail every later prompt.
    files = [f"[attached: {_turns.file_name(file) or 'a file'}]" for file in attachments]
    lines = [*files, text] if text.strip() else files
    return utf8("\n".join(lines)).decode()  # a model's client cannot send a lone surrogate
