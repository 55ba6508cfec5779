"""The operations in progress: their turns, their deadlines, and the drain at a stop."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from functools import partial
from typing import Container, Hashable

from .._face import core_of
from .._net.clock import steady
from .._scheduler import Scheduler, Turn
from ..delivery._intake import Ticket
from ..journal import Entry
from ..wire import _assumed
from ..wire._assumed import Invocation
from ..wire._lease import Lease
from ..wire._methods import CANCEL
from ._operation import Operation
from ._services import Handler, Services, operation_log
from ._state import UNDECIDED, Event, Phase

OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "outcome_unknown", "abandoned")

_LAST_REPORTS = 3.0  # seconds to report the operations that a stop cuts short
_RETURN_WITHIN = 90.0  # seconds that a conversation waits for a delivery to come back
_MAX_KEPT_TURNS = 1_024


@dataclass
class _Held:
    turn: Turn
    deadline: float  # on the steady clock
    tickets: list[Ticket]  # the first is the one to write under; the rest are duplicates


class Roster:
    def __init__(self, services: Services, scheduler: Scheduler) -> None:
        self._services, self._scheduler = services, scheduler
        self._changed = threading.Condition(threading.RLock())  # guards all below
        self._held: dict[Operation, _Held] = {}  # in order of arrival
        self._by_id: dict[str, Operation] = {}
        self._kept: dict[str, Turn] = {}  # of operations that went back to Cloud unstarted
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
        """The operation takes its turn in its lane, and waits there for `run` or an interrupt."""
        name, lane, deadline = invocation.operation_id, _lane(invocation), math.inf
        if invocation.deadline is not None:
            deadline = core_of(self._services.transport).clock.to_steady(invocation.deadline)
        with self._changed:
            if ticket.lease != self._lease:  # Cloud may never return an earlier lease's deliveries
                self._lease = ticket.lease
                for kept in list(self._kept):
                    self._give_up_turn(kept)
            waited = ticket.delivery["redelivered"] and any(
                held.turn.lane == lane and ahead.phase in UNDECIDED
                for ahead, held in self._held.items()
            )
            operation = Operation(
                self._services, ticket, invocation, entry, self._remove, waited_in_line=waited
            )
            turn = self._kept.pop(name, None) or self._scheduler.enter(lane, name)
            self._held[operation], self._by_id[name] = _Held(turn, deadline, [ticket]), operation
            ticket.lost.watchers.add(operation.release)
        if ticket.lost.is_set():
            operation.release()
        return operation

    def run(self, operation: Operation, handler: Handler) -> None:
        with self._changed:
            held = self._held.get(operation)
            if held:
                expire = partial(operation.fail, "COMMAND_EXPIRED", "the deadline passed")
                self._scheduler.set_timer(operation, held.deadline, expire)
                self._scheduler.run(held.turn, partial(operation.work, handler))

    def count(self, outcome: str) -> None:
        with self._changed:
            self.outcomes[outcome] += 1

    def drain(self, timeout: float, idempotent: Container[str]) -> None:
        """Let what has started finish. What has not goes back to Cloud unharmed."""
        for operation in reversed(self.operations()):  # last first, so that none moves up
            operation.release(Event.DRAIN)
        with self._changed:
            self._changed.wait_for(lambda: self._hurried or not self._held, timeout)
        for operation in self.operations():
            phase = operation.phase
            if phase in UNDECIDED:
                operation_log(operation.id).warning("cut short by the stop")
                if phase is Phase.RUNNING and operation.invocation.method not in idempotent:
                    operation.interrupt(_assumed.unknown(operation.id))
                else:
                    operation.release()
        with self._changed:
            self._changed.wait_for(lambda: not self._held, _LAST_REPORTS)

    def hurry(self) -> None:
        with self._changed:
            self._hurried = True
            self._changed.notify()

    def _remove(self, operation: Operation, outcome: str | None) -> None:
        with self._changed:
            held, name = self._held.pop(operation), operation.id
            newest = self._by_id.get(name) is operation
            if newest:
                del self._by_id[name]
            operation.ticket.lost.watchers.discard(operation.release)  # so that it is freed at once
            self._scheduler.clear_timer(operation)
            if newest and operation.unstarted and self._may_keep_turn(operation):
                self._kept[name] = held.turn
                self._scheduler.run(held.turn, None)
                until = min(steady() + _RETURN_WITHIN, held.deadline)
                self._scheduler.set_timer(name, until, partial(self._give_up_turn, name))
            else:
                self._scheduler.leave(held.turn)
            if outcome:
                self.outcomes[outcome] += 1
            for ticket in held.tickets:
                (ticket.ack if outcome else ticket.release)()
            self._changed.notify()

    def _may_keep_turn(self, operation: Operation) -> bool:
        ordered = isinstance(_lane(operation.invocation), str)
        return (
            ordered and operation.ticket.lease == self._lease and len(self._kept) < _MAX_KEPT_TURNS
        )

    def _give_up_turn(self, operation_id: str) -> None:
        with self._changed:
            if operation_id in self._kept:
                self._scheduler.leave(self._kept.pop(operation_id))


def _lane(invocation: Invocation) -> Hashable:
    """A conversation's id, or else a lane that only this operation's redeliveries share."""
    ordered = invocation.method.startswith("session/") and invocation.method != CANCEL
    return (ordered and invocation.conversation_id) or ("operation", invocation.operation_id)
