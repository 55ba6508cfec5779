"""The WebSocket loop of the realtime, terminal and canvas clients: dial, talk, wait, dial again.

One thread, named after the client, owns the connection and does all of its reading and writing.
Any thread may queue a message, start or stop. The lease thread comes to say that the lease has
changed. Listeners run on a callback thread.

One lock, `_lock`, which `_changed` also uses, guards `state`, both queues, the thread, `_stopped`,
the lease that is served and the waker. It is never held while waiting on the network.

There are no acknowledgements: what was on its way when a connection broke is lost.
"""

from __future__ import annotations

import contextlib
import logging
import math
import selectors
import socket
import threading
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Hashable, Protocol, TypeVar

from .. import backoff
from .._runtime import Face
from .._runtime.host import Birthplace, steady, wait_in_steps
from .._runtime.threads import CallbackQueue, WatchedEvent, blocking, join, spawn_loop
from ..errors import BeeOSError, Cancelled, ConfigError, LeaseLost, LimitError, NetworkError
from ..wire._answers import Lease
from ..wire._frames import is_final_close
from ..wire._redact import scrub
from ..wire._types import ConnectionState
from .caller import LeaseSource, handled_here
from .http import Http
from .queues import MAX_MESSAGE, Inbox, Outbox

if TYPE_CHECKING:
    from typing_extensions import Self

    from .connection import Connection


PING_INTERVAL = 30.0
PATIENCE = 10.0  # for a pong, for room in the queue, and for a connection to count as healthy
AFTER_REFUSAL = backoff.BackoffPolicy(math.inf, 2_000, 60_000, 2)
_CLOSING_TIME, _LAST_DIAL = 0.5, 2.0
_CLOSE_FRAME_SIZE = 8
_MOMENT = 0.25
_WRITE_AHEAD = 65_536  # bytes moved from the outbox to the connection at a time


class Leases(LeaseSource, Protocol):
    watchers: list[Callable[[], object]]

    def valid(self) -> Lease | None: ...


class Refused(BeeOSError):
    """The server does not want us now, so it is dialled again only slowly."""


