"""What a handler receives."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from .. import chat, gateway
from ..gateway import OperationFiles
from ..wire import _assumed
from ..wire._types import JsonObject

if TYPE_CHECKING:
    from ._run import Run


class Call:
    """One operation. Once `cancelled` is set its clients refuse to work: return soon."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.operation_id: str = run.invocation.operation_id
        self.method: str = run.invocation.method
        self.params: JsonObject = run.invocation.params
        self.cancelled: threading.Event = run.cancelled

    @property
    def chat(self) -> chat.Client:
        client = self._run.services.chat._under(self._run, self.cancelled)
        client._on_stream = self._run.report.streams.append
        return client

    @property
    def gateway(self) -> gateway.Client:
        return self._run.services.gateway._under(self._run, self.cancelled)

    @property
    def files(self) -> OperationFiles:
        """This operation's inputs, outputs and resources, with its grant."""
        return self.gateway.operation(self.operation_id, grant=self._run.report.grant)

    def progress(
        self, phase: str, current: float | None = None, total: float | None = None
    ) -> None:
        """Tell Cloud how far the work is. If Cloud does not take it, that is only logged."""
        self._run.current()
        self._run.report.note(_assumed.PROGRESS, _assumed.progress(phase, current, total))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.method} {self.operation_id}>"


class Prompt(Call):
    """A chat message to answer: return text, yield text and parts, or write to `reply`."""

    def __init__(self, run: Run, reply: chat.Reply) -> None:
        super().__init__(run)
        self.reply = reply
        self.conversation_id: str = reply.conversation_id
        self.text: str = _assumed.prompt_text(self.params)
        self.attachments: list[dict[str, Any]] = _assumed.prompt_attachments(self.params)
