"""One run of a harness, from its start to its stop. `_shutdown` gives the order of the stop.

The caller's thread builds the parts in `start`, and then hands them to the harness's own thread.
That one waits for the folder if this is a standby, waits for a request to stop, and shuts down.
The lease's thread calls `_on_lease`. Any thread may ask for `stats` or a stop, and so may a signal
handler, which is why there is no lock: what they share is a queue and fields that are set whole.
"""

from __future__ import annotations

import contextlib
import enum
import queue
import signal
import threading
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from .. import journal
from .._runtime import core_of
from .._runtime.host import Birthplace, steady, wait_for_end
from .._runtime.threads import spawn
from ..delivery._intake import Intake
from ..errors import BeeOSError, StateError
from ..journal import Journal
from ..lease import _identity
from ..wire._routes import CANCEL, PROMPT
from ._dispatch import Dispatcher
from ._invoker import Invoker
from ._operation import Phase
from ._roster import OUTCOMES, Others, Roster
from ._services import Services, Timeline, Timings, Workers, log
from ._setup import Declaration, Setup

if TYPE_CHECKING:
    from ._relay import Relay
    from ._requests import Requests

OWN_NEEDS = ("lease", "realtime", "terminal", "history", "agents", "grant_keys")
_STANDBY_POLL = 0.5


