"""A request from another agent, which comes as a message row and has no reply opened for it."""

from __future__ import annotations

from typing import Callable

from .._net.caller import Caller
from ..wire import _turns
from ..wire._json import as_object
from ..wire._types import JsonObject, Message
from ._turn import Turn


class Request(Turn):
    """`chat.Client.request` makes these. `content` has what else the sender added."""

    def __init__(
        self, row: Message, caller: Caller, send: Callable[[str, JsonObject], Message | None]
    ) -> None:
        super().__init__(row, caller)
        self._send = send
        self.id: str = row["id"]
        self.conversation_id: str = _turns.conversation_of(row)
        self.sender: str = row.get("sender", "")
        self.content: JsonObject = as_object(row.get("content"))

    def answer(self, text: str) -> Message | None:
        """Send the answer, and wait for Cloud. Gives None if the request has one by now."""
        return self._send("agent_reply", {"text": text})

    def fail(self, error: str) -> Message | None:
        """As `answer`, but tells the sender that no answer will come."""
        return self._send("agent_reply_error", {"error": error})
