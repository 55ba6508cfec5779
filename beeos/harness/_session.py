"""One start to its stop. It builds the parts in order, and a thread ends them in reverse."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from functools import partial
from typing import Any

from .._face import core_of
from .._scheduler import Scheduler
from .._threads import spawn
from ..delivery._intake import Intake
from ..errors import BeeOSError, StateError
from ..journal._store import Journal
from ..wire._methods import CANCEL, PROMPT
from ._agents import Declaration
from ._dispatch import Dispatcher
from ._parts import Parts
from ._relay import Relay
from ._roster import OUTCOMES, Roster
from ._services import Services, log
from ._state import Phase

MAX_WAITING = 1_000  # operations that wait for their conversation, beyond the prefetch
_STANDBY_POLL = 0.5


class Session:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._settings, self._keeper = parts, parts.settings, core_of(parts.lease)
        self._scheduler = Scheduler(self._settings.workers, self._settings.cancel_grace)
        self._roster: Roster | None = None
        self._relay: Relay | None = None
        self._running_in: int | None = None  # the process
        self._thread: threading.Thread | None = None
        # A SimpleQueue, because a signal handler may put to it while any lock is held.
        self._stop_requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = self._mending_failed = False
        self.fatal: BeeOSError | None = None

    @property
    def alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def was_forked_from(self) -> bool:
        return self._running_in not in (None, os.getpid())

    def start(self) -> None:
        with contextlib.ExitStack() as shutdown:
            http = core_of(self._parts.transport)
            shutdown.callback(http.close)
            for origin, _ in http.services.values():
                http.endpoint(origin)  # a proxy or a CA bundle that cannot be used is named now
            live = self._take_folder(shutdown)
            self._serve_health(shutdown)
            if live:
                self._go_live(shutdown)
            self._running_in = os.getpid()
            self._thread = spawn("harness", partial(self._run, shutdown.pop_all(), live))

    def ask_to_stop(self) -> None:
        self._stopping = True
        self._stop_requests.put(None)

    def on_signal(self, number: int, _frame: object) -> None:
        """The first signal drains, and a second ends the drain. A terminal may hang up twice."""
        if self._stopping and self._roster and number in (signal.SIGTERM, signal.SIGINT):
            self._roster.hurry()
        self.ask_to_stop()

    def join(self) -> None:
        while self._thread and self._thread.is_alive():
            self._thread.join(5)  # Python can sleep through a signal that comes as a wait begins

    def stats(self) -> dict[str, Any]:
        held, stuck, roster = self._keeper.valid(), len(self._scheduler.stuck), self._roster
        operations = roster.operations() if roster else []
        # Replacements keep the pool whole until as many again are stuck.
        healthy = self.fatal is None and stuck < 2 * self._settings.workers
        return {
            "healthy": healthy,
            "ready": healthy and held is not None and not self._stopping,
            "lease_epoch": int(held.runtime_epoch) if held else 0,
            "leases_total": self._keeper.acquired,
            "operations_held": len(operations),
            "handlers_running": sum(each.phase is Phase.RUNNING for each in operations),
            "handlers_stuck": stuck,
            "operations_total": dict(roster.outcomes) if roster else dict.fromkeys(OUTCOMES, 0),
            "sockets_connected": {s.name: s.state == "connected" for s in self._parts.sockets},
            "clock_offset_seconds": core_of(self._parts.transport).clock.offset,
        }

    def _take_folder(self, shutdown: contextlib.ExitStack) -> bool:
        settings = self._settings
        try:
            self._journal = Journal(settings.state_dir if settings.journal == "disk" else None)
        except StateError as error:
            if error.code == "in_use" and settings.standby:
                return False
            raise
        shutdown.callback(self._journal.close)
        return True

    def _go_live(self, shutdown: contextlib.ExitStack) -> None:
        """Intake starts last and stops first. Each part stops before those that it needs."""
        parts, settings = self._parts, self._settings
        self._services = Services(parts.transport, settings.delivery_key, self._journal, self._fail)
        self._declaration = Declaration(parts, self._services.background)
        if settings.relay:
            self._relay = Relay(parts, self.stats)
            shutdown.callback(self._relay.close)
        self._hold_lease(shutdown)

        self._roster = roster = Roster(self._services, self._scheduler)
        self._dispatcher = Dispatcher(self._services, roster, parts.handlers, settings.grants)
        for pool in (core_of(parts.transport).senders, self._services.background):
            shutdown.callback(pool.join, 2)
            pool.keep_one()
        shutdown.callback(self._services.on_cancel.join, 1)
        shutdown.callback(self._declaration.stop.set)
        shutdown.callback(self._scheduler.close, 1.5)
        self._scheduler.start(self._fail)
        self._open_sockets(shutdown)

        intake = Intake(
            parts.transport,
            parts.lease,
            self._dispatcher.receive,
            capacity=self._capacity,
            wary=True,
            read_count=max(settings.prefetch, settings.workers),
            renew_interval=settings.renew_interval,
        )
        intake.start(self._fail)
        idempotent = {method for method, handler in parts.handlers.items() if handler.idempotent}
        shutdown.callback(parts.transport.close)  # ends a fetch of keys that nothing needs now
        shutdown.callback(intake.close)
        shutdown.callback(roster.drain, settings.drain_timeout, idempotent)
        shutdown.callback(intake.pause)

    def _capacity(self) -> int:
        waiting = min(self._scheduler.waiting, MAX_WAITING)
        return self._settings.workers + self._settings.prefetch + waiting

    def _serve_health(self, shutdown: contextlib.ExitStack) -> None:
        if self._settings.health_port is not None:
            from ._health import HealthServer  # http.server loads only if it is wanted

            where = self._settings.health_host, self._settings.health_port
            self._health = HealthServer(*where, self.stats)
            shutdown.callback(self._health.close)
            log.info("serving /healthz, /readyz and /metrics on %s:%d", *self._health.address)

    def _hold_lease(self, shutdown: contextlib.ExitStack) -> None:
        handled, keeper = self._parts.handlers, self._keeper
        keeper.registrar.advertise(
            [*handled, *[CANCEL] * (PROMPT in handled)],
            [*self._settings.capabilities, *["terminal"] * bool(self._parts.shell)],
        )
        keeper.watchers.append(self._on_lease)
        shutdown.callback(keeper.watchers.remove, self._on_lease)
        keeper.start()
        shutdown.callback(keeper.stop)

    def _open_sockets(self, shutdown: contextlib.ExitStack) -> None:
        parts, realtime = self._parts, core_of(self._parts.realtime)
        realtime.interceptors.append(self._dispatcher.intercept)
        shutdown.callback(realtime.interceptors.remove, self._dispatcher.intercept)
        for socket in parts.sockets:
            shutdown.callback(socket.stop)
            socket.reopen()
        if parts.wants_realtime:
            realtime.start()
        if parts.shell:
            shutdown.enter_context(parts.shell)

    def _on_lease(self) -> None:
        if self._keeper.fatal:
            self.fatal = self.fatal or self._keeper.fatal
            self.ask_to_stop()
        self._mend_folder()
        self._declaration.on_lease()

    def _mend_folder(self) -> None:
        try:
            if self._journal.mend():
                folder = self._settings.state_dir
                log.warning("the journal in %s was deleted or replaced; it is saved again", folder)
            if self._relay:
                self._relay.mend()
            self._mending_failed = False
        except StateError as error:
            # One failure may be a race with whatever is still deleting the folder.
            if self._mending_failed or error.code == "in_use":
                self._fail(error)
            self._mending_failed = True

    def _fail(self, error: BeeOSError) -> None:
        if not self.fatal:
            log.error("taking no more work: %s", error)
            self.fatal = error
        self.ask_to_stop()

    def _run(self, shutdown: contextlib.ExitStack, live: bool) -> None:
        try:
            with shutdown:
                if live or self._stand_by(shutdown):
                    self._stop_requests.get()
                log.info("stopping")
        except Exception as error:
            self._fail(error if isinstance(error, BeeOSError) else BeeOSError(repr(error)))
        finally:
            self._running_in = None

    def _stand_by(self, shutdown: contextlib.ExitStack) -> bool:
        """Wait for the folder, and go live. False if a stop comes first."""
        log.info("standing by until %s is free", self._settings.state_dir)
        shutdown.callback(self._keeper.stop)  # ends a `lease.wait()`
        while not self._stopping:
            if self._take_folder(shutdown):
                self._go_live(shutdown)
                return True
            with contextlib.suppress(queue.Empty):
                self._stop_requests.get(timeout=_STANDBY_POLL)
        return False
