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
from typing import TYPE_CHECKING, Any, Callable, Protocol

from typing_extensions import Self

from .. import backoff
from .._threads import Listener, join, spawn
from ..errors import BeeOSError, Cancelled, ConfigError, LeaseLost, LimitError, NetworkError
from ..wire._frames import is_final_close
from ..wire._lease import Lease
from ..wire._redact import scrub
from ..wire._types import ConnectionState
from .caller import LeaseSource
from .clock import steady
from .mailbox import MAX_MESSAGE, Inbox, Outbox
from .transport import Transport

if TYPE_CHECKING:
    from .link import Link


PING_INTERVAL = 30.0
PATIENCE = 10.0  # for a pong, for room in the queue, and for a connection to count as healthy
_GOODBYE = 0.5
_WRITE_AHEAD = 65_536


class Leases(LeaseSource, Protocol):
    _watchers: list[Callable[[], object]]

    def _valid(self) -> Lease | None: ...


class Refused(BeeOSError):
    """Dialling again under this lease is pointless."""


class Socket:
    """A subclass says where to dial, how to greet, and what a message means."""

    def __init__(
        self, name: str, transport: Transport, leases: Leases, reconnect: backoff.BackoffPolicy
    ) -> None:
        self.state: ConnectionState = "disconnected"
        self.error: BeeOSError | None = None  # what ended the last connection
        self._name, self._log = name, logging.getLogger(f"beeos.{name}")
        self._transport, self._leases, self._reconnect = transport, leases, reconnect
        self._state_listeners: list[Callable[..., object]] = []
        self._inbox = Inbox(name, self._wake)
        self._pid = os.getpid()
        self._lock = threading.RLock()  # guards `state` and the five below the condition
        self._changed = threading.Condition(self._lock)
        self._outbox = Outbox()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._lease: Lease | None = None  # the one being served
        self._over = threading.Event()  # set when that lease is lost, or at a stop
        self._bell: socket.socket | None = None  # wakes the thread in select
        # The subclass's own, for the current connection. Times are on the steady clock.
        self._expect_by = self._renew_at = math.inf
        self._secret = ""  # what it showed to the server, which may quote it back

    def on_state(self, listener: Listener) -> Listener:
        """Call `listener(state)` at each change. After "failed", `error` says why."""
        self._state_listeners.append(listener)
        return listener

    def start(self) -> None:
        """Connect in the background whenever there is a lease."""
        with self._changed:
            if self._stopped and self._thread:
                raise ConfigError(f"the {self._name} client is still stopping")
            self._stopped = False
            if self._thread is None:
                self._pid = os.getpid()
                self._thread = spawn(self._name, self._run)

    def stop(self) -> None:
        """Close the socket, giving what is queued half a second to leave. Any thread may call."""
        with self._changed:
            self._stopped, thread = True, self._thread
        self._on_lease()
        join(thread, 5)
        self._inbox.callbacks.join(1)

    def wait(self, timeout: float | None = None) -> None:
        """Wait until connected. Raises the last failure if that does not come about."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.state in ("connected", "failed") or self._stopped, timeout
            )
            if self.state != "connected":
                raise self.error or NetworkError(f"the {self._name} socket is {self.state}")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    # For subclasses. All but `_enqueue` run on the socket's thread.

    def _target(self) -> tuple[str, dict[str, str]]:
        """The URL and headers for one dial, with fresh credentials."""
        raise NotImplementedError

    def _greet(self, link: Link) -> None:
        """Speak first. Call `_connected`, now or from `_receive`, to open the queue."""
        raise NotImplementedError

    def _receive(self, link: Link, message: str | bytes) -> None:
        raise NotImplementedError

    def _write(self, link: Link, item: Any) -> None:
        link.send(item)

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

    def _enqueue(self, item: Any, size: int) -> None:
        if self._pid != os.getpid():
            raise LeaseLost("a socket does not survive a fork; make a new client in the child")
        self._transport._fence()
        if size > MAX_MESSAGE:
            raise LimitError(f"a message holds at most {MAX_MESSAGE >> 20} MiB")
        with self._lock:
            fits = self._outbox.fits(size) or self._wait_for_room(size)
            if self._stopped:
                raise Cancelled(f"the {self._name} client is stopped")
            if self.state == "failed":
                raise NetworkError(f"the {self._name} socket has failed: {self.error}")
            if not fits:
                raise LimitError(f"the {self._name} socket is {self.state} and its queue is full")
            if self._outbox.put(item, size) == 1:
                self._wake()

    def _wait_for_room(self, size: int) -> bool:
        self._changed.wait_for(
            lambda: self._outbox.fits(size) or self.state != "connected", PATIENCE
        )
        return self._outbox.fits(size)

    # The loop

    def _run(self) -> None:
        self._ear, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._leases._watchers.append(self._on_lease)
        try:
            while self._await_lease():
                self._serve()
                with self._changed:
                    self._drop_queue()
                self._set_state("disconnected")
        finally:
            self._leases._watchers.remove(self._on_lease)
            with self._changed:
                self._bell.close()
                self._ear.close()
                self._thread = self._bell = None
                self._outbox = Outbox()

    def _await_lease(self) -> bool:
        with self._changed:
            while not self._stopped:
                self._lease, self._over = self._leases._valid(), threading.Event()
                if self._lease:
                    return True
                self._changed.wait()
            return False

    def _on_lease(self) -> None:
        with self._changed:
            if self._stopped or self._leases._valid() != self._lease:
                self._transport._interrupt(self._over)
                self._wake()
                self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed, contextlib.suppress(OSError):
            if self._bell:
                self._bell.send(b"!")

    def _set_state(self, state: ConnectionState) -> None:
        with self._changed:
            before, self.state = self.state, state
            self._changed.notify_all()
        if state != before:
            self._log.info("the %s socket is %s", self._name, state)
            self._inbox.add(self._state_listeners, 0, state)
        self._inbox.hand_over()

    def _serve(self) -> None:
        """Keep a connection up for as long as this lease lasts."""
        self._set_state("connecting")
        delays, failures = self._reconnect.delays(), 0
        while not self._over.is_set():
            began, delay = steady(), 0.0
            try:
                self._connect()
            except Exception as error:
                if self._over.is_set():
                    return
                ours = isinstance(error, BeeOSError)
                self.error = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
                if self.state == "connected" and steady() - began > PATIENCE:
                    delays, failures = self._reconnect.delays(), 0
                failures += 1
                if isinstance(error, Refused) or failures >= self._reconnect.max_attempts:
                    self._log.error("giving up until the next lease: %s", error)
                    self._set_state("failed")
                    self._over.wait()
                    return
                self._log.warning("the %s socket: %s", self._name, error, exc_info=not ours)
                delay = max(next(delays), self.error.retry_after or 0)
            if self.state == "connected" and not self._over.is_set():
                self._set_state("reconnecting")
            self._over.wait(delay)

    def _connect(self) -> None:
        from .link import dial  # websocket-client loads only now

        self._expect_by = self._renew_at = math.inf
        link = dial(self._transport, *self._target(), self._over, MAX_MESSAGE)
        with link.socket, selectors.DefaultSelector() as selector:
            selector.register(self._ear, selectors.EVENT_READ)
            try:
                self._greet(link)
                self._converse(link, selector)
            except NetworkError as error:
                error.args = (scrub(str(error), [self._secret]),)
                if self._is_final(link.close_code):
                    raise Refused(str(error), code=error.code) from None
                raise
            self._say_goodbye(link, selector)

    def _converse(self, link: Link, selector: selectors.BaseSelector) -> None:
        """Returns at a stop, at the loss of the lease, and when the token is due."""
        ping_at = steady() + PING_INTERVAL
        while not self._over.is_set() and steady() < self._renew_at:
            if self._inbox.full:  # we are the ones not listening
                link.heard_at = steady()
                self._expect_by = max(self._expect_by, steady() + PATIENCE)
            if steady() >= ping_at:
                ping_at = steady() + PING_INTERVAL
                link.ping()
            quiet_since = min(link.heard_at, link.wrote_at if link.unsent else math.inf)
            dead_at = min(quiet_since + PING_INTERVAL + PATIENCE, self._expect_by)
            if steady() >= dead_at:
                raise NetworkError("the server has gone silent", code="timeout", transient=True)
            self._exchange(link, selector, min(ping_at, dead_at, self._renew_at), sending=True)

    def _say_goodbye(self, link: Link, selector: selectors.BaseSelector) -> None:
        deadline = steady() + _GOODBYE
        with contextlib.suppress(NetworkError):
            # Under a lost lease nothing more is sent.
            while (
                self._outbox and self.state == "connected" and self._stopped and steady() < deadline
            ):
                self._exchange(link, selector, steady() + 0.01, sending=True)
            link.say_goodbye()
            while steady() < deadline:
                self._exchange(link, selector, deadline, sending=False)

    def _exchange(
        self, link: Link, selector: selectors.BaseSelector, until: float, *, sending: bool
    ) -> None:
        """Write what can be written, wait for the socket or the bell, and read what has come."""
        sending = sending and self.state == "connected"
        if sending and self._outbox and len(link.unsent) < _WRITE_AHEAD:
            with self._changed:
                items = self._outbox.take(_WRITE_AHEAD)
                self._changed.notify_all()
            for item in items:
                self._write(link, item)
        link.flush()
        listening = not self._inbox.full and len(link.unsent) < 2 * MAX_MESSAGE
        with self._lock:  # a sender fills the queue and rings the bell in one step
            writing = bool(link.unsent or (sending and self._outbox))
        events = selectors.EVENT_READ * listening | selectors.EVENT_WRITE * writing
        if events:
            selector.register(link.socket, events)
        ready = selector.select(max(0.0, until - steady()))
        if events:
            selector.unregister(link.socket)
        try:
            for key, happened in ready:
                if key.fileobj is self._ear:
                    self._ear.recv(4096)
                elif happened & selectors.EVENT_READ:
                    for message in link.read():
                        self._receive(link, message)
        finally:
            self._inbox.hand_over()
