"""The history boundary that surrounds the handler of a `session/clear`.

It is prepared before the handler, and committed or aborted after it. One that an earlier process
may have left open is reconciled. Only the thread that starts or reports the operation comes here,
so there is no lock.
"""

from __future__ import annotations

import enum
from functools import partial

from .._net.caller import is_temporary
from ..errors import ApiError, OperationError
from ..wire import _assumed
from ..wire._types import BoundaryAction, JsonObject
from ._link import Link


class Stage(enum.Enum):
    UNTOUCHED = "this delivery has not asked for a boundary"
    OPEN = "it has, and Cloud may be holding the conversation for it"
    COMMITTED = "the conversation is cleared"


class Boundary:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._stage = Stage.UNTOUCHED
        self._token: str | None = None  # once Cloud has answered `prepare`

    def open(self) -> None:
        """Raises OperationError if Cloud refuses."""
        if self._link.seen_before:
            with self._link.optional("history-boundary/reconcile"):
                self._send("reconcile")
        self._stage = Stage.OPEN
        token = self._require("prepare").get("boundaryToken")
        self._token = token if isinstance(token, str) else None
        self._require("resetting")

    def commit(self) -> None:
        """Raises OperationError if Cloud refuses."""
        if self._stage is Stage.OPEN:
            self._require("reset_done")
            self._require("commit")
            self._stage = Stage.COMMITTED

    def close(self, *, recovering: bool, last_try: bool) -> None:
        """Leave no boundary open, whether this delivery's or an earlier one's."""
        earlier_may_be_open = recovering or (self._link.seen_before and not self._token)
        with self._link.optional("ending the history boundary", even_temporary=last_try):
            if self._stage is Stage.OPEN and self._token:
                self._send("abort")
            elif self._stage is Stage.OPEN or earlier_may_be_open:
                self._send("reconcile")

    def _require(self, action: BoundaryAction) -> JsonObject:
        try:
            return self._send(action)
        except ApiError as error:
            if is_temporary(error):
                raise
            self._link.log.error("Cloud refused the clear: %s", error)
            raise OperationError("RUNTIME_EXECUTION_FAILED", "Cloud refused the clear") from None

    def _send(self, action: BoundaryAction) -> JsonObject:
        link = self._link
        body = _assumed.boundary_body(link.invocation, self._token)
        conversation_id = str(link.invocation.conversation_id)
        return link.persist(partial(link.chat.history_boundary, conversation_id, action, body))
