"""One operation, top to bottom: start it, run its handler, report its outcome, acknowledge.

An operation is a prompt, a call or another agent's request. A worker does all of that for it,
unless another thread interrupts. The table `NEXT` says who wins: a pair that is absent changes
nothing, so in any race the first to decide does. The thread whose event leads to REPORTING sees to
the report. The journal has the last word, so two deliveries never report different verdicts.

With no workers of our own, `_run_once` alone is handed to the thread that the program lends.

Interrupts come from the reader, the timer, the realtime socket, the lease's thread and a stop.
None of them waits for Cloud here: a reporter reports what they decide. The one lock guards the
phase and the response, and nothing else is called while it is held.
"""

from __future__ import annotations

import contextlib
import enum
import threading
from functools import partial
from typing import Any, Callable, ContextManager

from .._net.caller import Scope, handling
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.scheduler import Slot
from .._runtime.threads import EXITS, WatchedEvent
from ..chat import Reply
from ..chat._draft import Draft
from ..errors import (
    BeeOSError,
    Cancelled,
    LeaseLost,
    LimitError,
    OperationError,
    ReplyClosed,
    StateError,
)
from ..wire import _assumed
from ..wire._answers import Lease
from ..wire._json import decode_batch, encode, present
from ..wire._types import CancelReason, JsonObject
from ._call import Call, Prompt, Request
from ._report import Report, RequestReport
from ._services import Handler, Timeline
from ._stop import Stops


class Phase(enum.Enum):
    WAITING = "for its grant's check, its conversation or a worker"
    STARTING = "a worker tells Cloud that it begins"
    ABORTING = "interrupted while starting; that worker will report it"
    RUNNING = "the journal records its start, and the handler runs"
    REPORTING = "its outcome is decided, and Cloud is being told"
    ACKNOWLEDGED = "over"
    RETURNED = "left to its next delivery"


class Event(enum.Enum):
    TAKE = "a worker takes it"
    STARTED = "Cloud lets it run, and it has a thread for its handler"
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
    (Phase.STARTING, Event.STARTED): Phase.RUNNING,
    (Phase.STARTING, Event.FINISH): Phase.REPORTING,
    (Phase.STARTING, Event.POSTPONE): Phase.RETURNED,
    (Phase.STARTING, Event.INTERRUPT): Phase.ABORTING,
    (Phase.STARTING, Event.DRAIN): Phase.RETURNED,
    (Phase.STARTING, Event.RELEASE): Phase.RETURNED,
    (Phase.ABORTING, Event.FINISH): Phase.REPORTING,
    (Phase.ABORTING, Event.POSTPONE): Phase.REPORTING,
    (Phase.ABORTING, Event.RELEASE): Phase.RETURNED,
    (Phase.RUNNING, Event.FINISH): Phase.REPORTING,
    (Phase.RUNNING, Event.INTERRUPT): Phase.REPORTING,
    (Phase.RUNNING, Event.RELEASE): Phase.RETURNED,
    (Phase.REPORTING, Event.REPORTED): Phase.ACKNOWLEDGED,
    (Phase.REPORTING, Event.RELEASE): Phase.RETURNED,
}

UNDECIDED = (Phase.WAITING, Phase.STARTING, Phase.RUNNING)


# Any other interrupt of a handler that runs, such as the end of a drain, counts as "shutdown".
_REASONS: dict[str, CancelReason] = {"cancelled": "user", "expired": "deadline"}
# Seconds after which the look for a Stop is made again: if wrappers took longer, or if an operation
# that has looked twice has again had to wait for a worker.
_A_LOOK_HOLDS_FOR, _A_LATER_LOOK_HOLDS_FOR = 0.01, 1.0
_MAX_RESULT = 16 << 20  # bytes of JSON


