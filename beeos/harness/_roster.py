"""The operations in progress: their workers, their deadlines, and the drain at a stop.

One thread sleeps until the next deadline, the end of a cancelled handler's grace, or the end of
the wait for a delivery that went back to Cloud.
"""

from __future__ import annotations

import math
import threading
from functools import partial

from .._net.clock import steady
from .._threads import Job, Pool, join, spawn
from ..delivery._intake import Ticket
from ..wire._lease import Lease
from ._run import Run
from ._services import Handler, operation_log

OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "outcome_unknown", "abandoned")

_LAST_WORDS = 3.0  # seconds to report the runs that a stop cuts short
_RETURN_WITHIN = 90.0  # seconds that a conversation waits for a delivery to come back
_MAX_PLACES = 1_024


class Roster:
    def __init__(self, workers: int, cancel_grace: float) -> None:
        self._workers, self._grace = Pool("worker", workers), cancel_grace
        self._thread: threading.Thread | None = None
        lock = threading.Lock()  # guards all below
        self._for_watch, self._for_drain = threading.Condition(lock), threading.Condition(lock)
        self._runs: dict[str, Run] = {}  # in order of arrival
        self._lingering: dict[Run, float] = {}  # over, but the handler goes on; the grace's end
        self._stuck: set[Run] = set()
        # The places of operations that went back to Cloud unstarted, each with the wait's end.
        self._places: dict[str, tuple[Job, float]] = {}
        self._lease: Lease | None = None  # of the newest delivery
        self._wake_at = math.inf
        self._hurried = self._closed = False
        self.outcomes = dict.fromkeys(OUTCOMES, 0)

    def start(self) -> None:
        self._workers.keep_one()
        self._thread = spawn("watch", self._watch)

    def runs(self) -> list[Run]:
        with self._for_watch:
            return list(self._runs.values())

    @property
    def stuck(self) -> int:
        with self._for_watch:
            self._stuck = {run for run in self._stuck if run.in_handler}
            return len(self._stuck)

    def attach(self, operation_id: str, ticket: Ticket) -> bool:
        """Let a second delivery of an operation in progress share the first one's end."""
        with self._for_watch:
            run = self._runs.get(operation_id)
            if run is None or run.tickets[0].lost.is_set():
                return False
            run.tickets.append(ticket)
            return True

    def add(self, run: Run, handler: Handler | None) -> None:
        """With no handler the run only keeps its place in its conversation's order."""
        name, ticket, work = run.invocation.operation_id, run.tickets[0], partial(run.work, handler)
        with self._for_watch:
            if ticket.lease != self._lease:  # Cloud may never return an earlier lease's deliveries
                self._lease = ticket.lease
                self._give_up_places(math.inf)
            self._runs.pop(name, None)
            if run.lane and ticket.delivery["redelivered"]:
                ahead = (each for each in self._runs.values() if each.lane == run.lane)
                run.report.waited_in_line = not all(each.decided for each in ahead)
            self._runs[name] = run
            if name in self._places:
                run.job = self._workers.fill(self._places.pop(name)[0], work)
            elif handler or run.lane:
                run.job = self._workers.submit(work, run.lane or ("operation", name))
            self._wake_by(run.deadline)
        ticket.on_lost = run.let_go
        if ticket.lost.is_set():
            run.let_go()

    def remove(self, run: Run, outcome: str | None) -> None:
        with self._for_watch:
            if self._runs.get(run.invocation.operation_id) is run:
                del self._runs[run.invocation.operation_id]
                if run.lane and run.unstarted and not outcome:
                    self._hold_place(run)
            if run.in_handler:
                self._lingering[run] = steady() + self._grace
                self._wake_by(self._lingering[run])
            if outcome:
                self.outcomes[outcome] += 1
            for ticket in run.tickets:
                (ticket.ack if outcome else ticket.release)()
                ticket.on_lost = lambda: None  # no cycle, so the run is freed at once
            job, run.job = run.job, run.job if run.in_handler else None
            self._for_drain.notify()
        if job and not run.taken:
            self._workers.discard(job)

    def count(self, outcome: str) -> None:
        with self._for_watch:
            self.outcomes[outcome] += 1

    def drain(self, timeout: float, idempotent: set[str]) -> None:
        """Let what has started finish. What has not goes back to Cloud unharmed."""
        for run in reversed(self.runs()):  # last first, so that none moves up and starts
            if not (run.taken or run.decided):
                run.let_go()
        with self._for_drain:
            self._for_drain.wait_for(lambda: self._hurried or not self._runs, timeout)
        for run in self.runs():
            if run.decided:
                continue
            operation_log(run.invocation.operation_id).warning("cut short by the stop")
            if run.in_handler and run.invocation.method not in idempotent:
                run.end(run.report.unknown())
            else:
                run.let_go()
        with self._for_drain:
            self._for_drain.wait_for(lambda: not self._runs, _LAST_WORDS)

    def hurry(self) -> None:
        with self._for_drain:
            self._hurried = True
            self._for_drain.notify()

    def close(self) -> None:
        with self._for_watch:
            self._closed = True
            self._for_watch.notify()
        join(self._thread, 1)
        self._workers.join(1.5)

    def _hold_place(self, run: Run) -> None:
        if run.job and run.tickets[0].lease == self._lease and len(self._places) < _MAX_PLACES:
            until = min(steady() + _RETURN_WITHIN, run.deadline or math.inf)
            self._places[run.invocation.operation_id] = self._workers.hold_place(run.job), until
            self._wake_by(until)

    def _give_up_places(self, now: float) -> None:
        for name, (place, until) in list(self._places.items()):
            if until <= now:
                del self._places[name]
                self._workers.discard(place)

    def _wake_by(self, moment: float | None) -> None:
        if moment is not None and moment < self._wake_at:
            self._wake_at = moment
            self._for_watch.notify()

    def _watch(self) -> None:
        while True:
            with self._for_watch:
                while not self._closed and steady() < self._wake_at:
                    self._for_watch.wait(min(self._wake_at - steady(), 3600))
                if self._closed:
                    return
                now = steady()
                timed = {run: run.deadline for run in self._runs.values() if run.deadline}
                self._give_up_places(now)
                returns = (until for _, until in self._places.values())
                moments = (*timed.values(), *self._lingering.values(), *returns)
                self._wake_at = min(
                    (moment for moment in moments if moment > now), default=math.inf
                )
                deaf = [run for run, moment in self._lingering.items() if moment <= now]
                for run in deaf:
                    del self._lingering[run]
                self._stuck = {run for run in (*self._stuck, *deaf) if run.in_handler}
            for run, moment in timed.items():
                if moment <= now:
                    run.fail("COMMAND_EXPIRED", "the deadline passed")
            for run in deaf:
                if run.in_handler and run.job:
                    replaced = self._workers.write_off(run.job)
                    operation_log(run.invocation.operation_id).error(
                        "its handler still runs %g s after `cancelled` was set; %s",
                        self._grace,
                        "a new worker takes its place" if replaced else "a worker is lost to it",
                    )
