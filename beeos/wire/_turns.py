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
    if row.get("type") != "agent_reply" or row.get("state") in ("streaming", "failed"):
        return None
    return "assistant" if as_object(row.get("content")).get("error") in (None, "") else None


def is_turn(row: Message) -> bool:
    """Whether it has a role and holds anything. A reply that is stopped early may hold nothing."""
    if not role(row):
        return False
    if text(row).strip() or files(row):
        return True
    return any(part.get("type", "text") != "text" for part in parts(row))


def sender(row: Message) -> str | None:
    return _first_text(row.get("sender")) or None


def parts(row: Message) -> list[JsonObject]:
    own, streamed = as_object(row.get("content")).get("parts"), row.get("parts")
    return objects(own or streamed if role(row) == "user" else streamed or own)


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
            found += objects([{"url": each} if isinstance(each, str) else each for each in listed])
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


def agent_id(row: Message) -> str:
    """The agent that a request is addressed to."""
    return _first_text(_metadata(row).get("target_agent_id"))


def is_request(row: Message, instance_id: str) -> bool:
    """Whether it may be another agent's request."""
    return row.get("type") in REQUESTS and row.get("sender") != instance_id


def may_be_a_prompt(row: Message) -> bool:
    """Whether a request's row looks the same as that of a user's prompt."""
    return row.get("type") == "chat_message" and not _metadata(row).get("protocol")


def _metadata(row: Message) -> JsonObject:
    return as_object(as_object(row.get("content")).get("metadata"))


def _first_text(*values: Any) -> str:
    return next((value for value in values if value and isinstance(value, str)), "")


def objects(value: Any) -> list[JsonObject]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
