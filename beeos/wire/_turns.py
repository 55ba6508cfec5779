"""Message rows read as turns, and where their files are. These shapes are assumed."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple
from urllib.parse import unquote

from typing_extensions import Literal

from ..errors import ProtocolError
from ._json import as_object, first, need
from ._routes import is_at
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
    return first_text(row.get("sender")) or None


def parts(row: Message) -> list[JsonObject]:
    own, streamed = as_object(row.get("content")).get("parts"), row.get("parts")
    return objects(own or streamed if role(row) == "user" else streamed or own)


def text(row: Message) -> str:
    content = as_object(row.get("content"))
    pieces = (part.get("text") for part in parts(row) if part.get("type", "text") == "text")
    joined = "\n".join(piece for piece in pieces if isinstance(piece, str))
    if role(row) == "user":
        return first_text(content.get("message"), row.get("body"), joined)
    return first_text(row.get("body"), content.get("text"), joined)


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
    return first_text(*map(file.get, ("blobRef", "file_url", "download_url", "url", "uri")))


def file_url(file: JsonObject) -> str:
    """Empty for a file that Cloud holds."""
    source = file_source(file)
    return source if source.lower().startswith(("https://", "http://")) else ""


def file_id(source: str) -> str:
    return source.replace("beeos-file://", "", 1)


def file_name(file: JsonObject) -> str:
    in_url = unquote(file_url(file).partition("?")[0].rpartition("/")[2])
    return first_text(*map(file.get, ("name", "fileName", "file_name", "filename")), in_url)


def file_type(file: JsonObject) -> str:
    return first_text(*map(file.get, ("mime_type", "mimeType", "content_type", "contentType")))


class Link(NamedTuple):
    """Where to download a file, and what was said of it beforehand."""

    url: str
    name: str = ""
    mime_type: str = ""
    size: int | None = None
    headers: Mapping[str, str] = {}
    sha256: str = ""
    is_exact: bool = False  # the size is the storage's own, so the file must have it


def input_body(file_id: str) -> JsonObject:
    return {"fileIds": [file_id]}


def link(answer: Any) -> Link:
    """Reads the answer of any of the three routes that resolve a file."""
    found = next(iter(objects(as_object(answer).get("files"))), as_object(answer))
    download = as_object(found.get("download"))
    file = {**found, **as_object(found.get("file"))}
    url = first_text(download.get("url"), found.get("downloadUrl"))
    size = str(first({**file, **download}, "size_bytes", "size"))
    if not url:
        raise ProtocolError("the answer has no URL for the file")
    return Link(
        url,
        file_name(file),
        file_type(file),
        int(size) if size.isdecimal() else None,
        {name: str(value) for name, value in as_object(download.get("required_headers")).items()},
        first_text(download.get("checksum_sha256")),
        is_exact=bool(download),
    )


def check_output(answer: Any, asked: JsonObject) -> None:
    """Refuse an answer that is about another run or file, or whose link leads elsewhere."""
    file_id = need(answer, "file", dict).get("file_id") or answer.get("fileId")
    said = {"fileId": file_id, **answer}
    if file_id != asked["fileId"] or any(said.get(name) != asked[name] for name in asked):
        raise ProtocolError("the answer is about another run or another file")
    url = need(answer.get("download"), "url", str)
    if not is_at(url, need(answer.get("transferPolicy"), "allowedOrigin", str)):
        raise ProtocolError("the output's link is not https, or not at the allowed origin")


def conversation_of(row: Message) -> str:
    return first_text(row.get("conversation_id"), as_object(row.get("content")).get("channel_id"))


def agent_id(row: Message) -> str:
    """The agent that a request is addressed to."""
    return first_text(_metadata(row).get("target_agent_id"))


def is_request(row: Message, instance_id: str) -> bool:
    """Whether it may be another agent's request."""
    return row.get("type") in REQUESTS and row.get("sender") != instance_id


def may_be_a_prompt(row: Message) -> bool:
    """Whether a request's row looks the same as that of a user's prompt."""
    return row.get("type") == "chat_message" and not _metadata(row).get("protocol")


def _metadata(row: Message) -> JsonObject:
    return as_object(as_object(row.get("content")).get("metadata"))


def first_text(*values: Any) -> str:
    return next((value for value in values if value and isinstance(value, str)), "")


def objects(value: Any) -> list[JsonObject]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
