"""Conversations and their messages."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field
from typing import Any, Callable

from ._core import Json, Refusal, Request, World, dumps, found, leased, new_id, route

_ENDINGS = ("completed", "failed", "refused", "cancelled")
_REASONS = "end_turn max_tokens tool_use user_stop timeout error refused content_filter"


@dataclass
class Message:
    fields: Json
    body: bytearray = field(default_factory=bytearray)
    patches: list[Json] = field(default_factory=list)  # each with its `epoch` and time, `at`
    keys: set[str] = field(default_factory=set)

    @property
    def row(self) -> Json:
        return {**self.fields, "body": self.body.decode()}


@dataclass
class Conversation:
    fields: Json
    messages: dict[str, Message] = field(default_factory=dict)
    offset: int = 0
    boundary_offset: int = 0
    clear: Json | None = None  # the history clear in progress
    run: Json | None = None  # the registered run

    @property
    def generation(self) -> str:
        return str(self.fields["history_generation"])

    def start_afresh(self) -> None:
        self.fields["history_generation"] += 1
        self.boundary_offset = self.offset


class Chat:
    def __init__(self, world: World, newest_first: bool, latest_offset_per_page: bool) -> None:
        self._world, self.newest_first = world, newest_first
        self._latest_offset_per_page = latest_offset_per_page
        self.conversations: dict[str, Conversation] = {}
        self._sessions: dict[str, str] = {}
        self.on_created: Callable[[Json], object] = lambda row: None

    def conversation(self, conversation_id: str) -> Conversation:
        conversation: Conversation = found(self.conversations, conversation_id, "conversation")
        return conversation

    def open(self, conversation_id: str, participants: list[str] | None = None) -> Conversation:
        fields = {
            "id": conversation_id,
            "participants": participants or ["user", self._world.instance_id],
            "metadata": {},
            "metadata_version": 1,
            "history_generation": 0,
            "state": "open",
            "created_at": self._world.stamp(),
        }
        return self.conversations.setdefault(conversation_id, Conversation(fields))

    def add(
        self,
        conversation: Conversation,
        message_id: str,
        sender: str,
        given: Json,
        *,
        announce: bool = True,
    ) -> Message:
        conversation.offset += 1
        fields = {
            "id": message_id,
            "conversation_id": conversation.fields["id"],
            "sender": sender,
            "state": "completed",
            "created_at": self._world.stamp(),
            "offset": conversation.offset,
            "history_generation": conversation.generation,
        }
        conversation.messages[message_id] = message = Message({**fields, **given})
        content = given.get("content")
        text = content.get("text") if isinstance(content, dict) else content
        message.body += text.encode(errors="replace") if isinstance(text, str) else b""
        if announce and sender != self._world.instance_id:
            self.on_created(message.row)
        return message

    def ask(
        self, text: str, sender: str, agent_id: str | None, channel_id: str | None = None
    ) -> Json:
        """Another agent's request, in a channel of its own unless one is named."""
        channel = self.open(channel_id or new_id(), [sender, self._world.instance_id])
        content = {"message": text, "channel_id": channel.fields["id"]}
        metadata = {"protocol": "a2a", **({"target_agent_id": agent_id} if agent_id else {})}
        given = {"type": "agent_request", "content": {**content, "metadata": metadata}}
        return self.add(channel, new_id(), sender, given).row

    def answers(self, row: Json) -> list[Json]:
        messages = self.conversations[row["conversation_id"]].messages.values()
        replies = [each.row for each in messages if each.fields.get("reply_to") == row["id"]]
        return [each for each in replies if each["type"] != "chat_cancel"]

    @leased("runtimeConversationSync", "POST /conversations")
    def sync(self, request: Request) -> Json:
        body = request.fields(
            optional="runtimeSessionKey title",
            schemaVersion=int,
            operationId=str,
            runtimeSessionId=str,
        )
        fields = self.open(self._sessions.setdefault(body["runtimeSessionId"], new_id())).fields
        if body.get("title", fields.get("title")) != fields.get("title"):
            fields.update(title=body["title"], metadata_version=fields["metadata_version"] + 1)
        return fields

    @leased("runtimeConversationMessagesList", "GET /conversations/*/messages")
    @route("conversationMessagesList", "GET /api/v2/conversations/*/messages", "message", "lease")
    def history(self, request: Request, conversation_id: str) -> Json:
        conversation = self.conversation(conversation_id)
        cursor, limit = request.query.get("cursor", "0"), request.query.get("limit", "50")
        if not (cursor.isdecimal() and limit.isdecimal() and 1 <= int(limit) <= 100):
            raise Refusal(400, "invalid_argument", "bad cursor or limit")
        after, before = conversation.boundary_offset, conversation.offset + 1
        if self.newest_first:
            before = int(cursor) or before
        else:
            after = max(after, int(cursor))
        rest = [m for m in conversation.messages.values() if after < m.fields["offset"] < before]
        rest = rest[::-1] if self.newest_first else rest
        page, more = [each.row for each in rest[: int(limit)]], len(rest) > int(limit)
        page_end = max((row["offset"] for row in page), default=0)
        return {
            "messages": page,
            "has_more": more,
            **({"next_cursor": str(page[-1]["offset"])} if more else {}),
            "latest_offset": page_end if self._latest_offset_per_page else conversation.offset,
            "history_generation": conversation.generation,
            "history_boundary_offset": str(conversation.boundary_offset),
        }

    @leased("runtimeConversationMessageCreate", "POST /conversations/*/messages")
    @route("conversationMessageSend", "POST /api/v2/conversations/*/messages", "message", "lease")
    def create(self, request: Request, conversation_id: str) -> Json:
        extra = "sender" if request.operation == "conversationMessageSend" else "state"
        body = request.fields(optional=f"reply_to {extra}", type=str, content=object)
        conversation = self._writable(conversation_id)
        message_id = request.headers.get("idempotency-key") or new_id()
        if message_id in conversation.messages:
            return {**conversation.messages[message_id].row, "idempotent": True}
        message = self.add(conversation, message_id, self._world.instance_id, body)
        message.fields["runtime_epoch"] = request.lease.epoch
        return message.row

    @leased("runtimeConversationMessageGet", "GET /conversations/*/messages/*")
    def get(self, request: Request, conversation_id: str, message_id: str) -> Json:
        message: Message = found(self.conversation(conversation_id).messages, message_id, "message")
        return message.row

    @leased("runtimeConversationMessagePatch", "PATCH /conversations/*/messages/*")
    def patch(self, request: Request, conversation_id: str, message_id: str) -> Json:
        patch = request.fields(optional="body body_append body_from parts state stop_reason")
        conversation, key = self._writable(conversation_id), request.headers.get("idempotency-key")
        message: Message = found(conversation.messages, message_id, "message")
        ending = patch.get("state", "streaming") != "streaming"
        if not key or not _well_formed(patch, ending):
            raise Refusal(400, "invalid_argument", "a malformed patch, or no Idempotency-Key")
        if key not in message.keys:
            if message.fields["state"] != "streaming":
                raise Refusal(410, "message_terminal", "the message has ended")
            if conversation.clear and not ending:
                raise Refusal(
                    409, "history_clear_in_progress", metadata=conversation.clear["proof"]
                )
            if patch.get("body_from", len(message.body)) != len(message.body):
                raise Refusal(409, "append_offset_mismatch", f"the offset is {len(message.body)}")
            try:
                text = str(patch.get("body", patch.get("body_append", ""))).encode()
            except UnicodeEncodeError:
                raise Refusal(400, "invalid_argument", "the text is not Unicode") from None
            message.body[0 if "body" in patch else len(message.body) :] = text
            kept = {name: value for name, value in patch.items() if not name.startswith("body")}
            message.fields.update(json.loads(dumps(kept), object_pairs_hook=_as_jsonb))
            message.fields["updated_at"] = self._world.stamp()
            message.patches.append({**patch, "epoch": request.lease.epoch, "at": time.monotonic()})
            message.keys.add(key)
        return {"id": message_id, "state": message.fields["state"]}

    def _writable(self, conversation_id: str) -> Conversation:
        conversation = self.conversation(conversation_id)
        if conversation.fields["state"] != "open":
            raise Refusal(410, "conversation_closed", "the conversation is closed")
        return conversation


def _as_jsonb(members: list[tuple[str, Any]]) -> Json:
    """Cloud's database keeps an object's keys in an order of its own."""
    return dict(sorted(members, key=lambda member: (len(member[0]), member[0])))


def _well_formed(patch: Json, ending: bool) -> bool:
    kinds = {"body": str, "body_append": str, "body_from": int, "parts": list}
    appending = "body_append" in patch
    return (
        all(isinstance(value, kinds.get(name, str)) for name, value in patch.items())
        and appending == ("body_from" in patch)
        and not (appending and (ending or "body" in patch))
        and (
            not ending
            or (patch["state"] in _ENDINGS and patch.get("stop_reason") in _REASONS.split())
        )
    )
