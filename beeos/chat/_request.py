"""A request from another agent, which comes as a message row and has no reply opened for it."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Callable

from .._net.caller import Caller
from .._net.transport import Transport
from ..wire import _turns
from ..wire._json import as_object
from ..wire._methods import REQUEST
from ..wire._types import CancelReason, JsonObject, Message
from ._agent import Agent
from ._turn import Turn

if TYPE_CHECKING:
    from ..gateway import Client as GatewayClient


class Request(Turn):
    """What an `on_request` handler gets. `content` has what else the sender added."""

    def __init__(
        self,
        row: Message,
        transport: Transport,
        caller: Caller,
        send: Callable[[str, JsonObject], Message | None],
    ) -> None:
        super().__init__(row, caller)
        self._transport, self._scope, self._send = transport, caller.scope, send
        self.id: str = row["id"]
        self.conversation_id: str = _turns.conversation_of(row)
        self.sender: str = row.get("sender", "")
        self.content: JsonObject = as_object(row.get("content"))
        self.has_failed = False  # its answer is a failure
        # What a wrapper from `harness.around` may read of any call.
        self.operation_id, self.method = self.id, REQUEST
        self.deadline: float | None = None
        self.cancel_reason: CancelReason | None = None
        self.agent = Agent(_turns.agent_id(row), caller)
        self.cancelled: threading.Event = caller.scope.stop or threading.Event()

    @property
    def gateway(self) -> GatewayClient:
        """The gateway client, whose calls end when `cancelled` is set."""
        from .. import gateway

        return gateway.Client(self._transport, self._scope)

    def answer(self, text: str) -> Message | None:
        """Send the answer, and wait for Cloud. Gives None if the request has one by now."""
        return self._send("agent_reply", {"text": text})

    def fail(self, error: str) -> Message | None:
        """As `answer`, but tells the sender that no answer will come."""
        row = self._send("agent_reply_error", {"error": error})
        self.has_failed |= row is not None
        return row
