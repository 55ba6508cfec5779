"""The operations in progress: their slots, their deadlines, and the drain at a stop.

Each operation holds a slot in its conversation's lane. One that goes back to Cloud unstarted
keeps that slot for a while, so that later prompts do not overtake it.

The reader adds operations, and whichever thread ends one removes it. The timer and the thread
that stops the harness come here too. One lock guards all of the roster. The scheduler's lock and
the intake's are taken inside it.
"""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from functools import partial
from typing import Callable, Container, Hashable, NamedTuple

from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.scheduler import Slot, Work
from ..delivery._intake import RETURN_WITHIN, Ticket
from ..journal import Entry
from ..wire import _assumed
from ..wire._answers import Lease
from ..wire._assumed import Invocation
from ..wire._routes import CANCEL
from ._operation import UNDECIDED, Event, Operation, Phase
from ._services import Services, operation_log

OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "outcome_unknown", "abandoned")

_LAST_REPORTS = 3.0  # seconds to report the operations that a stop cuts short
_MAX_KEPT_SLOTS = 1_024


class Others(NamedTuple):
    """Work that is no operation, but is drained with them: other agents' requests."""

    are_busy: Callable[[], object]
    cut_short: Callable[[], object]
    are_reporting: Callable[[], object]


@dataclass
class _Held:
    slot: Slot
    deadline: float  # on the steady clock
    tickets: list[Ticket]  # the first is the one to write under; the rest are duplicates


class Roster:
    def __init__(self, services: Services) -> None:
        self._services, self._scheduler = services, services.workers.scheduler
        self._changed = threading.Condition(threading.RLock())  # guards all below
        self._held: dict[Operation, _Held] = {}  # in order of arrival
        self._by_id: dict[str, Operation] = {}
        self._kept: dict[str, Slot] = {}  # of operations that went back to Cloud unstarted
        self._lease: Lease | None = None  # of the newest delivery
        self._hurried = False
        self.outcomes = dict.fromkeys(OUTCOMES, 0)

    def operations(self) -> list[Operation]:
        with self._changed:
            return list(self._held)

    def attach(self, operation_id: str, ticket: Ticket) -> bool:
        """Let a second delivery of an operation in progress share the first one's end."""
        with self._changed:
            operation = self._by_id.get(operation_id)
            if operation is None or operation.ticket.lost.is_set():
                return False
            self._held[operation].tickets.append(ticket)
            return True

    def add(self, ticket: Ticket, invocation: Invocation, entry: Entry | None) -> Operation:
        """The operation takes its slot in its lane, and waits there for `run` or an interrupt."""
        name, lane, deadline = invocation.operation_id, _lane(invocation), math.inf
        if invocation.deadline is not None:
            deadline = core_of(self._services.transport).clock.to_steady(invocation.deadline)
        with self._changed:
            if ticket.lease != self._lease:  # Cloud may never return an earlier lease's deliveries
                self._lease = ticket.lease
                for kept in list(self._kept):
                    self._give_up_slot(kept)
            waited = ticket.delivery["redelivered"] and self._has_unfinished_work(lane)
            slot = self._kept.pop(name, None) or self._scheduler.enter(lane, name)
            operation = Operation(
                self._services, ticket, invocation, entry, slot, self._remove, waited_in_line=waited
            )
            self._held[operation], self._by_id[name] = _Held(slot, deadline, [ticket]), operation
            ticket.lost.watchers.add(operation.release)
        if ticket.lost.is_set():
            operation.release()
        return operation

    def run(self, operation: Operation, work: Work) -> None:
        with self._changed:
            held = self._held.get(operation)
            if held:
                expire = partial(operation.fail, "COMMAND_EXPIRED", "the deadline passed")
                self._scheduler.set_timer(operation, held.deadline, expire)
                self._scheduler.run(held.slot, work)

    def count(self, outcome: str) -> None:
        with self._changed:
            self.outcomes[outcome] += 1

    def drain(self, timeout: float, idempotent: Container[str], others: Others) -> None:
        """Let what has started finish. What has not goes back to Cloud unharmed."""
        for operation in reversed(self.operations()):  # last first, so that none moves up
            operation.release(Event.DRAIN)
        self._wait(lambda: self._hurried or not (self._held or others.are_busy()), timeout)
        others.cut_short()
        for operation in self.operations():
            phase = operation.phase
            if phase in UNDECIDED:
                operation_log(operation.id).warning("cut short by the stop")
                if phase is Phase.RUNNING and operation.invocation.method not in idempotent:
                    operation.interrupt(_assumed.unknown(operation.id))
                else:
                    operation.release(reason="shutdown")
        self._wait(lambda: not (self._held or others.are_reporting()), _LAST_REPORTS)

    def hurry(self) -> None:
        """End the drain now, as its timeout would."""
        with self._changed:
            self._hurried = True
            self._changed.notify()

    def _wait(self, is_over: Callable[[], object], timeout: float) -> None:
        deadline = steady() + timeout
        with self._changed:
            while not is_over() and steady() < deadline:
                self._changed.wait(min(deadline - steady(), 0.02))  # other work does not notify

    def _remove(self, operation: Operation, outcome: str | None) -> None:
        with self._changed:
            held, name = self._held.pop(operation), operation.id
            newest = self._by_id.get(name) is operation
            if newest:
                del self._by_id[name]
            operation.ticket.lost.watchers.discard(operation.release)  # so that it is freed at once
            self._scheduler.clear_timer(operation)
            if newest and operation.unstarted and self._may_keep_slot(operation):
                self._kept[name] = held.slot
                self._scheduler.run(held.slot, None)
                until = min(steady() + RETURN_WITHIN, held.deadline)
                self._scheduler.set_timer(name, until, partial(self._give_up_slot, name))
            else:
                self._scheduler.leave(held.slot)
            if outcome:
                self.outcomes[outcome] += 1
            for ticket in held.tickets:
                if outcome:
                    ticket.ack()
                else:
                    ticket.release()
            self._changed.notify()

    def _has_unfinished_work(self, lane: Hashable) -> bool:
        return any(
            held.slot.lane == lane and operation.phase in UNDECIDED
            for operation, held in self._held.items()
        )

    def _may_keep_slot(self, operation: Operation) -> bool:
        ordered = isinstance(_lane(operation.invocation), str)
        return (
            ordered and operation.ticket.lease == self._lease and len(self._kept) < _MAX_KEPT_SLOTS
        )

    def _give_up_slot(self, operation_id: str) -> None:
        with self._changed:
            if operation_id in self._kept:
                self._scheduler.leave(self._kept.pop(operation_id))


def _lane(invocation: Invocation) -> Hashable:
    """A conversation's id, or else a lane that only this operation's redeliveries share."""
    ordered = invocation.method.startswith("session/") and invocation.method != CANCEL
    if ordered and invocation.conversation_id:
        return invocation.conversation_id
    return "operation", invocation.operation_id
