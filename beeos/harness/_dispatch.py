"""What becomes of each delivery: it is run, refused, or reported from the journal.

The `Dispatcher` decides, mostly on the reader's thread, so it never waits for Cloud. A delivery
whose grant needs a key that is not cached keeps its place, and an errand admits it later.

The `Roster` then holds each operation until it ends, with its slot in its conversation's lane and
its deadline, and drains them all at a stop.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections import deque
from functools import partial
from typing import Callable, Hashable, Iterator

from .. import chat, delivery
from .._net.caller import Caller, Scope
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.scheduler import Slot
from ..backoff import PERSISTENT, RECONNECT
from ..delivery._intake import RETURN_WITHIN, Ticket
from ..errors import BeeOSError, GrantError, InvalidDelivery, OperationError, StateError
from ..grants import Verifier
from ..journal import Entry
from ..wire import _assumed
from ..wire._answers import Lease
from ..wire._grants import key_id
from ..wire._redact import redact
from ..wire._routes import CANCEL
from ..wire._types import Invocation
from ._call import Call, Prompt
from ._operation import Event, Operation, Phase
from ._report import PromptReport, Report, kind_of
from ._services import Handler, Services, log
from ._setup import Setup
from ._stop import Stops

_NO_KEYS = "This could not be run, because the keys to check it are out of reach. Try again later."


OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "outcome_unknown", "abandoned")
MAX_WAIT = 30.0  # seconds for which a delivery waits for its grant's key

_TRY_EVERY = 0.5
_KEYS = "grant keys", None  # the lane in which they are fetched and waited for
_LAST_REPORTS = 3.0  # seconds to report the operations that a stop cuts short
_MAX_KEPT_SLOTS = 1_024
MAX_IN_CHANNEL = 32  # requests that run at once, so that a failing channel leaves room for others


class Dispatcher:
    def __init__(self, services: Services, setup: Setup, roster: Roster, stops: Stops) -> None:
        self._services, self._setup, self._roster, self._stops = services, setup, roster, stops
        self._grants = services.settings.grants
        self._verifier = Verifier(services.transport, strict=self._grants == "require")
        self._keys, self._key_delays = core_of(self._verifier.grant_keys), RECONNECT.delays()
        self.lacks_keys = False  # the last fetch failed
        self.prompt_rows: deque[str] = deque(maxlen=256)  # of those that were delivered last

    def receive(self, ticket: Ticket) -> None:
        try:
            call, fault = delivery.parse(ticket.delivery), None
        except InvalidDelivery as error:
            if error.call is None:
                with self._using_journal(ticket):
                    self._set_aside(ticket, error)
                return
            call, fault = error.call, error
        if "prompt" in call:  # its row looks like a request, and may have been taken for one
            row_id = _assumed.row_id(call)
            self.prompt_rows.append(row_id)
            mistaken = self._roster.find(row_id)
            if mistaken and mistaken.report.is_request:
                mistaken.interrupt(_assumed.success(None))
        self.dispatch(ticket, call, kind_of(call), self._setup.handlers.get(call["method"]), fault)

    def dispatch(
        self,
        ticket: Ticket,
        call: Invocation,
        kind: type[Report],
        handler: Handler | None,
        fault: BeeOSError | None = None,
    ) -> None:
        if self._roster.attach(call["operationId"], ticket):
            return
        with self._using_journal(ticket):
            entry = self._services.journal.find(call["operationId"])
            if entry and entry.state == "settled":
                ticket.ack()
                return
            report = kind(self._services, ticket, call, entry, fault)
            self._decide(self._roster.add(report, entry), entry, handler)

    @contextlib.contextmanager
    def _using_journal(self, ticket: Ticket) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            self._services.fail(error)
            ticket.release()

    def _decide(self, operation: Operation, entry: Entry | None, handler: Handler | None) -> None:
        report, offered = operation.report, self._setup.offered_models
        may_repeat = handler and handler.idempotent and not report.last_try
        may_run_from = ("received", "began") if may_repeat else ("received",)
        if entry and entry.state not in may_run_from:
            # It was cut short, unless the journal has a verdict, which then beats this one.
            operation.interrupt(_assumed.unknown(operation.id), recovering=True)
        elif refusal := self._refusal(report, handler):
            _refuse(operation, refusal)
        else:
            model = _assumed.model_asked_for(report.call)
            if handler and model and offered is not None and model not in offered:
                handler = handler._replace(function=_refuse_model)
            self._stops.watch(operation)
            self._route_by_grant(operation, handler)

    def _refusal(self, report: Report, handler: Handler | None) -> BeeOSError | None:
        method, deadline = report.method, report.deadline
        if method and handler is None and method != CANCEL:
            return OperationError("METHOD_NOT_SUPPORTED", f"no handler for {method[:80]!r}")
        late = deadline is not None and deadline <= self._services.http.clock.now()
        if late and not report.fault:
            message = "the deadline passed before the operation began"
            return OperationError("COMMAND_EXPIRED", message)
        return report.fault

    def fetch_keys(self, delay: float = 0) -> None:
        """In the background, and again until they are there."""
        self._services.plan_errand(delay, _KEYS, _KEYS, self._try_for_keys)

    def _try_for_keys(self) -> None:
        try:
            self._keys.current()
        except GrantError as error:
            is_news = not (self.lacks_keys or self._services.closed.is_set())
            said = "not ready, as no grant can be checked (--grants off skips that check): %s"
            log.log(logging.ERROR if is_news else logging.DEBUG, said, error)
            self.lacks_keys = True
            self.fetch_keys(next(self._key_delays))
        else:
            if self.lacks_keys:
                log.info("the keys for grants are there now")
            self.lacks_keys, self._key_delays = False, RECONNECT.delays()

    def _route_by_grant(self, operation: Operation, handler: Handler | None) -> None:
        grant = operation.report.grant if self._grants != "off" else None
        kid, until = key_id(grant) if grant else None, steady() + MAX_WAIT
        if kid is None or self._keys.cached(kid):
            self._admit(operation, handler, grant, until)
        elif operation.report.method == CANCEL and self._grants == "verify":
            # A cancel must not wait, and this mode would take it with no grant at all.
            self._admit(operation, handler, None, until)
        else:
            admit = partial(self._admit, operation, handler, grant, until)
            self._services.errands.submit(_KEYS, admit)

    def _admit(
        self, operation: Operation, handler: Handler | None, grant: str | None, until: float
    ) -> None:
        """It waits for its grant's key `until` a moment of the steady clock."""
        ticket, report = operation.ticket, operation.report
        if operation.phase is not Phase.WAITING:
            return
        try:
            if grant:
                self._verifier.verify_grant(grant, ticket.delivery["message"], ticket.lease)
            elif self._grants == "require" and not report.is_request:
                raise GrantError("it is missing, and this harness requires one")
        except GrantError as error:
            if not error.transient:
                _refuse(operation, OperationError("INVALID_EXECUTION_GRANT", f"bad grant: {error}"))
                return
            self.fetch_keys()
            if steady() < until:
                again = partial(self._admit, operation, handler, grant, until)
                self._services.plan_errand(_TRY_EVERY, (_KEYS, operation), _KEYS, again)
            else:
                operation.report.log.error("its grant cannot be checked: %s", error)
                operation.explain(_NO_KEYS)
                operation.fail("RUNTIME_EXECUTION_FAILED", "the keys for grants are out of reach")
            return
        except Exception:
            operation.release(Event.POSTPONE)  # or it would hold its conversation for ever
            raise
        if report.method == CANCEL:
            target = _assumed.cancel_target(report.call["params"])
            found = self._stops.cancel(report.conversation_id, target)
            if handler is None:
                operation.interrupt(_assumed.success(_assumed.result_of(CANCEL, None, found)))
            else:
                handler = handler._replace(took_effect=found)
        if handler:
            self._roster.run(operation, handler)

    def _set_aside(self, ticket: Ticket, error: InvalidDelivery) -> None:
        log.error("delivery %r cannot be answered; the journal keeps it: %s", ticket.id, error)
        note = f"{error}: {redact(ticket.delivery['message'])!r}"
        self._services.journal.set_aside(f"delivery:{ticket.id}", "", "abandoned", note)
        self._roster.count("abandoned")
        if ids := error.reply:
            self._services.reporters.submit(ids[0], partial(self._fail_reply, ticket, ids))
        else:
            ticket.ack()

    def _fail_reply(self, ticket: Ticket, ids: tuple[str, str]) -> None:
        scope = Scope(ticket, ticket.lost, PERSISTENT, detect_proxies=True)
        try:
            chat.Reply(Caller(self._services.http, scope), *ids, None).fail()
        except BeeOSError as error:
            log.error("reply %r is left open: %s", ids[1], error)
        ticket.ack()


