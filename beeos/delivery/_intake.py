"""Reads deliveries from Cloud, and keeps a bounded number of them ours until they are done.

Each delivery becomes a ticket, bound to the lease that it was read under. A ticket is in `_working`
until its owner acknowledges or releases it, and an acknowledged one is in `_unacked` until Cloud
has been told. Both kinds are renewed, or else Cloud would deliver them again.

The `reader` thread long-polls and hands out tickets. The `renewer` thread renews and acknowledges
them in batches. Any thread may finish a ticket, and the lease thread comes when the lease changes.

The conditions `_for_reader` and `_for_renewer` share one lock. It guards the two tables, `_wanted`
and `_closing`. It is not held during a request, or while `receive` or a ticket's watchers run, but
`capacity()` is called under it. `_renew_at` and `_ack_at` are set under it, except by the renewer,
which is their only reader. `_strays_until` is only ever set whole, by any thread.
"""

from __future__ import annotations

import logging
import math
import threading
from typing import Callable

from .. import lease
from .._net.caller import Pinned, Scope
from .._net.http import Transport
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.threads import WatchedEvent, join, spawn_loop
from ..backoff import ONCE, PERSISTENT
from ..errors import BeeOSError, Cancelled, ConfigError, LeaseLost, LimitError
from ..wire._assumed import LEASE_REFUSED
from ..wire._types import Delivery
from ._client import Client

log = logging.getLogger("beeos.delivery")

RETURN_WITHIN = 90.0  # seconds in which Cloud delivers again what nobody renews

_GATHER = 0.05  # seconds that an ack, or a read during a backlog, waits to make a larger batch
_MAX_UNACKED = 512
_FEWER_FOR = 600.0  # seconds of smaller reads after one that was too large, until it has come again
_REPEAT_AFTER = 30.0  # seconds before the same failure is logged again


class Ticket:
    """One delivery in our hands, until `ack`, `release` or its loss."""

    def __init__(
        self,
        delivery: Delivery,
        source: Pinned,
        finish: Callable[[Ticket, bool], None],
        queued_after: float,
    ) -> None:
        self._source, self._finish = source, finish
        self.delivery, self.lease = delivery, source.lease
        self.id = delivery["deliveryId"]
        self.queued_after = queued_after  # on the steady clock, unless it is a redelivery
        self.lost = WatchedEvent()

    def current(self) -> lease.Lease:
        if self.lost.is_set():
            raise LeaseLost("this delivery is no longer ours")
        return self._source.current()

    def ack(self) -> None:
        self._finish(self, True)

    def release(self) -> None:
        """Stop renewing it, so that Cloud delivers it again."""
        self._finish(self, False)


