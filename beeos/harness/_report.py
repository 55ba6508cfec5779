"""What Cloud is told about one operation, and in which order.

Every call is bound to the delivery's ticket, so all of them stop with its lease.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Iterator

from .. import chat
from .._net.caller import PERSISTENT, may_pass
from ..delivery._intake import Ticket
from ..errors import ApiError, BeeOSError, Cancelled, LeaseLost, NetworkError, OperationError
from ..wire import _assumed
from ..wire._answers import is_finished
from ..wire._assumed import Invocation
from ..wire._methods import CLEAR
from ..wire._types import BoundaryAction, JsonObject, Run
from ._services import Services, operation_log


class Report:
    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        invocation: Invocation,
        run: Run | None,
        known: bool,
    ) -> None:
        self._services, self._invocation = services, invocation
        self._id = invocation.operation_id
        self._delivery = services.delivery._under(ticket, ticket.lost, PERSISTENT)
        self._chat = services.chat._under(ticket, ticket.lost, PERSISTENT)
        self._seen_before = known or ticket.delivery["redelivered"]
        self._boundary_token: str | None = None
        self._boundary_open = False
        self.grant = ticket.delivery.get("executionGrant")
        self.run = run
        self.waited_in_line = False  # behind unfinished work, so no earlier process started it
        self.streams: list[chat.Reply] = []  # those that the handler opened itself
        self.reply = self._open_reply(read=False) if invocation.reply_id else None

    def check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        """A response, if Cloud shows that an earlier process ran this and it must not run again."""
        if not self._seen_before:
            return None
        history = self._delivery.history(self._id)
        if history["status"] == "expired":
            raise OperationError("COMMAND_EXPIRED", "Cloud no longer keeps this operation")
        if is_finished(history.get("snapshot")):
            return self.unknown()  # never sent: `_respond` reads the history too
        if self.reply:
            self.reply = self._open_reply(read=True)
            ending = self.reply._ending
            if ending and ending.state != "failed":
                return _assumed.prompt_response(self._id, ending)
            if ending or (self.reply.text and not idempotent):
                return self.unknown()
        return None

    def open(self) -> JsonObject | None:
        """Announce the work. Gives a response if the operation turns out to be over."""
        if self.reply:
            self._start_run(self.reply)
        if self.note(_assumed.STARTED, _assumed.started(self._services.clock.now())):
            self._seen_before = True
            return self.unknown()
        return None

    def note(self, type: str, payload: JsonObject) -> bool:
        """Append a bookkeeping message. True if Cloud shows the operation as finished."""
        with self._optional(type, even_transient=True):
            try:
                receipt = self._delivery.append(self._id, type, payload, grant=self.grant)
                return receipt["outcome"] == "reconciled"
            except ApiError as error:
                if error.status in (409, 410) and self._finished():
                    return True
                raise
        return False

    def before_clear(self) -> None:
        if self._seen_before:
            with self._optional("history-boundary/reconcile"):
                self._boundary("reconcile")
        self._boundary_open = True
        token = self._boundary("prepare").get("boundaryToken")
        self._boundary_token = token if isinstance(token, str) else None
        self._boundary("resetting")

    def after_clear(self) -> None:
        self._boundary("reset_done")
        self._boundary("commit")
        self._boundary_open = False

    def close(self, verdict: JsonObject, *, recovering: bool, last_try: bool) -> ApiError | None:
        """End the reply, the run and the operation. Gives Cloud's refusal of the response."""
        succeeded = verdict["response"]["outcome"] == "succeeded"
        for stream in () if succeeded else list(self.streams):
            with self._optional("ending a stream", even_transient=True):
                stream._client = self._chat  # the handler's own refuses to work by now
                stream._seal(_assumed.ending_for(verdict["response"]))
                stream._deliver()
        if self.reply:
            with self._optional("ending the reply", even_transient=last_try):
                if recovering:
                    self.reply = self._open_reply(read=True)
                    self.reply._restore(verdict["reply"])
                self.reply._deliver()
            if succeeded and self.reply._ending == _assumed.FAILED:  # Cloud refused its content
                verdict["response"] = _assumed.prompt_response(self._id, _assumed.FAILED)
            with self._optional("runs/finish", even_transient=last_try):
                self._finish_run(self.reply)
        if self._invocation.method == CLEAR and self._invocation.conversation_id:
            left_open = recovering or (self._seen_before and not self._boundary_token)
            with self._optional("ending the history boundary", even_transient=last_try):
                if self._boundary_open and self._boundary_token:
                    self._boundary("abort")
                elif self._boundary_open or left_open:
                    self._boundary("reconcile")
        try:
            self._respond(verdict["response"])
        except ApiError as error:
            if error.status == 413:
                message = "the result is larger than Cloud accepts"
                operation_log(self._id).error("%s (%s)", message, error)
                self._respond(_assumed.failure(self._id, "RUNTIME_EXECUTION_FAILED", message))
            elif error.status in _assumed.RESPONSE_REFUSED:
                return error
            else:
                raise
        return None

    def unknown(self) -> JsonObject:
        message = "the run was cut short, and may or may not have had its effects"
        return _assumed.failure(self._id, "OUTCOME_UNKNOWN", message)

    def _open_reply(self, *, read: bool) -> chat.Reply:
        ids = str(self._invocation.conversation_id), str(self._invocation.reply_id)
        row = None
        if read:
            with self._optional("reading the reply"):
                row = self._chat._row(*ids)
        return chat.Reply(self._chat, *ids, row)

    def _start_run(self, reply: chat.Reply) -> None:
        with self._optional("runs/start"):
            try:
                self.run = reply._run = self._chat.start_run(_assumed.run_of(self._invocation))
            except ApiError as error:
                if error.status not in _assumed.RUN_FORBIDDEN:
                    raise
                operation_log(self._id).warning("Cloud does not let this prompt run: %s", error)
                code = _assumed.refusal_code(error)
                raise OperationError(code, "Cloud refused to start the run") from None

    def _finish_run(self, reply: chat.Reply) -> None:
        ours = reply._run is not None  # registered by this run, not found in the journal
        could_start = self._seen_before and not (self._invocation.fault or self.waited_in_line)
        if self.run is None and could_start:
            # An earlier process may have registered the run and died before it could note that.
            with contextlib.suppress(OperationError):
                self._start_run(reply)
        if self.run and reply._ending:
            state: Any = _assumed.run_state(reply._ending)
            self._chat.finish_run(self.run, state, source="runtime" if ours else "recovery")

    def _respond(self, response: JsonObject) -> None:
        def attempt() -> None:
            if self._seen_before and self._finished():
                return
            self._seen_before = True
            receipt = self._delivery.append(self._id, _assumed.RESPONSE, response, grant=self.grant)
            if receipt["outcome"] == "outcome_unknown":
                raise NetworkError("the final response was not confirmed", transient=True)

        self._delivery._persist(attempt)

    def _finished(self) -> bool:
        return is_finished(self._delivery.history(self._id).get("snapshot"))

    def _boundary(self, action: BoundaryAction) -> JsonObject:
        body = _assumed.boundary_body(self._invocation, self._boundary_token)
        return self._chat.history_boundary(str(self._invocation.conversation_id), action, body)

    @contextlib.contextmanager
    def _optional(self, step: str, *, even_transient: bool = False) -> Iterator[None]:
        """A step whose refusal must not cost the user the reply. Each kind is logged once."""
        try:
            yield
        except (LeaseLost, Cancelled, OperationError):
            raise
        except BeeOSError as error:
            if may_pass(error) and not even_transient:
                raise
            level = logging.WARNING if self._services.is_news(step, error.status) else logging.DEBUG
            operation_log(self._id).log(level, "going on although %s failed: %s", step, error)