class Session:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings, self._keeper = setup, setup.settings, core_of(setup.lease)
        self._invoker = Invoker(self._settings.workers, setup.wrappers)
        self._timings = Timings()
        self._workers = Workers(
            self._settings.workers,
            self._settings.cancel_grace,
            self._on_room,
            self._invoker.stack_of,
        )
        self._intake: Intake | None = None
        self._dispatcher: Dispatcher | None = None
        self._declaration = Declaration(setup)
        self._roster: Roster | None = None
        self._requests: Requests | None = None
        self._relay: Relay | None = None
        self._running_in: Birthplace | None = None
        self._thread: threading.Thread | None = None
        # A SimpleQueue, because a signal handler may put to it while any lock is held.
        self._stop_requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        self._shutdown = Shutdown()
        self.fatal: BeeOSError | None = None

    @property
    def alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def was_forked_from(self) -> bool:
        return self._running_in is not None and self._running_in.forked

    def start(self) -> None:
        try:
            http = core_of(self._setup.transport)
            self._shutdown.at(Stage.CONNECTIONS).callback(http.close)
            for origin, _ in http.services.values():
                http.endpoint(origin)  # a proxy or a CA bundle that cannot be used is named now
            standby = None if self._take_folder() else self._become_standby()
            self._serve_health()
            if standby is None:
                self._go_live()
            self._running_in = Birthplace()
            self._thread = spawn("harness", partial(self._run, standby))
        except BaseException:
            self._shutdown.run()
            raise

    def ask_to_stop(self) -> None:
        self._stopping = True
        self._stop_requests.put(None)

    def on_signal(self, number: int, _frame: object) -> None:
        """The first signal drains, and a second ends the drain. A terminal may hang up twice."""
        if self._stopping and self._roster and number != getattr(signal, "SIGHUP", None):
            self._roster.hurry()
        self.ask_to_stop()

    def join(self) -> None:
        if self._thread:
            wait_for_end(self._thread)

    def stats(self) -> dict[str, Any]:
        held, stuck, roster = self._keeper.valid(), len(self._workers.scheduler.stuck), self._roster
        operations = roster.operations() if roster else []
        running, requests = sum(each.phase is Phase.RUNNING for each in operations), self._requests
        counts = [each.outcomes for each in (roster, requests) if each]
        # Replacements keep the pool whole until as many again are stuck.
        healthy = self.fatal is None and stuck < 2 * self._settings.workers
        missing = self._missing()
        return {
            "healthy": healthy,
            "ready": healthy and not (missing["lease"] or missing["grant_keys"] or self._stopping),
            "lease_epoch": int(held.runtime_epoch) if held else 0,
            "leases_total": self._keeper.acquired,
            "operations_held": len(operations) + (requests.unfinished if requests else 0),
            "handlers_running": running + (requests.running if requests else 0),
            "handlers_stuck": stuck,
            "operations_total": {name: sum(each[name] for each in counts) for name in OUTCOMES},
            "sockets_connected": self._setup.sockets.connected(),
            "missing": missing,
            "clock_offset_seconds": core_of(self._setup.transport).clock.offset,
        }

    def work_in_hand(self, with_stacks: bool) -> list[dict[str, Any]]:
        """What `status` shows of each operation and request, and of handlers that are stuck."""
        operations = self._roster.operations() if self._roster else []
        held = [(each.timeline, each.phase.name.lower(), each.worker) for each in operations]
        held += self._requests.held() if self._requests else []
        for slot in self._workers.scheduler.stuck.copy():
            conversation_id = slot.lane if isinstance(slot.lane, str) else None
            held.append(
                (Timeline(slot.name, "", conversation_id, slot.entered_at), "stuck", slot.worker)
            )
        return [
            {
                "operation_id": timeline.operation_id,
                "method": timeline.method,
                "conversation_id": timeline.conversation_id,
                "phase": phase,
                "age_seconds": round(steady() - timeline.arrived_at, 3),
                "stack": self._invoker.stack_of(worker) if worker and with_stacks else None,
            }
            for timeline, phase, worker in held
        ]

    def _missing(self) -> dict[str, bool]:
        """Each thing that the harness needs and keeps trying for, and whether it lacks it now."""
        setup, dispatcher = self._setup, self._dispatcher
        missing = {
            "lease": self._keeper.valid() is None,
            "realtime": setup.wants_realtime and core_of(setup.realtime).heard_since is None,
            "terminal": setup.shell is not None and setup.terminal.state != "connected",
            "history": dispatcher is not None and dispatcher.missed_stops.is_refused,
            "grant_keys": dispatcher is not None and dispatcher.grant_keys.are_missing,
            "agents": self._declaration.is_pending,
        }
        for name, is_there in setup.needs.copy().items():
            missing[name] = not is_there.is_set()
        return missing

    def _take_folder(self) -> bool:
        """False if another harness has it and this one may wait for it."""
        settings = self._settings
        try:
            self._journal = Journal(settings.state_dir if settings.journal == "disk" else None)
        except StateError as error:
            if error.code == "in_use" and settings.standby:
                return False
            raise
        self._shutdown.at(Stage.FOLDER).callback(self._journal.close)
        return True

    def _go_live(self) -> None:
        """Intake starts last, when all that a delivery needs is there."""
        setup, settings = self._setup, self._settings
        self._services = Services(
            setup.transport,
            settings.delivery_key,
            self._journal,
            self._workers,
            self._invoker,
            self._timings,
            self._fail,
        )
        if settings.relay:
            from ._relay import Relay

            self._relay = Relay(setup, self.stats, self.work_in_hand)
            self._shutdown.at(Stage.SERVERS).callback(self._relay.close)
        self._hold_lease()
        self._declaration.say_if_none()

        self._roster = roster = Roster(self._services)
        self._dispatcher = Dispatcher(
            self._services,
            roster,
            setup.handlers,
            setup.offered_models,
            settings.grants,
            lambda: core_of(setup.realtime).heard_since,
        )
        self._start_threads()
        self._take_requests()
        self._open_sockets()
        self._start_intake(roster)

    def _start_threads(self) -> None:
        background = self._shutdown.at(Stage.BACKGROUND)
        senders = core_of(self._setup.transport).senders
        background.callback(senders.join, 2)
        senders.keep_threads()
        background.callback(self._services.background.join, 2)
        self._services.background.keep_one()
        background.callback(self._services.on_cancel.join, 1)
        background.callback(self._declaration.stop.set)
        self._shutdown.at(Stage.WORKERS).callback(self._workers.close)
        self._shutdown.at(Stage.EVENT_LOOP).callback(self._services.invoker.close)
        self._workers.keep_threads()

    def _start_intake(self, roster: Roster) -> None:
        assert self._dispatcher
        setup, settings = self._setup, self._settings
        intake = self._intake = Intake(
            setup.transport,
            setup.lease,
            self._dispatcher.receive,
            capacity=self._capacity,
            detect_proxies=True,
            read_count=max(settings.prefetch, settings.workers),
            renew_interval=settings.renew_interval,
        )
        intake.start(self._fail)
        self._shutdown.at(Stage.PAUSE_INTAKE).callback(intake.pause)
        self._shutdown.at(Stage.DRAIN).callback(self._drain, roster)
        self._shutdown.at(Stage.CLOSE_INTAKE).callback(intake.close)
        self._shutdown.at(Stage.REQUESTS).callback(setup.transport.close)
        if settings.grants != "off":
            self._shutdown.at(Stage.REQUESTS).callback(self._dispatcher.grant_keys.close)
            self._dispatcher.grant_keys.start()

    def _take_requests(self) -> None:
        if self._setup.request_handler is None:
            return
        from ._requests import Requests

        assert self._dispatcher
        self._requests = Requests(self._services, self._keeper, self._setup.request_handler)
        self._dispatcher.on_prompt = self._requests.on_prompt
        interceptors = core_of(self._setup.realtime).interceptors
        interceptors.insert(0, self._requests.on_row)  # first, since the dispatcher takes Stops
        ending = self._shutdown.at(Stage.REQUESTS)
        ending.callback(interceptors.remove, self._requests.on_row)
        ending.callback(self._requests.close)

    def _drain(self, roster: Roster) -> None:
        """Requests are taken to the end, since a running handler may be waiting for one."""
        requests, realtime = self._requests, core_of(self._setup.realtime)
        others = Others(
            are_busy=lambda: realtime.has_busy_listeners or (requests and requests.unfinished),
            cut_short=requests.cut_all_short if requests else lambda: None,
            are_reporting=lambda: requests and requests.unfinished,
        )
        idempotent = {method for method, each in self._setup.handlers.items() if each.idempotent}
        roster.drain(self._settings.drain_timeout, idempotent, others)

    def _capacity(self) -> int:
        return self._settings.workers + self._settings.prefetch + self._workers.spare_deliveries

    def _on_room(self) -> None:
        if self._intake:
            self._intake.notice_room()

    def _serve_health(self) -> None:
        if self._settings.health_port is not None:
            from ._health import HealthServer  # http.server loads only if it is wanted

            where = self._settings.health_host, self._settings.health_port
            self._health = HealthServer(*where, self.stats, self._timings)
            self._shutdown.at(Stage.SERVERS).callback(self._health.close)
            log.info("serving /healthz, /readyz and /metrics on %s:%d", *self._health.address)

    def _hold_lease(self) -> None:
        methods, capabilities = list(self._setup.handlers), list(self._settings.capabilities)
        if PROMPT in methods:
            methods.append(CANCEL)
        if self._setup.shell:
            capabilities.append("terminal")
        keeper, ending = self._keeper, self._shutdown.at(Stage.LEASE)
        keeper.registrar.advertise(methods, capabilities)
        keeper.watchers.append(self._on_lease)
        ending.callback(keeper.watchers.remove, self._on_lease)
        restorer = Restorer(self._settings.state_dir, self._services, self._relay)
        for chore in (restorer.restore_if_lost, self._journal.empty_log):
            keeper.chores.append(chore)
            ending.callback(keeper.chores.remove, chore)
        keeper.start()
        ending.callback(keeper.stop)

    def _open_sockets(self) -> None:
        assert self._dispatcher
        setup, realtime = self._setup, core_of(self._setup.realtime)
        ending = self._shutdown.at(Stage.SOCKETS)
        realtime.interceptors.append(self._dispatcher.intercept)
        ending.callback(realtime.interceptors.remove, self._dispatcher.intercept)
        on_change = self._dispatcher.missed_stops.on_socket_change
        realtime.hearing_watchers.append(on_change)
        ending.callback(realtime.hearing_watchers.remove, on_change)
        ending.callback(setup.sockets.stop)
        setup.sockets.reopen()
        if setup.wants_realtime:
            realtime.start()
        if setup.shell:
            ending.enter_context(setup.shell)

    def _on_lease(self) -> None:
        if self._keeper.fatal:
            self.fatal = self.fatal or self._keeper.fatal
            self.ask_to_stop()
        self._declaration.on_lease(self._services.background)

    def _fail(self, error: BeeOSError) -> None:
        if not self.fatal:
            log.error("taking no more work: %s", error)
            self.fatal = error
        self.ask_to_stop()

    def _run(self, standby: Standby | None) -> None:
        try:
            try:
                if standby is None or self._stand_by(standby):
                    self._stop_requests.get()
                log.info("stopping")
            finally:
                self._shutdown.run()
        except Exception as error:
            self._fail(error if isinstance(error, BeeOSError) else BeeOSError(repr(error)))
        finally:
            self._running_in = None

    def _become_standby(self) -> Standby:
        standby = Standby(self._settings.state_dir)
        self._shutdown.at(Stage.FOLDER).callback(standby.close)
        standby.watch_holder()
        return standby

    def _stand_by(self, standby: Standby) -> bool:
        """Wait for the folder, and go live. False if a stop comes first."""
        log.info("standing by until %s is free", self._settings.state_dir)
        self._shutdown.at(Stage.LEASE).callback(self._keeper.stop)  # ends a `lease.wait()`
        while not self._stopping:
            if not standby.must_wait():
                if self._take_folder():
                    standby.restore_identity()
                    self._go_live()
                    return True
                standby.watch_holder()
            with contextlib.suppress(queue.Empty):
                self._stop_requests.get(timeout=_STANDBY_POLL)
        return False