class Operation:
    """`on_end(operation, outcome)` is called once; with None if the delivery must come back."""

    def __init__(
        self,
        report: Report,
        slot: Slot,
        stops: Stops,
        on_end: Callable[[Operation, str | None], None],
    ) -> None:
        self.report, self.slot, self._stops, self._on_end = report, slot, stops, on_end
        self.id, self.ticket = report.id, report.ticket
        self._services, self._log = report.services, report.log
        self.http, self.streams = report.services.http, report.streams
        self.timeline = Timeline(self.id, self.report.method, self.report.conversation_id)
        self._cancelled = WatchedEvent()
        self._lock = threading.Lock()  # guards all below
        self.phase = Phase.WAITING
        self.unstarted = True  # its handler is still to run, here or at its next delivery
        self._response: JsonObject = {}  # the first one that is decided
        self._recovering = False  # an earlier delivery began it
        self._is_idempotent = False

    @property
    def is_undecided(self) -> bool:
        return self.phase in UNDECIDED

    @property
    def is_untaken(self) -> bool:
        """Whether it waits for the program's own thread, which takes nothing during a stop."""
        return self.unstarted and not self._services.settings.workers

    # What other threads may do to it

    def interrupt(self, response: JsonObject, *, recovering: bool = False) -> bool:
        """Decide the outcome without the handler. False if it is already decided."""
        phase = self._move(Event.INTERRUPT, response, recovering)
        if phase:
            self._block_handler(response, _REASONS.get(response["outcome"], "shutdown"))
        if phase is Phase.REPORTING:
            self._services.reporters.submit(self.slot.lane, self._settle)
        return phase is not None

    def fail(self, code: str, message: str) -> bool:
        return self.interrupt(_assumed.failure(self.id, code, message))

    def explain(self, text: str) -> None:
        """Before `fail`, for a prompt that will not run: its user sees only the reply.

        One that was delivered before may have text from that time, which is left as it is.
        """
        if self.report.reply and not self.report.seen_before:
            with contextlib.suppress(BeeOSError):  # it may have been stopped meanwhile
                self.report.reply.write(text)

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

    def cut_short(self) -> None:
        """End it now, unless it is decided. What can still run is left to the next process."""
        phase = self.phase  # read once: its worker and the stop may both come here
        if phase not in UNDECIDED:
            return
        if not self.is_untaken:
            self._log.warning("cut short by the stop")
        is_kept = self.is_untaken and self._services.settings.journal == "disk"
        if self.report.is_request and not is_kept:
            self.fail("OUTCOME_UNKNOWN", "the agent has stopped")
        elif phase is Phase.RUNNING and not self._is_idempotent:
            self.interrupt(_assumed.unknown(self.id))
        else:
            self.release(reason="shutdown")

    # What its handler's clients ask of it

    def current(self) -> Lease:
        """The lease for the handler's own writes."""
        lease = self.ticket.current()
        if self._cancelled.is_set():
            raise Cancelled("the operation is cancelled")
        return lease

    def check_delivery(self) -> None:
        self.ticket.current()

    def step_aside(self) -> None:
        self._services.workers.step_aside(self.slot)

    # The worker's path

    def work(self, handler: Handler) -> None:
        if not self._move(Event.TAKE):
            return
        self._is_idempotent = handler.idempotent
        try:
            response = self._start(handler)
        except OperationError as error:
            response = _assumed.failure(self.id, str(error.code), str(error))
        except Exception as error:
            if self.phase is not Phase.STARTING or self._may_come_back(error):
                self.release(Event.POSTPONE)
                return
            message = "the operation could not be started"
            response = _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", message)
        if not response:
            run = partial(self._run_once, handler)
            try:
                response = self._services.workers.call(self.slot, run, self._cancelled)
            except Cancelled:
                self.cut_short()
        if self._move(Event.FINISH, response):
            self._settle()

    def _start(self, handler: Handler) -> JsonObject | None:
        """Tell Cloud that the work begins. Gives a response if the handler must not run."""
        self.ticket.current()
        with self._waiting_for_cloud():
            if response := self.report.open(handler.idempotent, self._cancelled):
                return response
            self._stops.look(self, self._cancelled)  # last, so that it sees the latest
        # If that was slow, it gave up its worker's place. A Stop may come while it waits for one.
        holds_for = 0.0
        while self._services.workers.step_back(self.slot, self._cancelled) > holds_for:
            if self._cancelled.is_set():
                break
            with self._waiting_for_cloud():
                self._stops.look(self, self._cancelled)
            holds_for = _A_LATER_LOOK_HOLDS_FOR
        return None

    def _run_once(self, handler: Handler) -> JsonObject | None:
        """Run the handler, once the disk has its start. Gives None if it may not run.

        The journal hears of it only in RUNNING, from which no drain sends the operation back.
        """
        if not self._move(Event.STARTED):
            return None
        method, run = self.report.method, self.report.run
        try:
            may_run = self._services.journal.begin(self.id, method, run, again=handler.idempotent)
        except StateError as error:
            self._services.fail(error)
            self.release()
            return None
        if not may_run:
            self.interrupt(_assumed.unknown(self.id), recovering=True)
            return None
        self.timeline.began_at = steady()
        response = self._run(handler)
        try:
            self.ticket.current()
        except LeaseLost:  # which may be what ended the handler
            self.release()
        return response

    def _run(self, handler: Handler) -> JsonObject:
        try:
            with handling(self):
                self.current()
                scope = Scope(self, self._cancelled, work=self)
                if isinstance(self.report, RequestReport):
                    return self._serve_request(handler, Request(self.report, scope))
                if self.report.reply:
                    return self._answer(handler, Prompt(self.report, scope, self.report.reply))
                return self._call(handler, Call(self.report, scope))
        except BaseException as error:  # on a worker, sys.exit() fails only its operation
            if isinstance(error, EXITS) and self.slot.lender:
                raise
            self._log_failure(error)
            if isinstance(error, OperationError):
                return _assumed.failure(self.id, str(error.code), str(error))
            return _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", "the handler failed")

    def _log_failure(self, error: BaseException) -> None:
        """Log all but what Cloud is told of, and what the SDK raises to end a handler."""
        method = self.report.method
        was_cancelled = self.phase is not Phase.RUNNING or self.ticket.lost.is_set()
        if was_cancelled and not isinstance(error, (Cancelled, LeaseLost, ReplyClosed)):
            self._log.warning("the %s handler raised after its cancel", method, exc_info=error)
        elif not (was_cancelled or isinstance(error, (LeaseLost, OperationError))):
            self._log.error("the %s handler failed", method, exc_info=error)

    def _wrapped(self, call: Call) -> ContextManager[None]:
        """The user's wrappers, each of which may wait.

        They may hold locks that the next handler needs, so from here on the worker is kept.
        """
        began = steady()

        def check() -> None:
            if steady() - began > _A_LOOK_HOLDS_FOR:
                self._stops.look(self, self._cancelled)
            self.current()

        return self._services.invoker.wrapped(call, check)

    def _call(self, handler: Handler, call: Call) -> JsonObject:
        with self._wrapped(call):
            result = self._services.invoker.call(handler.function, call, self._cancelled)
        result = _assumed.result_of(self.report.method, result, handler.took_effect)
        # Copied through JSON inside its envelope: what cannot be sent fails here, not later.
        data = encode({"payload": _assumed.success(result)})
        if len(data) > _MAX_RESULT:
            raise LimitError(f"a result holds at most {_MAX_RESULT >> 20} MiB")
        response: JsonObject = decode_batch(data, exact=True)["payload"]
        return response

    def _answer(self, handler: Handler, prompt: Prompt) -> JsonObject:
        reply, stream, ending = prompt.reply, core_of(prompt.reply), _assumed.COMPLETED
        stream.writer = self
        if reply.text:  # from an earlier run of this idempotent handler
            reply.set_body("")
        try:
            invoker, write = self._services.invoker, partial(_write, reply)
            with self._wrapped(prompt):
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

    def _serve_request(self, handler: Handler, request: Request) -> JsonObject:
        """Its answer is one message, so what a reply would stream is gathered."""
        draft, invoker = Draft(None), self._services.invoker

        def gather(piece: Any) -> None:
            self.current()
            if not isinstance(piece, dict):
                draft.append("" if piece is None else piece)
            elif piece.get("type") == "text" and "text" in piece:  # a sender may read only text
                draft.append(piece["text"])
            else:
                draft.put_part(piece, None)  # type: ignore[arg-type]

        with self._wrapped(request):
            gather(invoker.stream(handler.function, request, self._cancelled, gather))
        draft.finish(_assumed.COMPLETED)
        return _assumed.success(present(text=draft.body.decode(), parts=draft.parts.own or None))

    def _settle(self) -> None:
        """Journal the verdict, tell Cloud, and acknowledge."""
        journal, report, method = self._services.journal, self.report, self.report.method
        try:
            with self._waiting_for_cloud():
                verdict = report.verdict(self._response)
                standing = self._record(journal.finish, method, report.run, verdict) or verdict
                if standing["response"]["outcome"] != "succeeded":
                    report.end_handlers_streams(_assumed.ending_for(standing["response"]))
                recovering = self._recovering or standing is not verdict
                outcome = report.close(standing, recovering=recovering)
        except Exception as error:
            if self._may_come_back(error):
                self.release()
                return
            self._log.error(
                "given up after %d tries; the journal keeps it: %s", report.tries, error
            )
            self._record(journal.set_aside, method, "abandoned", str(error))
            outcome = "abandoned"
        else:
            if refusal := "; ".join(report.refusals):
                self._log.error("%s; the journal keeps it", refusal)
                self._record(journal.set_aside, method, "refused", refusal)
                outcome = "abandoned"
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
                if phase not in (Phase.STARTING, Phase.RETURNED):
                    self.unstarted = False
                if response and not self._response:
                    self._response, self._recovering = response, recovering
            return phase

    def _waiting_for_cloud(self) -> ContextManager[None]:
        return self._services.workers.waiting_for_cloud(self.slot)

    def _block_handler(self, response: JsonObject, reason: CancelReason) -> None:
        self.report.cancel_reason = reason
        if self.report.reply:
            core_of(self.report.reply).seal(_assumed.ending_for(response), is_cancelled=True)
        self._cancelled.set()

    def _may_come_back(self, error: Exception) -> bool:
        """Whether a later delivery should try again. If so, this one is counted."""
        if isinstance(error, StateError):
            self._services.fail(error)
        elif not isinstance(error, (LeaseLost, Cancelled)):
            throttled = getattr(error, "status", None) == 429  # Cloud's "later" is no failed try
            if self.report.last_try and not throttled:
                return False
            trace = not isinstance(error, BeeOSError)
            self._log.warning("left for its next delivery: %s", error, exc_info=trace)
            if not throttled:
                self._record(self._services.journal.count_try, self.report.method)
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