def _refuse(operation: Operation, error: BeeOSError) -> None:
    operation.report.log.warning("%s: %s", error.code, error)
    operation.fail(str(error.code), str(error))


def _refuse_model(call: Call) -> None:
    """Runs in the handler's place, since a chat user sees only what the reply says."""
    if isinstance(call, Prompt):
        call.reply.write("That model is not on offer. Please choose another.")
    raise OperationError("INVALID_INVOCATION", "that model is not on offer")


class Roster:
    """An operation that goes back to Cloud unstarted keeps its slot for a while.

    So later prompts do not overtake it. Whichever thread ends an operation removes it. One lock
    guards all of the roster, and the scheduler's and the Stops' are taken inside it.
    """

    def __init__(self, services: Services, stops: Stops) -> None:
        self._services, self._scheduler, self._stops = services, services.workers, stops
        self._changed = threading.Condition(threading.RLock())
        # In order of arrival, each with the tickets of its duplicates after its own.
        self._held: dict[Operation, list[Ticket]] = {}
        self._by_id: dict[str, Operation] = {}
        self._kept: dict[str, Slot] = {}
        self._lease: Lease | None = None  # of the newest delivery
        self._hurried = False
        self.outcomes = dict.fromkeys(OUTCOMES, 0)

    def operations(self) -> list[Operation]:
        with self._changed:
            return list(self._held)

    def find(self, operation_id: str) -> Operation | None:
        return self._by_id.get(operation_id)

    def attach(self, operation_id: str, ticket: Ticket) -> bool:
        """Let a second delivery of an operation in progress share the first one's end."""
        with self._changed:
            operation = self.find(operation_id)
            if operation is None or operation.ticket.lost.is_set():
                return False
            self._held[operation].append(ticket)
            return True

    def add(self, report: Report, entry: Entry | None) -> Operation:
        """The operation takes its slot in its lane, and waits there for `run` or an interrupt."""
        ticket, lane = report.ticket, _lane(report)
        width = MAX_IN_CHANNEL if report.is_request else 1
        with self._changed:
            if ticket.lease != self._lease:  # Cloud may never return an earlier lease's deliveries
                self._lease = ticket.lease
                for kept in list(self._kept):
                    self._give_up_slot(kept)
            may_have_waited = entry is None and report.seen_before
            if isinstance(report, PromptReport) and may_have_waited and self._is_busy(lane):
                report.take_as_never_started()
            slot = self._kept.pop(report.id, None) or self._scheduler.enter(lane, report.id, width)
            operation = Operation(report, slot, self._stops, self._remove)
            self._held[operation], self._by_id[report.id] = [ticket], operation
            ticket.lost.watchers.add(operation.release)
        if ticket.lost.is_set():
            operation.release()
        return operation

    def run(self, operation: Operation, handler: Handler) -> None:
        with self._changed:
            if operation in self._held:
                expire = partial(operation.fail, "COMMAND_EXPIRED", "the deadline passed")
                self._services.timers.set(operation, self._deadline(operation), expire)
                self._scheduler.run(operation.slot, partial(operation.work, handler))

    def count(self, outcome: str) -> None:
        with self._changed:
            self.outcomes[outcome] += 1

    def drain(self, timeout: float, others_are_busy: Callable[[], object]) -> None:
        """Let what has started finish. What has not goes back to Cloud unharmed.

        Requests cannot go back, and a running handler may be waiting for one, so they go on.
        """
        for operation in reversed(self.operations()):  # last first, so that none moves up
            if not operation.report.is_request:
                operation.release(Event.DRAIN)

        def is_over() -> bool:
            is_busy = others_are_busy() or not all(each.is_untaken for each in self._held)
            return self._hurried or not is_busy

        self._wait(is_over, timeout)

    def cut_short(self) -> None:
        """End what the drain has left, and wait a little for its reports."""
        for operation in self.operations():
            operation.cut_short()
        self._wait(lambda: not self._held, _LAST_REPORTS)

    def hurry(self) -> None:
        """End the drain, as its timeout would. A signal handler calls this, so it takes no lock."""
        self._hurried = True

    def _wait(self, is_over: Callable[[], object], timeout: float) -> None:
        deadline = steady() + timeout
        with self._changed:
            while not is_over() and steady() < deadline:
                self._changed.wait(min(deadline - steady(), 0.02))  # not every change notifies

    def _deadline(self, operation: Operation) -> float:
        """On the steady clock."""
        deadline = operation.report.deadline
        return math.inf if deadline is None else self._services.http.clock.to_steady(deadline)

    def _remove(self, operation: Operation, outcome: str | None) -> None:
        with self._changed:
            tickets, name, timers = self._held.pop(operation), operation.id, self._services.timers
            newest = self.find(name) is operation
            if newest:
                del self._by_id[name]
            operation.ticket.lost.watchers.discard(operation.release)  # so that it is freed at once
            self._stops.forget(operation)
            timers.clear(operation)
            if newest and operation.unstarted and self._may_keep_slot(operation):
                self._kept[name] = operation.slot
                self._scheduler.run(operation.slot, None)
                until = min(steady() + RETURN_WITHIN, self._deadline(operation))
                timers.set(name, until, partial(self._give_up_slot, name))
            else:
                self._scheduler.leave(operation.slot)
            if outcome:
                self.outcomes[outcome] += 1
            for ticket in tickets:
                if outcome:
                    ticket.ack()
                else:
                    ticket.release()
            self._changed.notify()

    def _is_busy(self, lane: Hashable) -> bool:
        return any(each.slot.lane == lane and each.is_undecided for each in self._held)

    def _may_keep_slot(self, operation: Operation) -> bool:
        ordered = isinstance(operation.slot.lane, str)
        return (
            ordered and operation.ticket.lease == self._lease and len(self._kept) < _MAX_KEPT_SLOTS
        )

    def _give_up_slot(self, operation_id: str) -> None:
        with self._changed:
            if operation_id in self._kept:
                self._scheduler.leave(self._kept.pop(operation_id))


def _lane(report: Report) -> Hashable:
    """A conversation's id, a request's channel, or a lane that only its redeliveries share."""
    if report.is_request:
        return "channel", report.conversation_id
    ordered = report.method.startswith("session/") and report.method != CANCEL
    if ordered and report.conversation_id:
        return report.conversation_id
    return "operation", report.id