class Intake:
    """`receive` runs on the reader and must not block. `capacity()` deliveries are held at most.

    One intake is started once.
    """

    def __init__(
        self,
        transport: Transport,
        leases: lease.Client,
        receive: Callable[[Ticket], object],
        *,
        capacity: Callable[[], int],
        read_count: int = 32,
        block: float = 5.0,
        idle_delay: float = 0.5,
        renew_interval: float = 20.0,
        detect_proxies: bool = False,
        on_error: Callable[[Exception], object] = lambda error: None,
    ) -> None:
        if min(capacity(), read_count) < 1 or renew_interval <= 0 or min(block, idle_delay) < 0:
            raise ConfigError("counts and the renew interval must be positive, times not negative")
        self._transport, self._leases, self._receive = transport, core_of(leases), receive
        self._capacity, self._read_count, self._block = capacity, read_count, block
        self._idle_delay, self._renew_interval = idle_delay, renew_interval
        self._detect_proxies, self._on_error = detect_proxies, on_error
        self._paused, self._closed = WatchedEvent(), WatchedEvent()
        self._last_logged: dict[str, tuple[str, float]] = {}
        lock = threading.Lock()
        self._for_reader = threading.Condition(lock)
        self._for_renewer = threading.Condition(lock)
        self._working: dict[str, Ticket] = {}
        self._unacked: dict[str, Ticket] = {}
        self._wanted = 1  # the room that the reader waits for
        self._renew_at = self._ack_at = 0.0
        self._emptied_at = -math.inf  # when the last read began that left Cloud's queue empty
        self._strays_until = -math.inf  # until when a delivery may be neither here nor in the queue
        self._closing = False
        self._reader: threading.Thread | None = None
        self._renewer: threading.Thread | None = None

    def start(self, on_fatal: Callable[[BeeOSError], object]) -> None:
        self._leases.watchers.append(self._on_lease)
        self._renewer = spawn_loop("renewer", self._renew_and_ack, on_fatal)
        self._reader = spawn_loop("reader", self._read, on_fatal)

    def pause(self) -> None:
        """Read no more, an open long poll included. What is held is still renewed."""
        self._paused.set()
        with self._for_reader:
            self._for_reader.notify()
        join(self._reader, 5)

    def notice_room(self) -> None:
        """Call this when `capacity()` has grown."""
        with self._for_reader:
            self._for_reader.notify()

    def close(self) -> None:
        """Send the last acknowledgements, and let go of the rest."""
        with self._for_renewer:
            self._closing = True
            self._for_renewer.notify()
        join(self._renewer, 3)
        self._closed.set()
        join(self._renewer, 1)
        if self._on_lease in self._leases.watchers:
            self._leases.watchers.remove(self._on_lease)
        self._lose(lambda ticket: True)

    def _room(self) -> int:
        if len(self._unacked) >= _MAX_UNACKED:
            return 0
        return self._capacity() - len(self._working)

    def _read(self) -> None:
        delays, backlog = PERSISTENT.delays(), False
        fewer, fewer_until, served = 1, 0.0, None
        while True:
            held, count = self._wait_for_room(backlog)
            if self._paused.is_set():
                return
            if held is None:
                continue
            if held != served:  # an earlier process or lease may have left deliveries out
                served = held
                self._expect_strays()
            began = steady()
            if began < fewer_until:
                count = min(count, fewer)
            try:
                deliveries = self._client(held, self._paused).read(count=count, block=self._block)
            except BeeOSError as error:
                self._expect_strays()  # the lost answer may have held some
                if isinstance(error, LimitError):
                    fewer, fewer_until = max(count // 8, 1), steady() + _FEWER_FOR
                self._report("reading deliveries", error)
                self._pause_reading(max(next(delays), error.retry_after or 0), held)
                continue
            delays, backlog = PERSISTENT.delays(), len(deliveries) >= count
            self._admit(deliveries, held)
            if not backlog:
                self._emptied_at = began
            if not deliveries and steady() - began < max(self._block / 2, 0.05):
                self._pause_reading(self._idle_delay, held)  # Cloud did not hold the poll

    def _wait_for_room(self, backlog: bool) -> tuple[lease.Lease | None, int]:
        if self._leases.valid() is None:
            self._leases.heartbeat_soon()
        with self._for_reader:
            if backlog:  # one read for many deliveries costs less than one for each
                self._wanted = min(self._read_count, self._capacity() // 2)
                self._for_reader.wait_for(self._can_read, _GATHER)
            self._wanted = 1
            self._for_reader.wait_for(self._can_read)
            return self._leases.valid(), max(1, min(self._read_count, self._room()))

    def _can_read(self) -> object:
        return self._paused.is_set() or (self._room() >= self._wanted and self._leases.valid())

    def _pause_reading(self, seconds: float, held: lease.Lease) -> None:
        with self._for_reader:
            self._for_reader.wait_for(
                lambda: self._paused.is_set() or self._leases.valid() != held, seconds
            )

    def _admit(self, deliveries: list[Delivery], held: lease.Lease) -> None:
        tickets = []
        with self._for_renewer:
            if self._leases.valid() != held:
                self._expect_strays()
                return
            if deliveries and not (self._working or self._unacked):
                self._renew_at = steady() + self._renew_interval
                self._for_renewer.notify()
            # An empty queue shows that a prompt is new only if no stray was out at the time.
            queued_after = -math.inf if self._emptied_at < self._strays_until else self._emptied_at
            for delivery in deliveries:
                ticket = Ticket(delivery, Pinned(self._leases, held), self._finish, queued_after)
                if ticket.id not in self._working and ticket.id not in self._unacked:
                    self._working[ticket.id] = ticket
                    tickets.append(ticket)
        for ticket in tickets:
            try:
                self._receive(ticket)
            except Exception:
                log.exception("delivery %s is left for later", ticket.id)
                ticket.release()

    def _expect_strays(self) -> None:
        """Until a stray delivery is back, a duplicate of it would pass for a new operation."""
        self._strays_until = steady() + RETURN_WITHIN

    def _finish(self, ticket: Ticket, acknowledge: bool) -> None:
        with self._for_renewer:
            if self._working.get(ticket.id) is not ticket:
                return
            del self._working[ticket.id]
            if acknowledge:
                self._unacked[ticket.id] = ticket
                if len(self._unacked) == 1:
                    self._ack_at = steady() + _GATHER
                    self._for_renewer.notify()
            else:
                self._expect_strays()
            if self._room() >= self._wanted:
                self._for_reader.notify()

    def _renew_and_ack(self) -> None:
        delays = PERSISTENT.delays()
        while True:
            with self._for_renewer:
                self._wait_until_due()
                if self._closed.is_set() or (self._closing and not self._unacked):
                    return
                renewing = not self._closing and self._renew_at <= steady()
                tickets = list(self._unacked.values())
                if renewing:
                    tickets += self._working.values()
            if not tickets:
                continue
            try:
                if renewing:
                    self._renew(tickets)
                else:
                    self._ack(tickets)
                delays = PERSISTENT.delays()
            except BeeOSError as error:
                self._report("renewing" if renewing else "acknowledging", error)
                delay = max(next(delays), error.retry_after or 0)
                if renewing:
                    self._renew_at = steady() + min(delay, self._renew_interval / 2)
                elif error.transient or error.status == 401:
                    self._ack_at = steady() + delay
                    if self._closing:
                        self._closed.wait(delay)
                else:
                    self._forget(tickets)

    def _wait_until_due(self) -> None:
        """With the lock held, wait until it is time to renew, to acknowledge or to close."""
        while not self._closing:
            due = min(self._renew_at, self._ack_at) if self._unacked else self._renew_at
            if not (self._working or self._unacked):
                self._for_renewer.wait()
            elif due > steady():
                self._for_renewer.wait(due - steady())
            else:
                return

    def _renew(self, tickets: list[Ticket]) -> None:
        began = steady()
        client = self._client(tickets[0].lease, self._closed)
        gone = set(client.renew(ticket.id for ticket in tickets)["notPending"])
        # However slow it was, acks get their turn before the next one.
        self._renew_at = max(began + self._renew_interval, steady() + _GATHER)
        if gone:
            self._lose(lambda ticket: ticket.id in gone and ticket in tickets)

    def _ack(self, tickets: list[Ticket]) -> None:
        self._client(tickets[0].lease, self._closed).ack(ticket.id for ticket in tickets)
        self._forget(tickets)

    def _client(self, held: lease.Lease, stop: WatchedEvent) -> Client:
        return Client(
            self._transport, Scope(Pinned(self._leases, held), stop, ONCE, self._detect_proxies)
        )

    def _forget(self, tickets: list[Ticket]) -> None:
        with self._for_reader:
            for ticket in tickets:
                if self._unacked.get(ticket.id) is ticket:
                    del self._unacked[ticket.id]
            self._ack_at = steady() + _GATHER
            self._for_reader.notify()

    def _on_lease(self) -> None:
        held = self._leases.valid()
        self._lose(lambda ticket: ticket.lease != held)

    def _lose(self, affected: Callable[[Ticket], bool]) -> None:
        with self._for_reader:
            lost = [ticket for ticket in self._working.values() if affected(ticket)]
            for ticket in lost:
                del self._working[ticket.id]
                self._expect_strays()
            self._unacked = {key: t for key, t in self._unacked.items() if not affected(t)}
            self._for_reader.notify()
        for ticket in reversed(lost):  # or a freed worker could start one that is about to be lost
            ticket.lost.set()

    def _report(self, doing: str, error: BeeOSError) -> None:
        if error.status in LEASE_REFUSED:
            self._leases.heartbeat_soon()
        if not isinstance(error, (Cancelled, LeaseLost)):
            said, now = f"{doing} failed: {error}", steady()
            before, when = self._last_logged.get(doing, ("", 0.0))
            if said != before or now - when > _REPEAT_AFTER:
                self._last_logged[doing] = said, now
                log.warning("%s", said)
            self._on_error(error)