# The order in which a harness stops. One thread at a time uses this, so there is no lock.
#
# Each part stops before the parts that it needs. A part adds its ending to a stage as it starts, so
# a start that fails halfway undoes just what it did, in this same order.


class Stage(enum.Enum):
    """From first to last."""

    PAUSE_INTAKE = "read no new deliveries, but go on renewing those that are held"
    DRAIN = "let the running handlers finish, and report them"
    CLOSE_INTAKE = "send the last acknowledgements, and stop renewing"
    REQUESTS = "end the requests that nothing needs now, such as a fetch of keys"
    SOCKETS = "end the shell and close the sockets, which carried cancels during the drain"
    WORKERS = "end the threads that ran handlers"
    EVENT_LOOP = "cancel the tasks that async handlers left, and end their loop"
    BACKGROUND = "end the threads that sent replies, declared agents and ran cancel callbacks"
    LEASE = "stop the heartbeats, which all of the above depend on"
    SERVERS = "close the relay and the health port"
    FOLDER = "close the journal and free the state folder, at which a standby takes over"
    CONNECTIONS = "close the HTTP connections that are left"


class Shutdown:
    def __init__(self) -> None:
        self._stages = {stage: contextlib.ExitStack() for stage in Stage}

    def at(self, stage: Stage) -> contextlib.ExitStack:
        """Where to add an ending. Within one stage, the last one added runs first."""
        return self._stages[stage]

    def run(self) -> None:
        """Run every stage, even after one has raised."""
        with contextlib.ExitStack() as stack:
            for stage in reversed(Stage):
                stack.push(self._stages[stage])


