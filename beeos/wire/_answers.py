"""Published answers, checked once and brought to one spelling."""

from __future__ import annotations

from typing import Any, cast

from ..errors import ProtocolError
from ._json import as_object, counter, first, need, present
from ._redact import Secretive
from ._types import CanvasToken, Delivery, HistoryPage, Message, RealtimeToken

_ROW_ALIASES = {
    "id": ("message_id", "messageId"),
    "conversation_id": ("conversationId", "channel_id", "channelId"),
    "sender": ("senderId", "sender_id", "publisher_id"),
    "reply_to": ("replyTo", "in_reply_to"),
    "created_at": ("createdAt",),
    "content": ("payload",),
}


def delivery(item: Any) -> Delivery:
    need(item, "deliveryId", str)
    grant = item.get("executionGrant")
    checked = Secretive(
        deliveryId=item["deliveryId"],
        redelivered=bool(item.get("redelivered")),
        idleMs=item.get("idleMs") or 0,
        message=item.get("message"),
    )
    if grant:
        checked["executionGrant"] = str(grant)
    return cast(Delivery, checked)


def is_finished(snapshot: Any) -> bool:
    fields = as_object(snapshot)
    return fields.get("terminal") is True or fields.get("terminalSource") == "final_message"


def message(answer: Any) -> Message:
    row = present_fields(answer)
    for name, aliases in _ROW_ALIASES.items():
        row.update(present(**{name: first(row, name, *aliases)}))
    need(row, "id", str)
    return cast(Message, _with_counters(row, "offset", "history_generation"))


def history_page(answer: Any) -> HistoryPage:
    if not isinstance(answer, dict) or "messages" not in answer:
        raise ProtocolError("the answer has no list 'messages'")
    page = {"messages": [], "has_more": False, **present_fields(answer)}
    _with_counters(page, "latest_offset", "history_generation", "history_boundary_offset")
    rows = [row for row in map(message, need(page, "messages", list)) if not _is_cleared(row, page)]
    page["messages"] = sorted(rows, key=lambda row: int(row.get("offset", 0)))
    return cast(HistoryPage, page)


def _is_cleared(row: Message, page: dict[str, Any]) -> bool:
    if "history_generation" in row and "history_generation" in page:
        return int(row["history_generation"]) != int(page["history_generation"])
    boundary = int(page.get("history_boundary_offset", 0))
    return 0 < int(row.get("offset", 0)) <= boundary


def realtime_token(answer: Any, instance_id: str) -> RealtimeToken:
    token = Secretive(present_fields(answer))
    token["centrifugo_url"] = first(token, "centrifugo_url", "centrifugoUrl")
    need(token, "token", str)
    need(token, "centrifugo_url", str)
    if token.get("channels") != [f"personal:instance:{instance_id}"]:
        raise ProtocolError("the realtime token is not for exactly this instance's channel")
    return cast(RealtimeToken, _with_expiry(token, "expires_at", token.get("expires_at")))


def canvas_token(answer: Any) -> CanvasToken:
    fields = as_object(as_object(answer).get("data")) or as_object(answer)
    token = Secretive(token=need(fields, "token", str))
    token["relayUrl"] = first(fields, "relay_url", "relayUrl")
    need(token, "relayUrl", str)
    expiry = first(fields, "expires_at", "expiresAt")
    return cast(CanvasToken, _with_expiry(token, "expiresAt", expiry))


def error_fields(answer: Any) -> tuple[str | None, str | None, Any]:
    """The code, message and metadata of an error, in either of its two JSON shapes."""
    fields = as_object(answer)
    fields = as_object(fields.get("error")) or fields
    code, text = fields.get("code"), fields.get("message")
    return (
        None if code is None else str(code),
        text if isinstance(text, str) else None,
        fields.get("metadata"),
    )


def present_fields(answer: Any) -> dict[str, Any]:
    return present(**as_object(answer))


def _with_counters(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    fields.update({name: counter(fields, name) for name in names if name in fields})
    return fields


def _with_expiry(token: dict[str, Any], name: str, expiry: object) -> dict[str, Any]:
    token.pop(name, None)
    if isinstance(expiry, str) and expiry.isdecimal() and len(expiry) < 20:
        expiry = int(expiry)
    if isinstance(expiry, (int, float)) and 0 < expiry < 1e18:
        token[name] = expiry
    return token
