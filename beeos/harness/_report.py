"""What Cloud is told about one operation, and in which order.

Every call is bound to the delivery's ticket, so all of them stop with its lease.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Iterator

from .. import chat, delivery
from .._face import core_of
from .._net.caller import may_pass
from .._net.scope import PERSISTENT, Scope
from ..chat._stream import Stream, read_row
from ..delivery._intake import Ticket
from ..errors import ApiError, BeeOSError, Cancelled, LeaseLost, NetworkError, OperationError
from ..journal import Entry
from ..wire import _assumed
from ..wire._answers import is_finished
from ..wire._assumed import Invocation
from ..wire._methods import CLEAR
from ..wire._types import BoundaryAction, JsonObject, Run
from ._services import Services, operation_log


class Report:
    """One that `waited_in_line` came behind unfinished work, so no earlier process started it."""

    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        invocation: Invocation,
        entry: Entry | None,
        waited_in_line: bool,
    ) -> None:
        self.services, self.invocation, self._id = services, invocation, invocation.operation_id
        scope = Scope(ticket, ticket.lost, PERSISTENT)
        self._delivery = delivery.Client(services.transport, scope)
        self._chat = chat.Client(services.transport, scope)
        self._seen_before = entry is not None or ticket.delivery["redelivered"]
        # An earlier try may have registered the run, and ended before it could note that.
        self._maybe_registered = self._seen_before and not (invocation.fault or waited_in_line)
        self._run_is_ours = False  # registered under this lease, not found in the journal
        self._boundary_token: str | None = None
        self._boundary_open = False
        self.grant = ticket.delivery.get("executionGrant")
        self.run: Run | None = entry and entry.run
        self.streams: list[Stream] = []  # those that the handler opened itself
        self._reply_ids = str(invocation.conversation_id), str(invocation.reply_id)
        self.reply = chat.Reply(self._chat, *self._reply_ids, None) if invocation.reply_id else None

    def check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        """A response, if Cloud shows that an earlier process ran this and it must not run again."""
        if not self._seen_before:
            return None
        history = self._delivery.history(self._id)
        if history["status"] == "expired":
            raise OperationError("COMMAND_EXPIRED", "Cloud no longer keeps this operation")
        if is_finished(history.get("snapshot")):
            return _assumed.unknown(self._id)  # never sent: `_respond` reads the history too
        if self.reply:
            self.reply = self._read_reply(self._reply_ids)
            ending = core_of(self.reply).ending
            if ending and ending.state != "failed":
                return _assumed.prompt_response(self._id, ending)
            if ending or (self.reply.text and not idempotent):
                return _assumed.unknown(self._id)
        return None

    def open(self) -> JsonObject | None:
        """Announce the work. Gives a response if the operation turns out to be over."""
        if self.reply:
            self._start_run()
            if self.run:
                core_of(self.reply).belongs_to(self.run)
        if self.note(_assumed.STARTED, _assumed.started(core_of(self._chat).http.clock.now())):
            self._seen_before = True
            return _assumed.unknown(self._id)
        if self.invocation.method == CLEAR:
            if self._seen_before:
                with self._optional("history-boundary/reconcile"):
                    self._boundary("reconcile")
            self._boundary_open = True
            self._clear_steps("prepare", "resetting")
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

    def verdict(self, response: JsonObject) -> JsonObject:
        """All that is needed to report this outcome, from this process or the next."""
        if self._boundary_open and response["outcome"] == "succeeded":
            try:
                self._clear_steps("reset_done", "commit")
                self._boundary_open = False
            except OperationError as error:
                response = _assumed.failure(self._id, str(error.code), str(error))
        if self.reply is None:
            return {"response": response}
        core_of(self.reply).seal(_assumed.ending_for(response))
        return {"response": response, "reply": core_of(self.reply).snapshot()}

    def close(self, verdict: JsonObject, *, recovering: bool, last_try: bool) -> ApiError | None:
        """End the reply, the run and the operation. Gives Cloud's refusal of the response."""
        succeeded = verdict["response"]["outcome"] == "succeeded"
        for stream in () if succeeded else list(self.streams):
            with self._optional("ending a stream", even_transient=True):
                stream.seal(_assumed.ending_for(verdict["response"]))
                if not stream.ended:  # the handler's own client refuses to work by now
                    self._take_over(stream.ids, stream.snapshot()).deliver()
        if self.reply:
            stream = core_of(self.reply)
            with self._optional("ending the reply", even_transient=last_try):
                if recovering:
                    stream = self._take_over(stream.ids, verdict["reply"])
                stream.deliver()
            if succeeded and stream.ending == _assumed.FAILED:  # Cloud refused its content
                verdict["response"] = _assumed.prompt_response(self._id, _assumed.FAILED)
            with self._optional("runs/finish", even_transient=last_try):
                self._finish_run(stream.ending or _assumed.FAILED)
        if self.invocation.method == CLEAR and self.invocation.conversation_id:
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

    def _read_reply(self, ids: tuple[str, str]) -> chat.Reply:
        row = None
        with self._optional("reading the reply"):
            row = read_row(core_of(self._chat), *ids)
        return chat.Reply(self._chat, *ids, row)

    def _take_over(self, ids: tuple[str, str], snapshot: JsonObject) -> Stream:
        stream = core_of(self._read_reply(ids))
        stream.restore(snapshot)
        return stream

    def _start_run(self) -> None:
        self._maybe_registered = True
        with self._optional("runs/start"):
            try:
                self.run = self._chat.start_run(_assumed.run_of(self.invocation))
                self._run_is_ours = True
            except ApiError as error:
                self._maybe_registered = may_pass(error)
                if error.status not in _assumed.RUN_FORBIDDEN:
                    raise
                operation_log(self._id).warning("Cloud does not let this prompt run: %s", error)
                code = _assumed.refusal_code(error)
                raise OperationError(code, "Cloud refused to start the run") from None

    def _finish_run(self, ending: _assumed.Ending) -> None:
        source: Any = "runtime" if self._run_is_ours else "recovery"
        if self.run is None and self._maybe_registered:
            with contextlib.suppress(OperationError):
                self._start_run()
        if self.run:
            state: Any = _assumed.run_state(ending)
            self._chat.finish_run(self.run, state, source=source)

    def _respond(self, response: JsonObject) -> None:
        def attempt() -> None:
            if self._seen_before and self._finished():
                return
            self._seen_before = True
            receipt = self._delivery.append(self._id, _assumed.RESPONSE, response, grant=self.grant)
            if receipt["outcome"] == "outcome_unknown":
                raise NetworkError("the final response was not confirmed", transient=True)

        core_of(self._delivery).persist(attempt)

    def _finished(self) -> bool:
        return is_finished(self._delivery.history(self._id).get("snapshot"))

    def _clear_steps(self, *actions: BoundaryAction) -> None:
        for action in actions:
            try:
                token = self._boundary(action).get("boundaryToken")
            except ApiError as error:
                if may_pass(error):
                    raise
                operation_log(self._id).error("Cloud refused the clear: %s", error)
                raise OperationError(
                    "RUNTIME_EXECUTION_FAILED", "Cloud refused the clear"
                ) from None
            if action == "prepare" and isinstance(token, str):
                self._boundary_token = token

    def _boundary(self, action: BoundaryAction) -> JsonObject:
        body = _assumed.boundary_body(self.invocation, self._boundary_token)
        return self._chat.history_boundary(str(self.invocation.conversation_id), action, body)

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
            known = self.services.failed_steps
            level = logging.DEBUG if (step, error.status) in known else logging.WARNING
            known.add((step, error.status))
            operation_log(self._id).log(level, "going on although %s failed: %s", step, error)