# What a standby knows of the live harness that it waits for. One thread at a time uses this.
#
# A state folder that looks free may only have been deleted or replaced under the live harness,
# which restores it at its next heartbeat. A standby that took it then would register as a stranger,
# and lock the live one out. So the standby watches the lock file that kept it out, even when that
# file has lost its name. It also remembers the identity, in case the live one dies before it
# restores it.


class Standby:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock_file: IO[bytes] | None = None
        self._identity: _identity.Identity | None = None

    def watch_holder(self) -> None:
        """Call this when the folder has just been found in use."""
        self.close()
        self._lock_file = journal.open_lock(self._folder)
        self._remember_identity()

    def must_wait(self) -> bool:
        """Whether the watched lock is still held. If not, the folder is worth a try."""
        if self._lock_file and journal.holder_of(self._lock_file) is not None:
            self._remember_identity()
            return True
        self.close()
        return False

    def restore_identity(self) -> None:
        """Call this once the folder is ours."""
        if self._identity and _identity.load(self._folder) is None:
            _identity.save(self._folder, self._identity)
            log.warning("%s was deleted; its identity is saved again", self._folder)

    def close(self) -> None:
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None

    def _remember_identity(self) -> None:
        with contextlib.suppress(StateError):  # a damaged file is the live one's to restore
            self._identity = _identity.load(self._folder) or self._identity


# Writing the state folder again when it was deleted or replaced under a live harness.
#
# Only the lease's `upkeep` thread comes here, so there is no lock.


class Restorer:
    def __init__(self, folder: Path, services: Services, relay: Relay | None) -> None:
        self._folder, self._services, self._relay = folder, services, relay
        self._failed_last_time = False

    def restore_if_lost(self) -> None:
        try:
            if self._services.journal.restore_if_lost():
                said = "the journal in %s was deleted or replaced; it is saved again"
                log.warning(said, self._folder)
            if self._relay:
                self._relay.restore_if_lost()
            self._failed_last_time = False
        except StateError as error:
            # One failure may be a race with whatever is still deleting the folder.
            if self._failed_last_time or error.code == "in_use":
                self._services.fail(error)
            self._failed_last_time = True