class SocketLoop:
    """A subclass says where to dial, how to greet, and what a message means."""

    waits_for_listeners = True  # whether the socket is left unread while they are far behind

    def __init__(
        self, name: str, http: Http, leases: Leases, reconnect: backoff.BackoffPolicy
    ) -> None:
        self.state: ConnectionState = "disconnected"
        self.error: BeeOSError | None = None  # what ended the last connection
        self.name, self._log = name, logging.getLogger(f"beeos.{name}")
        self._http, self._leases, self._reconnect = http, leases, reconnect
        self.state_listeners: list[Callable[..., object]] = []
        self._callbacks = CallbackQueue(name, on_room=self._wake)
        self._birthplace = Birthplace()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._outbox, self._inbox = Outbox(), Inbox(name)
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._lease: Lease | None = None  # the one being served
        self._lease_over = WatchedEvent()  # set when that lease is lost, or at a stop
        self._waker: socket.socket | None = None  # wakes the thread in select
        # The subclass's own, for the current connection. Times are on the steady clock.
        self._expect_by = math.inf  # when the connection is dead, unless the server speaks
        self._renew_at = math.inf  # when to dial again for a new token
        self._ping_at = math.inf
        self._secret = ""  # what it showed to the server, which may quote it back

    @property
    def has_busy_listeners(self) -> bool:
        return self._callbacks.is_busy

    def reopen(self) -> None:
        """Take messages again after a stop, as before the first start."""
        with self._changed:
            self._stopped, self._birthplace = False, Birthplace()

    def start(self) -> None:
        with self._changed:
            if self._stopped and self._thread:
                raise ConfigError(f"the {self.name} client is still stopping")
            self._stopped = False
            if self._thread is None:
                self._birthplace = Birthplace()
                self._thread = spawn_loop(self.name, self._run)

    def stop(self) -> None:
        with self._changed:
            if self._thread and not self._stopped and self._leases.valid():
                self._changed.wait_for(self._has_nothing_to_wait_for, _LAST_DIAL)
            self._stopped, thread = True, self._thread
            if thread is None:
                self._drop_queue()
        self._on_lease()
        join(thread, 5)
        self._callbacks.join(1)

    def _has_nothing_to_wait_for(self) -> bool:
        """At a stop, a queue waits for a connection that is being made."""
        return not self._outbox or self.state in ("connected", "failed")

    def wait(self, timeout: float | None) -> None:
        def is_decided() -> bool:
            return self.state in ("connected", "failed") or self._stopped

        with self._changed:
            wait_in_steps(partial(self._changed.wait_for, is_decided), timeout)
            if self.state != "connected":
                raise self.error or NetworkError(f"the {self.name} socket is {self.state}")

    def take(self, timeout: float | None, most: float = 1) -> list[Any]:
        """What `_keep` was given. Nothing after `timeout`, or once the client is stopped."""
        with self._changed:
            has_news = partial(self._changed.wait_for, lambda: self._inbox or self._stopped)
            wait_in_steps(has_news, timeout)
            was_full, items = self._inbox.is_full, self._inbox.take(most)
            if was_full and not self._inbox.is_full:
                self._wake()
            return items

    # For subclasses. All but `enqueue` and `await_short_queue` run on the socket's thread.

    def _target(self) -> tuple[str, dict[str, str]]:
        """The URL and headers for one dial, with fresh credentials."""
        raise NotImplementedError

    def _greet(self, connection: Connection) -> None:
        """Speak first. Call `_connected`, now or from `_receive`, to open the queue."""
        raise NotImplementedError

    def _receive(self, connection: Connection, message: str | bytes) -> None:
        raise NotImplementedError

    def _write(self, connection: Connection, item: Any) -> None:
        connection.send(item)

    def _hand_over(
        self, connection: Connection, selector: selectors.BaseSelector
    ) -> Connection | None:
        """The token is due. Give a connection that has taken over, or None to close and dial."""
        return None

    def _on_broken(self, connection: Connection, error: Exception) -> None:
        """Learn from the error that ends a connection."""

    def _is_final(self, close_code: int | None) -> bool:
        return close_code == 1008 or is_final_close(close_code)

    def _drop_queue(self) -> None:
        """What was queued under one lease does not leave under the next."""
        if self._outbox:
            self._report_unsent(f"{len(self._outbox)} queued messages")
        self._outbox = Outbox()

    def _report_unsent(self, what: str) -> None:
        cause = f" ({self.error})" if self.error else ""
        self.error = NetworkError(f"the {self.name} socket closed without sending {what}{cause}")
        self._log.warning("%s", self.error)

    def _connected(self) -> None:
        self.error = None
        self._set_state("connected")

    def _keep(self, item: Any, size: int) -> None:
        with self._changed:
            if not self._inbox:
                self._changed.notify_all()
            self._inbox.put(item, size)

    def _renew_within(self, lifetime: float) -> None:
        self._renew_at = min(self._renew_at, steady() + max(1.0, lifetime * 0.8))

    def enqueue(self, item: Any, size: int, lane: Hashable = None) -> None:
        """The items of one lane leave in order, and lanes take turns."""
        if self._birthplace.forked:
            raise LeaseLost("a socket does not survive a fork; make a new client in the child")
        if work := handled_here(self._http):
            work.check_delivery()
        if size > MAX_MESSAGE:
            raise LimitError(f"a message holds at most {MAX_MESSAGE >> 20} MiB")
        with self._lock:
            fits = self._outbox.fits(size, lane) or self._wait_for_room(size, lane)
            if self._stopped:
                raise Cancelled(f"the {self.name} client is stopped")
            if self.state == "failed":
                raise NetworkError(f"the {self.name} socket has failed: {self.error}")
            if not fits:
                raise LimitError(f"the {self.name} socket is {self.state} and its queue is full")
            if self._outbox.put(item, size, lane) == 1:  # with more queued, it is awake already
                self._wake()

    def await_short_queue(self, lane: Hashable = None) -> None:
        """For a sender that can pause. Raises LimitError if the lane stays long for a moment."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._outbox.is_short(lane), _MOMENT):
                raise LimitError(f"the {self.name} socket is behind")

    def _wait_for_room(self, size: int, lane: Hashable) -> bool:
        self._changed.wait_for(
            lambda: self._outbox.fits(size, lane) or self.state != "connected", PATIENCE
        )
        return self._outbox.fits(size, lane)

    # The loop

    def _run(self) -> None:
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._leases.watchers.append(self._on_lease)
        try:
            while self._await_lease():
                self._serve()
                with self._changed:
                    self._drop_queue()
                self._set_state("disconnected")
        finally:
            self._leases.watchers.remove(self._on_lease)
            with self._changed:
                self._waker.close()
                self._wakeups.close()
                self._waker = None
                self._drop_queue()
        with self._changed:
            self._thread = None

    def _await_lease(self) -> bool:
        with self._changed:
            while not self._stopped:
                self._lease, self._lease_over = self._leases.valid(), WatchedEvent()
                if self._lease:
                    return True
                self._changed.wait()
            return False

    def _on_lease(self) -> None:
        with self._changed:
            if self._stopped or self._leases.valid() != self._lease:
                self._lease_over.set()
                self._wake()
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed, contextlib.suppress(OSError):
            if self._waker:
                self._waker.send(b"!")

    @property
    def _held_back(self) -> bool:
        return self._inbox.holds_back or (self.waits_for_listeners and self._callbacks.full)

    def _set_state(self, state: ConnectionState) -> None:
        with self._changed:
            before, self.state = self.state, state
            self._changed.notify_all()
        if state != before:
            self._log.info("the %s socket is %s", self.name, state)
            if self.waits_for_listeners:
                self._callbacks.post(self.state_listeners, state)
            elif self.state_listeners:
                self._callbacks.post_or_drop(self.state_listeners, state)

    def _serve(self) -> None:
        """Keep a connection up for as long as this lease lasts."""
        self._set_state("connecting")
        delays, slow_delays, failures = self._reconnect.delays(), AFTER_REFUSAL.delays(), 0
        while not self._lease_over.is_set():
            began, delay = steady(), 0.0
            try:
                self._connect()
            except Exception as error:
                if self._lease_over.is_set():
                    return
                unexpected = not isinstance(error, BeeOSError)
                self.error = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
                if self.state == "connected" and steady() - began > PATIENCE:
                    delays, slow_delays = self._reconnect.delays(), AFTER_REFUSAL.delays()
                    failures = 0
                failures += 1
                if failures >= self._reconnect.max_attempts:
                    self._log.error("giving up until the next lease: %s", error)
                    self._set_state("failed")
                    self._lease_over.wait()
                    return
                newly_refused = isinstance(error, Refused) and self.state != "failed"
                is_news = (failures == 1 or newly_refused) and not isinstance(error, Cancelled)
                level = logging.WARNING if is_news else logging.DEBUG  # a stop cancels a dial
                said = "the %s socket is down, and is dialled again until it is up: %s"
                self._log.log(level, said, self.name, error, exc_info=unexpected)
                delay = max(next(delays), self.error.retry_after or 0)
                if isinstance(error, Refused):
                    delay = max(delay, next(slow_delays))
                    self._set_state("failed")  # until a dial succeeds
            if self.state == "connected" and not self._lease_over.is_set():
                self._set_state("reconnecting")
            self._lease_over.wait(delay)

    def _connect(self) -> None:
        from .connection import dial  # websocket-client loads only now

        self._expect_by = self._renew_at = math.inf
        connection = dial(self._http, *self._target(), self._lease_over, MAX_MESSAGE)
        self._ping_at = steady() + PING_INTERVAL
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._wakeups, selectors.EVENT_READ)
                self._greet(connection)
                self._converse(connection, selector)
                while successor := self._hand_over(connection, selector):
                    connection.socket.close()
                    connection = successor
                    self._converse(connection, selector)
                self._close_politely(connection, selector)
        except Exception as error:
            self._on_broken(connection, error)
            if isinstance(error, NetworkError):
                error.args = (scrub(str(error), [self._secret]),)
                if self._is_final(connection.close_code):
                    raise Refused(str(error), code=error.code) from None
            raise
        finally:
            connection.socket.close()

    def _converse(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        """Returns at a stop, at the loss of the lease, and when the token is due."""
        while not self._lease_over.is_set() and steady() < self._renew_at:
            if self._held_back:  # we have stopped reading, so silence is not the server's fault
                connection.heard_at = steady()
                self._expect_by = max(self._expect_by, steady() + PATIENCE)
            if steady() >= self._ping_at:
                self._ping_at = steady() + PING_INTERVAL
                connection.ping()
            quiet_since = connection.heard_at
            if connection.unsent:  # a server that takes nothing is as dead as a silent one
                quiet_since = min(quiet_since, connection.wrote_at)
            dead_at = min(quiet_since + PING_INTERVAL + PATIENCE, self._expect_by)
            if steady() >= dead_at:
                raise NetworkError("the server has gone silent", code="timeout", transient=True)
            until = min(self._ping_at, dead_at, self._renew_at)
            self._pump(connection, selector, until, sending=True)

    def _close_politely(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        deadline = steady() + _CLOSING_TIME
        with contextlib.suppress(NetworkError):
            # At a stop, what is queued may still leave. Under a lost lease it may not.
            while (
                self._outbox and self.state == "connected" and self._stopped and steady() < deadline
            ):
                self._pump(connection, selector, steady() + 0.01, sending=True)
            connection.send_close()
            while steady() < deadline:
                self._pump(connection, selector, deadline, sending=False)
        if len(connection.unsent) > _CLOSE_FRAME_SIZE:
            self._report_unsent(f"its last {len(connection.unsent)} bytes")

    def _pump(
        self,
        connection: Connection,
        selector: selectors.BaseSelector,
        until: float,
        *,
        sending: bool,
    ) -> None:
        """Write what can be written, wait for the socket or a wake-up, and read what has come."""
        sending = sending and self.state == "connected"
        if sending and self._outbox and len(connection.unsent) < _WRITE_AHEAD:
            with self._changed:
                items = self._outbox.take(_WRITE_AHEAD)
                self._changed.notify_all()
            for item in items:
                self._write(connection, item)
        connection.flush()
        listening = not self._held_back and len(connection.unsent) < 2 * MAX_MESSAGE
        with self._lock:  # a sender fills the queue and wakes us in one step
            writing = bool(connection.unsent or (sending and self._outbox))
        events = 0
        if listening:
            events |= selectors.EVENT_READ
        if writing:
            events |= selectors.EVENT_WRITE
        if events:
            selector.register(connection.socket, events)
        if not listening:
            until = min(until, steady() + _MOMENT)  # the inbox stops holding back by itself
        ready = selector.select(max(0.0, until - steady()))
        if events:
            selector.unregister(connection.socket)
        for key, happened in ready:
            if key.fileobj is self._wakeups:
                self._wakeups.recv(4096)
            elif happened & selectors.EVENT_READ:
                for message in connection.read():
                    self._receive(connection, message)


_Loop = TypeVar("_Loop", bound=SocketLoop, covariant=True)
_OnState = TypeVar("_OnState", bound=Callable[[ConnectionState], object])


class Socket(Face[_Loop]):
    """What the three public socket clients share."""

    @property
    def state(self) -> ConnectionState:
        """Such as "connected", "reconnecting" or "failed"."""
        return self._core.state

    @property
    def error(self) -> BeeOSError | None:
        """What ended the last connection, until the next one is made."""
        return self._core.error

    def on_state(self, listener: _OnState) -> _OnState:
        """Call `listener(state)` at each change. At "failed", `error` says why."""
        self._core.state_listeners.append(blocking(listener))
        return listener

    def start(self) -> None:
        """Connect in the background whenever there is a lease."""
        self._core.start()

    def stop(self) -> None:
        """Close the socket. Any thread may call.

        What is queued gets 2 s for a connection and half a second to leave. If some of it does
        not, a warning and `error` say so.
        """
        self._core.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until connected. Raises the last failure if that does not come about."""
        self._core.wait(timeout)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
