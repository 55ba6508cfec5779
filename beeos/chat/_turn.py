"""One turn of a conversation."""

from __future__ import annotations

from .._net.caller import Caller
from ..wire import _turns
from ..wire._types import JsonObject, Message
from ._attachment import Attachment


class Turn:
    """What the user or the agent said. `role` is "user" or "assistant"."""

    def __init__(self, row: Message, caller: Caller) -> None:
        self.role: str = _turns.role(row) or "user"
        self.text: str = _turns.text(row)
        self.parts: list[JsonObject] = _turns.parts(row)
        self.attachments = [Attachment(file, caller) for file in _turns.files(row)]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.role} {self.text[:40]!r}>"
