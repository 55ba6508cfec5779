"""What the agent is told in a turn: the history if it lacks it, the text, and the files."""

from __future__ import annotations

import base64
import re

from beeos import Prompt
from beeos.chat import Turn
from beeos.errors import ApiError

from .._escapes import clipped
from ._connection import log
from ._files import File, Loan
from ._protocol import Json
from ._supervisor import Agent

_TURNS, _MAX_HISTORY, _MAX_TURN = 50, 60_000, 12_000  # the last two in characters
_MAX_INLINE = 8 << 20  # bytes of files in one prompt. The rest goes as links.
_MAX_EMBEDDED = 256 << 10  # bytes of one text file, which must fit in the model's context
# Models refuse other kinds, such as HEIC, and an image that is not what its name says.
_IMAGE = re.compile(
    rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)"
)
_SOUND = re.compile(r"audio/(x-)?(wav|mpeg|mp3|ogg|flac|aac)")


def is_command(text: str) -> bool:
    """Whether it is one of the commands that `--allow-slash-commands` is known to let through."""
    return bool(re.match(r"[\s\ufeff\x00-\x1f]*[/$]", text))


def _as_plain_text(text: str) -> str:
    """Each agent has its own signs for commands, and its own idea of the space before them."""
    return text if text.lstrip()[:1].isalnum() or not text.strip() else f"User: {text}"


def history_blocks(prompt: Prompt, files: Loan) -> list[Json]:
    try:
        turns = prompt.history(_TURNS + 1)
    except ApiError as error:
        log.warning("a new session starts without the conversation's history: %s", error)
        return []
    told: list[str] = []
    room = _MAX_HISTORY
    for text in map(_retold, reversed(turns[-_TURNS:])):
        room -= len(text)
        if room >= 0:
            told.insert(0, text)
    if len(told) < len(turns):
        told.insert(0, "[Its earlier turns are left out.]")
    if files.earlier:
        told.append(f"[Files that were attached are in {files.earlier[0].parent}.]")
    past = "\n\n".join(told)
    lead = f"This conversation began earlier:\n\n{past}\n\nThe user's new message follows.\n\n"
    return [{"type": "text", "text": lead}] if told else []


def prompt_blocks(prompt: Prompt, agent: Agent, files: Loan, *, as_typed: bool) -> list[Json]:
    text = prompt.text if as_typed else _as_plain_text(prompt.text)
    if files.new and not text.strip():
        text = "The user sent these files."  # or a file's own first line could be a command
    blocks: list[Json] = [{"type": "text", "text": text}]
    room = _MAX_INLINE
    for file in files.new:
        size = file.kept.stat().st_size
        block = _inline(file, agent) if size <= room else None
        if block:
            room -= size
        blocks.append(block or _link(file))
    return blocks


def _inline(file: File, agent: Agent) -> Json | None:
    mime_type = file.attachment.mime_type.partition(";")[0].strip().lower()
    data = file.kept.read_bytes()
    image = _IMAGE.match(data)
    if image or (data and _SOUND.fullmatch(mime_type)):
        kind, mime_type = ("image", f"image/{image.lastgroup}") if image else ("audio", mime_type)
        media = {"type": kind, "mimeType": mime_type, "data": base64.b64encode(data).decode()}
        return media if agent.can("promptCapabilities", kind) else None
    if not agent.can("promptCapabilities", "embeddedContext") or len(data) > _MAX_EMBEDDED:
        return None
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    mime_type = mime_type if mime_type.startswith("text/") else "text/plain"
    resource = {"uri": file.lent.as_uri(), "mimeType": mime_type, "text": text}
    return None if "\0" in text else {"type": "resource", "resource": resource}


def _retold(turn: Turn) -> str:
    files = " [with files]" * bool(turn.attachments)
    return f"{turn.role.capitalize()}: {clipped(turn.text, _MAX_TURN)}{files}"


def _link(file: File) -> Json:
    """With no `mimeType`, or an agent may hand the file to a model that refuses its kind."""
    return {"type": "resource_link", "uri": file.lent.as_uri(), "name": file.lent.name}
