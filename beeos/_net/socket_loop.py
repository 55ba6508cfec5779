"""The one WebSocket loop: dial, converse, back off, dial again.

One thread owns the connection and does all of its reading and writing. Callbacks run on another.
There are no acknowledgements: what was on its way when a connection broke is lost.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import selectors
import socket
import threading
from typing import TYPE_CHECKING, Any, Callable, Protocol, TypeVar

from .. import backoff
from .._callbacks import blocking
from .._face import Face
from .._threads import Stop, join, spawn_loop
from ..errors import BeeOSError, Cancelled, ConfigError, LeaseLost, LimitError, NetworkError
from ..wire._frames import is_final_close
from ..wire._lease import Lease
from ..wire._redact import scrub
from ..wire._types import ConnectionState
from .clock import steady
from .http import Http
from .mailbox import MAX_MESSAGE, Inbox, Outbox
from .scope import LeaseSource, check_fence

if TYPE_CHECKING:
    from typing_extensions import Self

    from .connection import Connection

PING_INTERVAL = 30.0
PATIENCE = 10.0  # for a pong, for room in the queue, and for a connection to count as healthy
_CLOSING_TIME = 0.5
_WRITE_AHEAD = 65_536


class Leases(LeaseSource, Protocol):
    watchers: list[Callable[[], object]]

    def valid(self) -> Lease | None: ...


class Refused(BeeOSError):
    """Dialling again under this lease is pointless."""


class SocketLoop:
    """A subclass says where to dial, how to greet, and what a message means."""

    def __init__(
        self, name: str, http: Http, leases: Leases, reconnect: backoff.BackoffPolicy
    ) -> None:
        self.state: ConnectionState = "disconnected"
        self.error: BeeOSError | None = None  # what ended the last connection
        self.name, self._log = name, logging.getLogger(f"beeos.{name}")
        self._http, self._leases, self._reconnect = http, leases, reconnect
        self.state_listeners: list[Callable[..., object]] = []
        self._inbox = Inbox(name, self._wake)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # guards `state` and the five below the condition
        self._changed = threading.Condition(self._lock)
        self._outbox = Outbox()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._lease: Lease | None = None  # the one being served
        self._lease_over = Stop()  # set when that lease is lost, or at a stop
        self._waker: socket.socket | None = None  # wakes the thread in select
        # The subclass's own, for the current connection. Times are on the steady clock.
        self._expect_by = self._renew_at = math.inf
        self._secret = ""  # what it showed to the server, which may quote it back

    def reopen(self) -> None:
        """Take messages again after a stop, as before the first start."""
        with self._changed:
            self._stopped, self._pid = False, os.getpid()

    def start(self) -> None:
        with self._changed:
            if self._stopped and self._thread:
                raise ConfigError(f"the {self.name} client is still stopping")
            self._stopped = False
            if self._thread is None:
                self._pid = os.getpid()
                self._thread = spawn_loop(self.name, self._run)

    def stop(self) -> None:
        with self._changed:
            self._stopped, thread = True, self._thread
        self._on_lease()
        join(thread, 5)
        self._inbox.callbacks.join(1)

    def wait(self, timeout: float | None) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: self.state in ("connected", "failed") or self._stopped, timeout
            )
            if self.state != "connected":
                raise self.error or NetworkError(f"the {self.name} socket is {self.state}")

    # For subclasses. All but `enqueue` run on the socket's thread.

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

    def _is_final(self, close_code: int | None) -> bool:
        return close_code == 1008 or is_final_close(close_code)

    def _drop_queue(self) -> None:
        """What was queued under one lease does not leave under the next."""
        self._outbox = Outbox()

    def _connected(self) -> None:
        self.error = None
        self._set_state("connected")

    def _renew_within(self, lifetime: float) -> None:
        self._renew_at = min(self._renew_at, steady() + max(1.0, lifetime * 0.8))

    def enqueue(self, item: Any, size: int) -> None:
        if self._pid != os.getpid():
            raise LeaseLost("a socket does not survive a fork; make a new client in the child")
        check_fence(self._http, leased=False)
        if size > MAX_MESSAGE:
            raise LimitError(f"a message holds at most {MAX_MESSAGE >> 20} MiB")
        with self._lock:
            fits = self._outbox.fits(size) or self._wait_for_room(size)
            if self._stopped:
                raise Cancelled(f"the {self.name} client is stopped")
            if self.state == "failed":
                raise NetworkError(f"the {self.name} socket has failed: {self.error}")
            if not fits:
                raise LimitError(f"the {self.name} socket is {self.state} and its queue is full")
            if self._outbox.put(item, size) == 1:
                self._wake()

    def _wait_for_room(self, size: int) -> bool:
        self._changed.wait_for(
            lambda: self._outbox.fits(size) or self.state != "connected", PATIENCE
        )
        return self._outbox.fits(size)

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
                self._waker, self._outbox = None, Outbox()
        with self._changed:
            self._thread = None

    def _await_lease(self) -> bool:
        with self._changed:
            while not self._stopped:
                self._lease, self._lease_over = self._leases.valid(), Stop()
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

    def _set_state(self, state: ConnectionState) -> None:
        with self._changed:
            before, self.state = self.state, state
            self._changed.notify_all()
        if state != before:
            self._log.info("the %s socket is %s", self.name, state)
            self._inbox.add(self.state_listeners, 0, state)
        self._inbox.hand_over()

    def _serve(self) -> None:
        """Keep a connection up for as long as this lease lasts."""
        self._set_state("connecting")
        delays, failures = self._reconnect.delays(), 0
        while not self._lease_over.is_set():
            began, delay = steady(), 0.0
            try:
                self._connect()
            except Exception as error:
                if self._lease_over.is_set():
                    return
                ours = isinstance(error, BeeOSError)
                self.error = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
                if self.state == "connected" and steady() - began > PATIENCE:
                    delays, failures = self._reconnect.delays(), 0
                failures += 1
                if isinstance(error, Refused) or failures >= self._reconnect.max_attempts:
                    self._log.error("giving up until the next lease: %s", error)
                    self._set_state("failed")
                    self._lease_over.wait()
                    return
                level = logging.WARNING if failures == 1 else logging.DEBUG
                said = "the %s socket is down, and is dialled again until it is up: %s"
                self._log.log(level, said, self.name, error, exc_info=not ours)
                delay = max(next(delays), self.error.retry_after or 0)
            if self.state == "connected" and not self._lease_over.is_set():
                self._set_state("reconnecting")
            self._lease_over.wait(delay)

    def _connect(self) -> None:
        from .connection import dial  # websocket-client loads only now

        self._expect_by = self._renew_at = math.inf
        connection = dial(self._http, *self._target(), self._lease_over, MAX_MESSAGE)
        with contextlib.closing(connection.socket), selectors.DefaultSelector() as selector:
            selector.register(self._wakeups, selectors.EVENT_READ)
            try:
                self._greet(connection)
                self._converse(connection, selector)
            except NetworkError as error:
                error.args = (scrub(str(error), [self._secret]),)
                if self._is_final(connection.close_code):
                    raise Refused(str(error), code=error.code) from None
                raise
            self._close_politely(connection, selector)

    def _converse(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        """Returns at a stop, at the loss of the lease, and when the token is due."""
        ping_at = steady() + PING_INTERVAL
        while not self._lease_over.is_set() and steady() < self._renew_at:
            if self._inbox.full:  # we are the ones not listening
                connection.heard_at = steady()
                self._expect_by = max(self._expect_by, steady() + PATIENCE)
            if steady() >= ping_at:
                ping_at = steady() + PING_INTERVAL
                connection.ping()
            quiet_since = min(
                connection.heard_at, connection.wrote_at if connection.unsent else math.inf
            )
            dead_at = min(quiet_since + PING_INTERVAL + PATIENCE, self._expect_by)
            if steady() >= dead_at:
                raise NetworkError("the server has gone silent", code="timeout", transient=True)
            self._pump(connection, selector, min(ping_at, dead_at, self._renew_at), sending=True)

    def _close_politely(self, connection: Connection, selector: selectors.BaseSelector) -> None:
        deadline = steady() + _CLOSING_TIME
        with contextlib.suppress(NetworkError):
            # Under a lost lease nothing more is sent.
            while (
                self._outbox and self.state == "connected" and self._stopped and steady() < deadline
            ):
                self._pump(connection, selector, steady() + 0.01, sending=True)
            connection.send_close()
            while steady() < deadline:
                self._pump(connection, selector, deadline, sending=False)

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
        listening = not self._inbox.full and len(connection.unsent) < 2 * MAX_MESSAGE
        with self._lock:  # a sender fills the queue and wakes us in one step
            writing = bool(connection.unsent or (sending and self._outbox))
        events = selectors.EVENT_READ * listening | selectors.EVENT_WRITE * writing
        if events:
            selector.register(connection.socket, events)
        ready = selector.select(max(0.0, until - steady()))
        if events:
            selector.unregister(connection.socket)
        try:
            for key, happened in ready:
                if key.fileobj is self._wakeups:
                    self._wakeups.recv(4096)
                elif happened & selectors.EVENT_READ:
                    for message in connection.read():
                        self._receive(connection, message)
        finally:
            self._inbox.hand_over()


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
        """Call `listener(state)` at each change. After "failed", `error` says why."""
        self._core.state_listeners.append(blocking(listener))
        return listener

    def start(self) -> None:
        """Connect in the background whenever there is a lease."""
        self._core.start()

    def stop(self) -> None:
        """Close the socket, giving what is queued half a second to leave. Any thread may call."""
        self._core.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until connected. Raises the last failure if that does not come about."""
        self._core.wait(timeout)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
