"""One operation, top to bottom: start it, run its handler, report its outcome, acknowledge.

A worker does all of that, unless another thread interrupts; `_state` says who wins. The journal
has the last word, so two deliveries of one operation can never report different verdicts.

Interrupts come from the reader, the timer, the realtime socket, the lease's thread and a stop.
None of them waits for Cloud here: a reporter reports what they decide. The one lock
guards the phase and the response, and nothing else is called while it is held.
"""

from __future__ import annotations

import contextlib
import enum
import math
import threading
from functools import partial
from typing import Any, Callable

from .._net.caller import Scope, bound_to_handler
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.scheduler import Slot
from .._runtime.threads import WatchedEvent
from ..chat import Reply
from ..delivery._intake import Ticket
from ..errors import (
    BeeOSError,
    Cancelled,
    LeaseLost,
    LimitError,
    OperationError,
    ReplyClosed,
    StateError,
)
from ..journal import Entry
from ..wire import _assumed
from ..wire._answers import Lease
from ..wire._assumed import Invocation
from ..wire._json import decode_batch, encode
from ..wire._types import CancelReason, JsonObject
from ._call import Call, Prompt
from ._report import Link, Report, RunRecord
from ._services import Handler, Services, Timeline, operation_log

# An operation's phases, and what each event does in each. No I/O and no lock.
#
# A pair that is absent changes nothing, so in any race the first to decide wins. The thread whose
# event leads to REPORTING sees to the report.


class Phase(enum.Enum):
    WAITING = "for its grant's check, its conversation or a worker"
    STARTING = "a worker tells Cloud that it begins"
    ABORTING = "interrupted while starting; that worker will report it"
    READY = "Cloud lets it run; after a slow start, it waits for a worker again"
    RUNNING = "the journal records its start, and the handler runs"
    REPORTING = "its outcome is decided, and Cloud is being told"
    ACKNOWLEDGED = "over"
    RETURNED = "left to its next delivery"


class Event(enum.Enum):
    TAKE = "a worker takes it"
    STARTED = "Cloud lets it run"
    BEGIN = "a worker goes on to its handler"
    FINISH = "the worker has an outcome"
    POSTPONE = "it could not be started"
    INTERRUPT = "a cancel, the deadline, a refusal or the end of a drain"
    DRAIN = "the harness begins to stop"
    REPORTED = "Cloud has the outcome, or will never take it"
    RELEASE = "its lease or delivery is lost, or the report failed"


NEXT = {
    (Phase.WAITING, Event.TAKE): Phase.STARTING,
    (Phase.WAITING, Event.POSTPONE): Phase.RETURNED,
    (Phase.WAITING, Event.INTERRUPT): Phase.REPORTING,
    (Phase.WAITING, Event.DRAIN): Phase.RETURNED,
    (Phase.WAITING, Event.RELEASE): Phase.RETURNED,
    (Phase.STARTING, Event.STARTED): Phase.READY,
    (Phase.STARTING, Event.FINISH): Phase.REPORTING,
    (Phase.STARTING, Event.POSTPONE): Phase.RETURNED,
    (Phase.STARTING, Event.INTERRUPT): Phase.ABORTING,
    (Phase.STARTING, Event.DRAIN): Phase.RETURNED,
    (Phase.STARTING, Event.RELEASE): Phase.RETURNED,
    (Phase.ABORTING, Event.STARTED): Phase.REPORTING,
    (Phase.ABORTING, Event.FINISH): Phase.REPORTING,
    (Phase.ABORTING, Event.POSTPONE): Phase.REPORTING,
    (Phase.ABORTING, Event.RELEASE): Phase.RETURNED,
    (Phase.READY, Event.BEGIN): Phase.RUNNING,
    (Phase.READY, Event.POSTPONE): Phase.RETURNED,
    (Phase.READY, Event.INTERRUPT): Phase.REPORTING,
    (Phase.READY, Event.DRAIN): Phase.RETURNED,
    (Phase.READY, Event.RELEASE): Phase.RETURNED,
    (Phase.RUNNING, Event.FINISH): Phase.REPORTING,
    (Phase.RUNNING, Event.INTERRUPT): Phase.REPORTING,
    (Phase.RUNNING, Event.RELEASE): Phase.RETURNED,
    (Phase.REPORTING, Event.REPORTED): Phase.ACKNOWLEDGED,
    (Phase.REPORTING, Event.RELEASE): Phase.RETURNED,
}

UNDECIDED = (Phase.WAITING, Phase.STARTING, Phase.READY, Phase.RUNNING)


MAX_TRIES = 8

LookForStop = Callable[["Operation", threading.Event], None]
# Besides these, only the end of a drain interrupts a handler that runs.
_REASONS: dict[str, CancelReason] = {"cancelled": "user", "expired": "deadline"}
_A_LOOK_HOLDS_FOR = 0.01  # seconds. If wrappers take longer, the look for a Stop is made again.
_MAX_RESULT = 16 << 20  # bytes of JSON


