"""What the agent is told in a turn: the history if it lacks it, the text, and the files."""

from __future__ import annotations

import base64
import re
from pathlib import Path

from beeos import Prompt
from beeos.chat import Attachment, Turn
from beeos.errors import ApiError

from ._connection import log
from ._protocol import Json
from ._supervisor import Agent

_TURNS, _MAX_HISTORY, _MAX_TURN = 50, 60_000, 12_000  # the last two in characters
_MAX_INLINE = 8 << 20  # bytes of images and sound in one prompt. The rest goes as links.


def is_command(text: str) -> bool:
    """Agents trim a prompt before they look for the slash, each by its own idea of space."""
    return bool(re.match(r"[\s\ufeff\x00-\x1f]*/", text))


def history_blocks(prompt: Prompt) -> list[Json]:
    try:
        turns = prompt.history(_TURNS)
    except ApiError as error:
        log.warning("a new session starts without the conversation's history: %s", error)
        return []
    told, room = [], _MAX_HISTORY
    for text in map(_retold, reversed(turns)):
        room -= len(text)
        if room >= 0:
            told.append(text)
    past = "\n\n".join(reversed(told))
    lead = f"This conversation began earlier:\n\n{past}\n\nThe user's new message follows.\n\n"
    return [{"type": "text", "text": lead}] if told else []


def prompt_blocks(prompt: Prompt, agent: Agent, folder: Path, *, as_command: bool) -> list[Json]:
    text = f"User: {prompt.text}" if is_command(prompt.text) and not as_command else prompt.text
    blocks: list[Json] = [{"type": "text", "text": text}] if text or not prompt.attachments else []
    room = _MAX_INLINE
    for attachment in prompt.attachments:
        path, kind = attachment.save(folder), attachment.mime_type.partition("/")[0].lower()
        size = path.stat().st_size
        if kind in ("image", "audio") and agent.can("promptCapabilities", kind) and size <= room:
            data, room = base64.b64encode(path.read_bytes()).decode(), room - size
            blocks.append({"type": kind, "mimeType": attachment.mime_type, "data": data})
        else:
            blocks.append(_link(attachment, path))
    return blocks


def _retold(turn: Turn) -> str:
    files = " [with files]" * bool(turn.attachments)
    return f"{turn.role.capitalize()}: {turn.text[:_MAX_TURN]}{files}"


def _link(attachment: Attachment, path: Path) -> Json:
    place = {"uri": path.as_uri(), "name": path.name}
    return {"type": "resource_link", **place, "mimeType": attachment.mime_type}
