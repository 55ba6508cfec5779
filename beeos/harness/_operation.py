"""One operation, top to bottom: start it, run its handler, report its outcome, acknowledge.

A worker does all of that, unless another thread interrupts; `_state` says who wins. The journal
has the last word, so two deliveries of one operation can never report different verdicts.
"""

from __future__ import annotations

import threading
from typing import Any, Callable

from .._callbacks import check_result
from .._face import core_of
from .._net.scope import Scope, fenced
from .._threads import Stop
from ..delivery._intake import Ticket
from ..errors import BeeOSError, Cancelled, LeaseLost, OperationError, ReplyClosed, StateError
from ..journal import Entry
from ..wire import _assumed
from ..wire._assumed import Invocation
from ..wire._json import decode_batch, encode
from ..wire._lease import Lease
from ..wire._types import JsonObject
from ._call import Call, Prompt, write_result
from ._report import Report
from ._services import Handler, Services, operation_log
from ._state import NEXT, Event, Phase

MAX_TRIES = 8


class Operation:
    """`on_end(operation, outcome)` is called once; with None if the delivery must come back."""

    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        invocation: Invocation,
        entry: Entry | None,
        on_end: Callable[[Operation, str | None], None],
        *,
        waited_in_line: bool,
    ) -> None:
        self.ticket, self.invocation, self.id = ticket, invocation, invocation.operation_id
        self.last_try = (entry.tries if entry else 0) + 1 >= MAX_TRIES
        self._services, self._on_end, self._log = services, on_end, operation_log(self.id)
        self._report = Report(services, ticket, invocation, entry, waited_in_line)
        self._cancelled = Stop()
        self._lock = threading.Lock()  # guards all below
        self.phase = Phase.WAITING
        self.unstarted = True  # its handler is still to run, here or at its next delivery
        self._response: JsonObject = {}  # the first one that is decided
        self._recovering = False  # an earlier delivery began it

    # What other threads may do to it

    def interrupt(self, response: JsonObject, *, recovering: bool = False) -> bool:
        """Decide the outcome without the handler. False if it is already decided."""
        phase = self._move(Event.INTERRUPT, response, recovering)
        if phase:
            self._block_handler(response)
        if phase is Phase.REPORTING:
            self._services.background.submit(self._settle)
        return phase is not None

    def fail(self, code: str, message: str) -> bool:
        return self.interrupt(_assumed.failure(self.id, code, message))

    def release(self, event: Event = Event.RELEASE) -> None:
        """Leave the operation to its next delivery, if the event does that in this phase."""
        phase = self._move(event)
        if phase is Phase.RETURNED:
            if not self._response:
                self._block_handler(_assumed.unknown(self.id))
            self._on_end(self, None)
        elif phase is Phase.REPORTING:
            self._settle()

    def current(self) -> Lease:
        """The lease for the handler's own writes."""
        lease = self.ticket.current()
        if self._cancelled.is_set():
            raise Cancelled("the operation is cancelled")
        return lease

    # The worker's path

    def work(self, handler: Handler) -> None:
        if not self._move(Event.TAKE):
            return
        try:
            response, recovering = self._start(handler)
        except Exception as error:
            if self.phase is Phase.ABORTING or self._may_come_back(error):
                self.release(Event.POSTPONE)
                return
            message = "the operation could not be started"
            response = _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", message)
            recovering = False
        phase = self._move(Event.FINISH if response else Event.BEGIN, response, recovering)
        if phase is Phase.RUNNING:
            response = self._run(handler)
            try:
                self.ticket.current()
            except LeaseLost:  # which may be what ended the handler
                self.release()
            phase = self._move(Event.FINISH, response)
        if phase is Phase.REPORTING:
            self._settle()

    def _start(self, handler: Handler) -> tuple[JsonObject | None, bool]:
        """No response if the handler may run. Else the response, and whether this is recovery."""
        self.ticket.current()
        try:
            response = self._report.check_earlier_work(handler.idempotent)
            response = response or self._report.open(self._cancelled)
        except OperationError as error:
            response = _assumed.failure(self.id, str(error.code), str(error))
        if response or self.phase is not Phase.STARTING:
            return response, False
        method, run = self.invocation.method, self._report.run
        if self._services.journal.begin(self.id, method, run, again=handler.idempotent):
            return None, False
        return _assumed.unknown(self.id), True

    def _run(self, handler: Handler) -> JsonObject:
        try:
            with fenced(core_of(self._services.transport), self.ticket, self):
                self.current()
                return self._answer(handler) if self._report.reply else self._call(handler)
        except OperationError as error:
            return _assumed.failure(self.id, str(error.code), str(error))
        except BaseException as error:  # sys.exit() in a handler fails only its operation
            stopped = self.phase is not Phase.RUNNING or self.ticket.lost.is_set()
            if not (stopped or isinstance(error, LeaseLost)):
                self._log.exception("the %s handler failed", self.invocation.method)
            return _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", "the handler failed")

    def _call(self, handler: Handler) -> JsonObject:
        result = handler.function(Call(self._report, Scope(self, self._cancelled)))
        result = _assumed.result_of(self.invocation.method, check_result(result), True)
        # Copied through JSON inside its envelope: what cannot be sent fails here, not later.
        envelope = decode_batch(encode({"payload": _assumed.success(result)}), exact=True)
        response: JsonObject = envelope["payload"]
        return response

    def _answer(self, handler: Handler) -> JsonObject:
        reply, ending = self._report.reply, _assumed.COMPLETED
        assert reply
        stream = core_of(reply)
        if reply.text:  # from an earlier run of this idempotent handler
            reply.set_body("")
        try:
            result = handler.function(Prompt(self._report, Scope(self, self._cancelled), reply))
            write_result(check_result(result), reply)
        except ReplyClosed:
            if not (stream.ending or stream.ended):
                raise
            ending = _assumed.CANCELLED
        ending = stream.ending or ending
        if stream.shows_nothing and ending.state in ("completed", "refused"):
            self._log.warning("the reply is empty: its handler ended with nothing to show")
        return _assumed.prompt_response(self.id, ending)

    def _settle(self) -> None:
        """Journal the verdict, tell Cloud, and acknowledge."""
        journal, report, method = self._services.journal, self._report, self.invocation.method
        try:
            verdict = report.verdict(self._response)
            standing = self._record(journal.finish, method, report.run, verdict) or verdict
            recovering = self._recovering or standing is not verdict
            refusal = report.close(standing, recovering=recovering, last_try=self.last_try)
        except Exception as error:
            if self._may_come_back(error):
                self.release()
                return
            self._log.error("given up after %d tries; the journal keeps it: %s", MAX_TRIES, error)
            self._record(journal.set_aside, method, "abandoned", str(error))
            outcome = "abandoned"
        else:
            outcome = standing["response"]["outcome"]
            if refusal:
                self._log.error("%s; the journal keeps it", refusal)
                self._record(journal.set_aside, method, "refused", refusal)
            else:
                self._log.debug("%s ended as %s", method, outcome)
                self._record(journal.settle)
        if self._move(Event.REPORTED):
            self._on_end(self, outcome)

    # What the steps share

    def _move(
        self, event: Event, response: JsonObject | None = None, recovering: bool = False
    ) -> Phase | None:
        """Gives the new phase, or None if the event changes nothing."""
        with self._lock:
            phase = NEXT.get((self.phase, event))
            if phase:
                self.phase = phase
                self.unstarted &= phase in (Phase.STARTING, Phase.RETURNED)
                if response and not self._response:
                    self._response, self._recovering = response, recovering
            return phase

    def _block_handler(self, response: JsonObject) -> None:
        if self._report.reply:
            core_of(self._report.reply).seal(_assumed.ending_for(response))
        self._cancelled.set()

    def _may_come_back(self, error: Exception) -> bool:
        """Whether a later delivery should try again. If so, this one is counted."""
        if isinstance(error, StateError):
            self._services.fail(error)
        elif not isinstance(error, (LeaseLost, Cancelled)):
            throttled = getattr(error, "status", None) == 429  # Cloud's "later" is no failed try
            if self.last_try and not throttled:
                return False
            trace = not isinstance(error, BeeOSError)
            self._log.warning("left for its next delivery: %s", error, exc_info=trace)
            if not throttled:
                self._record(self._services.journal.count_try, self.invocation.method)
        return True

    def _record(self, write: Callable[..., Any], *args: Any) -> Any:
        """A failing disk stops new work, but Cloud still hears of what was done."""
        try:
            return write(self.id, *args)
        except StateError as error:
            if self.phase is not Phase.RETURNED:
                self._services.fail(error)
            return None
