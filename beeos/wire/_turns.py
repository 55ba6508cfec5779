"""Message rows read as the turns of a conversation. These shapes are assumed."""

from __future__ import annotations

from typing import Any

from typing_extensions import Literal

from ._json import as_object
from ._types import JsonObject, Message

REQUESTS = ("chat_message", "agent_request")
ANSWERS = ("agent_reply", "agent_reply_error", "agent.refuse", "agent_busy")


def role(row: Message) -> Literal["user", "assistant"] | None:
    """None for a row that is no turn."""
    if row.get("type") in REQUESTS:
        return "user"
    finished = row.get("state") not in ("streaming", "failed")
    return "assistant" if row.get("type") == "agent_reply" and finished else None


def parts(row: Message) -> list[JsonObject]:
    own = as_object(row.get("content")).get("parts") if role(row) == "user" else None
    return _objects(own or row.get("parts"))


def text(row: Message) -> str:
    content = as_object(row.get("content"))
    pieces = (part.get("text") for part in parts(row) if part.get("type", "text") == "text")
    joined = "\n".join(piece for piece in pieces if isinstance(piece, str))
    if role(row) == "user":
        return _first_text(content.get("message"), row.get("body"), joined)
    return _first_text(row.get("body"), content.get("text"), joined)


def files(row: Message) -> list[JsonObject]:
    found = [part for part in parts(row) if part.get("type") == "file" or "file_url" in part]
    if role(row) == "user":
        content = as_object(row.get("content"))
        for name in ("files", "attachments"):
            listed = content[name] if isinstance(content.get(name), list) else []
            found += _objects([{"url": each} if isinstance(each, str) else each for each in listed])
    return [file for file in found if file_source(file)]


def file_source(file: JsonObject) -> str:
    """A file id, a beeos-file:// URI or a URL."""
    return _first_text(*map(file.get, ("blobRef", "file_url", "download_url", "url", "uri")))


def file_name(file: JsonObject) -> str:
    return _first_text(*map(file.get, ("name", "fileName", "file_name", "filename")))


def file_type(file: JsonObject) -> str:
    return _first_text(*map(file.get, ("mime_type", "mimeType", "content_type", "contentType")))


def conversation_of(row: Message) -> str:
    return _first_text(row.get("conversation_id"), as_object(row.get("content")).get("channel_id"))


def _first_text(*values: Any) -> str:
    return next((value for value in values if value and isinstance(value, str)), "")


def _objects(value: Any) -> list[JsonObject]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
