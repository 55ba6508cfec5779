"""What a handler receives, and how what a prompt handler gives back reaches its reply."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any, Generator

from .. import chat, gateway
from .._face import Face, core_of
from .._net.scope import Scope
from ..gateway import OperationFiles
from ..wire import _assumed
from ..wire._types import JsonObject
from ._report import Report


class Call(Face[Report]):
    """One operation. Once `cancelled` is set its clients refuse to work: return soon."""

    def __init__(self, report: Report, scope: Scope) -> None:
        assert scope.stop
        self._core, self._scope = report, scope
        self.operation_id: str = report.invocation.operation_id
        self.method: str = report.invocation.method
        self.params: JsonObject = report.invocation.params
        self.cancelled: threading.Event = scope.stop

    @property
    def chat(self) -> chat.Client:
        """The chat client, bound to this operation on any thread."""
        return _Chat(self._core, self._scope)

    @property
    def gateway(self) -> gateway.Client:
        """The gateway client, bound to this operation on any thread."""
        return gateway.Client(self._core.services.transport, self._scope)

    @property
    def files(self) -> OperationFiles:
        """This operation's inputs, outputs and resources, with its grant."""
        return self.gateway.operation(self.operation_id, grant=self._core.grant)

    def progress(
        self, phase: str, current: float | None = None, total: float | None = None
    ) -> None:
        """Tell Cloud how far the work is, without waiting. A refusal is only logged."""
        self._scope.current()
        self._core.progress(_assumed.progress(phase, current, total))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.method} {self.operation_id}>"


class Prompt(Call):
    """A chat message to answer: return text, yield text and parts, or write to `reply`."""

    def __init__(self, report: Report, scope: Scope, reply: chat.Reply) -> None:
        super().__init__(report, scope)
        self.reply = reply
        self.conversation_id: str = reply.conversation_id
        self.text: str = _assumed.prompt_text(self.params)
        self.attachments: list[dict[str, Any]] = _assumed.prompt_attachments(self.params)


class _Chat(chat.Client):
    """Notes the streams that a handler opens, so that its failure can end them."""

    def __init__(self, report: Report, scope: Scope) -> None:
        services = report.services
        super().__init__(services.transport, scope, delivery_key=services.delivery_key)
        self._streams = report.streams

    def stream(self, conversation_id: str, **options: Any) -> chat.Reply:
        reply = super().stream(conversation_id, **options)
        self._streams.append(core_of(reply))
        return reply


def write_result(result: Any, reply: chat.Reply) -> None:
    if isinstance(result, str):
        core_of(reply).add_last(result)
    elif isinstance(result, Iterable) and not isinstance(result, (bytes, dict)):
        with contextlib.closing(_pieces(result)) as pieces:
            for piece in pieces:
                if isinstance(piece, dict):
                    reply.add_part(piece)  # type: ignore[arg-type]
                else:
                    reply.write("" if piece is None else piece)
    elif result is not None:
        kind = type(result).__name__
        raise TypeError(f"a prompt handler returns str or yields pieces, not {kind}")


def _pieces(result: Any) -> Generator[Any, None, None]:
    """What a handler yields, and then the text that it returns."""
    try:
        last = yield from result
    finally:
        getattr(result, "close", lambda: None)()  # a stream's own clean-up runs now
    if isinstance(last, str):
        yield last
