"""What a handler receives, and how what a prompt handler gives back reaches its reply."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any, Callable, Generator, TypeVar

from .. import chat, gateway
from .._callbacks import blocking
from .._face import Face, core_of
from .._net.caller import Caller
from .._net.scope import Scope
from .._threads import call_each
from ..chat import Attachment, Turn
from ..errors import ConfigError
from ..gateway import OperationFiles
from ..wire import _assumed
from ..wire._types import JsonObject
from ._report import Report

_OnCancel = TypeVar("_OnCancel", bound=Callable[[], object])


class Call(Face[Report]):
    """One operation. Once `cancelled` is set its clients refuse to work: return soon."""

    def __init__(self, report: Report, scope: Scope) -> None:
        assert scope.stop
        self._core, self._scope, self._stop = report, scope, scope.stop
        self.operation_id: str = report.invocation.operation_id
        self.method: str = report.invocation.method
        self.params: JsonObject = report.invocation.params
        self.conversation_id: str | None = report.invocation.conversation_id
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

    def on_cancel(self, callback: _OnCancel) -> _OnCancel:
        """Call `callback()` once when `cancelled` is set, on a thread of its own.

        If it is set already, the callback runs here and now. Use it to end a call that is stalled.
        """
        unclaimed = threading.Lock()  # whoever takes it runs the callback

        def post() -> None:
            if unclaimed.acquire(blocking=False):
                self._core.services.on_cancel.submit(callback)

        blocking(callback)
        self._stop.watchers.add(post)
        if self._stop.is_set() and unclaimed.acquire(blocking=False):
            call_each([callback])
        return callback

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.method} {self.operation_id}>"


class Prompt(Call):
    """A chat message to answer: return text, yield text and parts, or write to `reply`."""

    def __init__(self, report: Report, scope: Scope, reply: chat.Reply) -> None:
        super().__init__(report, scope)
        self.reply = reply
        self.conversation_id: str = reply.conversation_id
        self.text: str = _assumed.prompt_text(self.params)
        self.model: str | None = _assumed.prompt_model(self.params)  # None for the default
        self._patient = Scope(scope.leases, scope.stop, report.retry, wary=True)
        self._caller = Caller(core_of(report.services.transport), self._patient)
        files = _assumed.prompt_attachments(self.params)
        self.attachments: list[Attachment] = [Attachment(file, self._caller) for file in files]

    def history(self, limit: int = 20) -> list[Turn]:
        """The last `limit` turns before this prompt, oldest first. It waits for Cloud."""
        if not (isinstance(limit, int) and limit >= 0):
            raise ConfigError("limit is a whole number of turns, 0 or more")
        services, own_id = self._core.services, self.params["taskRequestMessageId"]
        client = chat.Client(services.transport, self._patient)
        past = services.history.before(
            lambda cursor: client.history(self.conversation_id, cursor=cursor, limit=100),
            self.conversation_id,
            own_id,
            limit,
        )
        return [Turn(row, self._caller) for row in past.turns]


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
