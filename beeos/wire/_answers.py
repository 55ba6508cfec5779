"""Published answers, checked once and brought to one spelling."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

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


# The lease, and the answers that grant, renew or refuse one.


CONTRACT_REVISION = "2026-07-14.3"
MANIFEST_DIGEST = "d5db2c5e7c78cee73e5672a3c18a8e56179b28888f6fbb660d98ec021ca9de9b"


@dataclass(frozen=True)
class Lease:
    """A snapshot of the lease. Two are equal when they are the same lease, renewed or not."""

    instance_id: str
    handler_identity: str
    runtime_epoch: str
    lease_id: str
    journal_store_id: str
    journal_generation: str
    registration_id: str = field(compare=False)
    expires_at: str = field(compare=False)
    heartbeat_interval_ms: int = field(compare=False)
    credential: str = field(compare=False, repr=False)


class Conflict(NamedTuple):
    kind: str  # "owner_reset", "roll" or "handoff"
    generation: int | None = None  # to roll to, where Cloud names one


def credential_of(answer: Any) -> str:
    credential = need(answer, "runtimeLeaseCredential", str)
    if not re.fullmatch(r"[!-~]+", credential):
        raise ProtocolError("the lease credential holds characters that a header cannot carry")
    return credential


def classify_conflict(text: str) -> Conflict:
    """Tell a registration's 409s apart. They differ only in their wording."""
    text = text.lower()
    if "journal store change requires owner reset authorization" in text:
        return Conflict("owner_reset")
    if re.search(r"registration[_ ]id intent conflict", text):
        return Conflict("roll")
    if "journal generation must advance exactly once" in text:
        for name, step in (("expected", 0), ("current", 1)):
            found = re.search(name + r"=(\d{1,20})", text)
            if found:
                return Conflict("roll", int(found[1]) + step)
        return Conflict("roll")
    return Conflict("handoff")