class Operation:
    """`on_end(operation, outcome)` is called once; with None if the delivery must come back.

    One that `waited_in_line` came behind unfinished work, so its run is taken as never started,
    unless the journal knows the operation. Asking Cloud would displace the run that is under way.
    """

    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        invocation: Invocation,
        entry: Entry | None,
        slot: Slot,
        on_end: Callable[[Operation, str | None], None],
        *,
        waited_in_line: bool,
    ) -> None:
        self.ticket, self.invocation, self.id = ticket, invocation, invocation.operation_id
        self.last_try = (entry.tries if entry else 0) + 1 >= MAX_TRIES
        self._services, self._on_end, self._log = services, on_end, operation_log(self.id)
        self._workers, self._slot = services.workers, slot
        self.timeline = Timeline(self.id, invocation.method, invocation.conversation_id)
        seen_before = entry is not None or ticket.delivery["redelivered"]
        link = self.link = Link(services, ticket, invocation, seen_before=seen_before)
        had_a_turn = entry is not None or (seen_before and not waited_in_line)
        may_have_started = had_a_turn and not invocation.fault
        run = RunRecord(link, entry and entry.run, may_have_started=may_have_started)
        self._report = Report(link, run)
        # No Stop from before this moment has gone unnoticed. `_missed_stops` moves it on.
        self.stops_known_until = -math.inf if seen_before else ticket.queued_after
        self._cancelled = WatchedEvent()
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
            self._block_handler(response, _REASONS.get(response["outcome"], "shutdown"))
        if phase is Phase.REPORTING:
            self._workers.report(self._slot.lane, self._settle)
        return phase is not None

    def fail(self, code: str, message: str) -> bool:
        return self.interrupt(_assumed.failure(self.id, code, message))

    def explain(self, text: str) -> None:
        """Before `fail`, for a prompt that will not run: its user sees only the reply.

        One that was delivered before may have text from that time, which is left as it is.
        """
        if self._report.reply and not self.link.seen_before:
            with contextlib.suppress(BeeOSError):  # it may have been stopped meanwhile
                self._report.reply.write(text)

    def release(self, event: Event = Event.RELEASE, reason: CancelReason = "lease") -> None:
        """Leave the operation to its next delivery, if the event does that in this phase."""
        phase = self._move(event)
        if phase is Phase.RETURNED:
            if not self._response:
                self._block_handler(_assumed.unknown(self.id), reason)
            self._on_end(self, None)
            self.ticket.lost.set()  # which ends any call that is still being made for it
        elif phase is Phase.REPORTING:
            self._settle()

    @property
    def worker(self) -> threading.Thread | None:
        return self._slot.worker

    def current(self) -> Lease:
        """The lease for the handler's own writes."""
        lease = self.ticket.current()
        if self._cancelled.is_set():
            raise Cancelled("the operation is cancelled")
        return lease

    # The worker's path

    def work(self, handler: Handler, look_for_stop: LookForStop) -> None:
        if not self._move(Event.TAKE):
            return
        try:
            with self._workers.waiting_for_cloud(self._slot):
                response = self._start(handler, look_for_stop)
        except Exception as error:
            if self.phase is not Phase.STARTING or self._may_come_back(error):
                self.release(Event.POSTPONE)
                return
            message = "the operation could not be started"
            response = _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", message)
        phase = self._move(Event.FINISH if response else Event.STARTED, response)
        if phase is Phase.READY and self._workers.scheduler.is_aside(self._slot):
            self._workers.scheduler.run(self._slot, partial(self._resume, handler, look_for_stop))
        elif phase is Phase.READY:
            self._run_and_settle(handler, look_for_stop)
        elif phase is Phase.REPORTING:
            self._settle()

    def _resume(self, handler: Handler, look_for_stop: LookForStop) -> None:
        """It gave up its worker in a slow start, and has waited for another."""
        try:
            look_for_stop(self, self._cancelled)
        except Exception as error:
            if self.phase is Phase.READY and self._may_come_back(error):
                self.release(Event.POSTPONE)
        self._run_and_settle(handler, look_for_stop)

    def _run_and_settle(self, handler: Handler, look_for_stop: LookForStop) -> None:
        if self._move(Event.BEGIN) and self._run_once(handler, look_for_stop) is Phase.REPORTING:
            self._settle()

    def _start(self, handler: Handler, look_for_stop: LookForStop) -> JsonObject | None:
        """Tell Cloud that the work begins. Gives a response if the handler must not run."""
        self.ticket.current()
        if self._report.reply:
            self._services.journal.receive(self.id, self.invocation.method)
        try:
            response = self._report.check_earlier_work(handler.idempotent)
            response = response or self._report.open(self._cancelled)
            if not response:
                look_for_stop(self, self._cancelled)  # last, so that it sees the latest
            return response
        except OperationError as error:
            return _assumed.failure(self.id, str(error.code), str(error))

    def _run_once(self, handler: Handler, look_for_stop: LookForStop) -> Phase | None:
        """Run the handler, once the disk has its start. Gives the phase that its end leads to.

        The journal hears of it only in RUNNING, from which no drain sends the operation back.
        """
        method, run = self.invocation.method, self._report.run_record.run
        try:
            may_run = self._services.journal.begin(self.id, method, run, again=handler.idempotent)
        except StateError as error:
            self._services.fail(error)
            self.release()
            return None
        if not may_run:
            return self._move(Event.FINISH, _assumed.unknown(self.id), recovering=True)
        self.timeline.began_at = steady()
        response = self._run(handler, look_for_stop)
        try:
            self.ticket.current()
        except LeaseLost:  # which may be what ended the handler
            self.release()
        return self._move(Event.FINISH, response)

    def _run(self, handler: Handler, look_for_stop: LookForStop) -> JsonObject:
        began = steady()

        def check() -> None:
            if steady() - began > _A_LOOK_HOLDS_FOR:
                look_for_stop(self, self._cancelled)
            self.current()

        try:
            step_aside = partial(self._workers.scheduler.step_aside, self._slot)
            with bound_to_handler(self.link.http, self.ticket, self, step_aside):
                self.current()
                run = self._answer if self._report.reply else self._call
                return run(handler, check)
        except BaseException as error:  # sys.exit() in a handler fails only its operation
            self._log_failure(error)
            if isinstance(error, OperationError):
                return _assumed.failure(self.id, str(error.code), str(error))
            return _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", "the handler failed")

    def _log_failure(self, error: BaseException) -> None:
        """Log all but what Cloud is told of, and what the SDK raises to end a handler."""
        method = self.invocation.method
        was_cancelled = self.phase is not Phase.RUNNING or self.ticket.lost.is_set()
        if was_cancelled and not isinstance(error, (Cancelled, LeaseLost, ReplyClosed)):
            self._log.warning("the %s handler raised after its cancel", method, exc_info=error)
        elif not (was_cancelled or isinstance(error, (LeaseLost, OperationError))):
            self._log.error("the %s handler failed", method, exc_info=error)

    def _call(self, handler: Handler, check: Callable[[], None]) -> JsonObject:
        call = Call(self._report, Scope(self, self._cancelled))
        invoker = self._services.invoker
        with invoker.wrapped(call, check):
            result = invoker.call(handler.function, call, self._cancelled)
        result = _assumed.result_of(self.invocation.method, result, handler.took_effect)
        # Copied through JSON inside its envelope: what cannot be sent fails here, not later.
        data = encode({"payload": _assumed.success(result)})
        if len(data) > _MAX_RESULT:
            raise LimitError(f"a result holds at most {_MAX_RESULT >> 20} MiB")
        response: JsonObject = decode_batch(data, exact=True)["payload"]
        return response

    def _answer(self, handler: Handler, check: Callable[[], None]) -> JsonObject:
        reply, ending = self._report.reply, _assumed.COMPLETED
        assert reply
        stream = core_of(reply)
        if reply.text:  # from an earlier run of this idempotent handler
            reply.set_body("")
        try:
            prompt = Prompt(self._report, Scope(self, self._cancelled), reply)
            invoker, write = self._services.invoker, partial(_write, reply)
            with invoker.wrapped(prompt, check):
                last = invoker.stream(handler.function, prompt, self._cancelled, write)
            stream.add_last(last or "")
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
            with self._workers.waiting_for_cloud(self._slot):
                verdict = report.verdict(self._response)
                run = report.run_record.run
                standing = self._record(journal.finish, method, run, verdict) or verdict
                recovering = self._recovering or standing is not verdict
                outcome, refusal = report.close(
                    standing, recovering=recovering, last_try=self.last_try
                )
        except Exception as error:
            if self._may_come_back(error):
                self.release()
                return
            self._log.error("given up after %d tries; the journal keeps it: %s", MAX_TRIES, error)
            self._record(journal.set_aside, method, "abandoned", str(error))
            outcome = "abandoned"
        else:
            if refusal:
                self._log.error("%s; the journal keeps it", refusal)
                self._record(journal.set_aside, method, "refused", refusal)
            else:
                self._record(journal.settle)
        if self._move(Event.REPORTED):
            if report.reply:
                self.timeline.first_text_at = core_of(report.reply).first_text_at
            self._services.timings.record(self.timeline, outcome)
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
                if phase not in (Phase.STARTING, Phase.READY, Phase.RETURNED):
                    self.unstarted = False
                if response and not self._response:
                    self._response, self._recovering = response, recovering
            return phase

    def _block_handler(self, response: JsonObject, reason: CancelReason) -> None:
        self._report.cancel_reason = reason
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


def _write(reply: Reply, piece: Any) -> None:
    if isinstance(piece, dict):
        reply.add_part(piece)  # type: ignore[arg-type]
    else:
        reply.write("" if piece is None else piece)
