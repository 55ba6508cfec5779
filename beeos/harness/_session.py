"""One run of a harness, from its start to its stop.

The constructor builds every part, and starts none. `start` then starts them in order on the
caller's thread, and each adds its ending to a stack. So they stop in the opposite order, each
before those that it needs, and a start that fails halfway undoes just what it did.

The harness's own thread waits for the folder if this is a standby, waits for a request to stop, and
shuts down. Any thread may ask for `stats` or a stop, and so may a signal handler, which is why
there is no lock: what they share is a queue and fields that are set whole.
"""

from __future__ import annotations

import codecs
import contextlib
import importlib
import queue
import signal
import threading
import time
from functools import partial
from pathlib import Path
from typing import IO, Any, Callable

from .. import journal
from .._runtime import core_of
from .._runtime.host import Birthplace, press_ctrl_c, steady, wait_for_end
from .._runtime.lending import LendingScheduler
from .._runtime.threads import spawn
from ..delivery._intake import Intake
from ..errors import BeeOSError, ConfigError, StateError
from ..lease import _identity
from ..wire._types import Message
from ._dispatch import Dispatcher, Roster
from ._operation import Phase
from ._relay import Relay
from ._requests import Requests
from ._services import Services, Timeline, log
from ._setup import Declaration, Setup
from ._stop import Stops

OWN_NEEDS = ("lease", "realtime", "terminal", "history", "agents", "grant_keys")
_STANDBY_POLL = 0.5
_IDLE_AFTER_STOP = 0.1
# What is not imported above: a vendored copy may lack it, or gevent must be able to patch first.
_LATE_PARTS = (
    "..gateway", "..terminal", "..terminal._pty", "..canvas", "..claims", "..process",
    ".._net.adapter", ".._net.connection", "._event_loop", "._health",
)  # fmt: skip
_CODECS = ("utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "latin-1", "idna")


def _load_everything() -> None:
    """A running harness imports nothing, since by then its files may be gone or replaced."""
    for name in _LATE_PARTS:
        with contextlib.suppress(ImportError):  # using it says what is missing
            importlib.import_module(name, __package__)
    for name in _CODECS:
        codecs.lookup(name)


class Session:
    def __init__(self, setup: Setup) -> None:
        settings = self._settings = setup.settings
        self._setup = setup
        self._keeper, self._realtime = core_of(setup.lease), core_of(setup.realtime)
        services = self._services = Services(
            setup.transport, settings, setup.wrappers, self._on_room, self._fail
        )
        workers = services.workers
        self._lending = workers if isinstance(workers, LendingScheduler) else None
        self._stops = Stops(services, self._heard_since)
        self._roster = Roster(services, self._stops)
        self._dispatcher = Dispatcher(services, setup, self._roster, self._stops)
        self._requests = Requests(
            services, self._keeper, self._dispatcher, setup.request_handler, self._heard_since
        )
        self._declaration = Declaration(setup, services)
        self._intake = Intake(
            setup.transport,
            setup.lease,
            self._dispatcher.receive,
            capacity=lambda: settings.workers + settings.prefetch + services.workers.spare,
            detect_proxies=True,
            read_count=max(settings.prefetch, settings.workers),
            renew_interval=settings.renew_interval,
        )
        self._relay = Relay(setup, self.stats, self.work_in_hand)
        self._ending = contextlib.ExitStack()
        self._running_in: Birthplace | None = None
        self._thread: threading.Thread | None = None
        # A SimpleQueue, because a signal handler may put to it while any lock is held.
        self._stop_requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = self._was_signalled = self._has_failed_to_restore = False
        self.fatal: BeeOSError | None = None

    @property
    def alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def was_forked_from(self) -> bool:
        return self._running_in is not None and self._running_in.forked

    def start(self) -> None:
        _load_everything()
        http, standby = self._services.http, Standby(self._settings.state_dir)
        try:
            self._ending.callback(http.close)
            for origin, _ in http.services.values():
                http.endpoint(origin)  # a proxy or a CA bundle that cannot be used is named now
            self._ending.callback(self._services.journal.close)  # at which a standby takes over
            self._ending.callback(standby.close)
            has_folder = self._take_folder(standby)
            self._serve_health()
            if has_folder:
                self._go_live()
            self._running_in = Birthplace()
            self._thread = spawn("harness", partial(self._run, None if has_folder else standby))
        except BaseException:
            self._ending.close()
            raise

    def ask_to_stop(self) -> None:
        self._stopping = True
        self._stop_requests.put(None)

    def on_signal(self, number: int, _frame: object) -> None:
        """The first signal drains, and a second ends the drain. A terminal may hang up twice."""
        is_second = self._stopping and number != getattr(signal, "SIGHUP", None)
        self._was_signalled = True
        self.ask_to_stop()
        if is_second:
            self._roster.hurry()
            if self._lending and self._lending.is_in_job:
                raise KeyboardInterrupt  # nothing else ends a handler that has this very thread

    def run_next(self, timeout: float | None) -> bool:
        if self._lending is None:
            raise ConfigError("run_next needs workers=0; this harness's workers run its handlers")
        if not (self._thread or self._stopping) or self.was_forked_from:
            raise ConfigError("start the harness in this process first, as by `with harness:`")
        has_run = False
        if not self._stopping:
            has_run = self._lending.lend(timeout) is not None
        elif not self.fatal:
            longest = _IDLE_AFTER_STOP  # or the caller's loop would spin
            time.sleep(longest if timeout is None else min(max(timeout, 0), longest))
        if self.fatal:
            raise self.fatal
        return has_run

    def serve(self) -> None:
        """Block until it has stopped. With no workers, run its handlers meanwhile."""
        if self._lending is None:
            self.join()
            return
        try:
            with contextlib.suppress(KeyboardInterrupt):  # from `on_signal`
                while not self._stopping:
                    self._lending.lend(None)
        finally:
            self.ask_to_stop()  # a handler may have called sys.exit()
            self.join()

    def join(self) -> None:
        if self._thread:
            wait_for_end(self._thread)

    def stats(self) -> dict[str, Any]:
        held, stuck = self._keeper.valid(), len(self._services.workers.stuck)
        operations, missing = self._roster.operations(), self._missing()
        # Replacements keep the pool whole until as many again are stuck.
        healthy = self.fatal is None and stuck < max(2 * self._settings.workers, 1)
        up = [
            name for name, each in self._setup.sockets.copy().items() if each.state == "connected"
        ]
        return {
            "healthy": healthy,
            "ready": healthy and not (missing["lease"] or missing["grant_keys"] or self._stopping),
            "lease_epoch": int(held.runtime_epoch) if held else 0,
            "leases_total": self._keeper.acquired,
            "operations_held": len(operations),
            "handlers_running": sum(each.phase is Phase.RUNNING for each in operations),
            "handlers_stuck": stuck,
            "operations_total": self._roster.outcomes.copy(),
            "sockets_connected": {name: name in up for name in ("realtime", "terminal", "canvas")},
            "missing": missing,
            "clock_offset_seconds": self._services.http.clock.offset,
        }

    def work_in_hand(self, with_stacks: bool) -> list[dict[str, Any]]:
        """What `status` shows of each operation, and of handlers that are stuck."""
        operations = self._roster.operations()
        held = [(each.timeline, each.phase.name.lower(), each.slot.thread) for each in operations]
        for slot in self._services.workers.stuck.copy():
            conversation_id = slot.lane if isinstance(slot.lane, str) else None
            timeline = Timeline(slot.name, "", conversation_id, slot.entered_at)
            held.append((timeline, "stuck", slot.thread))
        stack_of = self._services.invoker.stack_of
        return [
            {
                "operation_id": timeline.operation_id,
                "method": timeline.method,
                "conversation_id": timeline.conversation_id,
                "phase": phase,
                "age_seconds": round(steady() - timeline.arrived_at, 3),
                "stack": stack_of(worker) if worker and with_stacks else None,
            }
            for timeline, phase, worker in held
        ]

    def _missing(self) -> dict[str, bool]:
        """Each thing that the harness needs and keeps trying for, and whether it lacks it now."""
        setup = self._setup
        missing = {
            "lease": self._keeper.valid() is None,
            "realtime": setup.wants_realtime and self._realtime.heard_since is None,
            "terminal": setup.shell is not None and setup.terminal.state != "connected",
            "history": self._stops.is_refused,
            "grant_keys": self._dispatcher.lacks_keys,
            "agents": self._declaration.is_pending,
        }
        for name, is_there in setup.needs.copy().items():
            missing[name] = not is_there.is_set()
        return missing

    # Starting, and so stopping

    def _take_folder(self, standby: Standby) -> bool:
        """False if another harness has it and this one may wait for it."""
        try:
            self._services.journal.open()
            return True
        except StateError as error:
            if not (error.code == "in_use" and self._settings.standby):
                raise
        standby.watch_holder()
        return False

    def _serve_health(self) -> None:
        if self._settings.health_port is not None:
            from ._health import HealthServer

            where = self._settings.health_host, self._settings.health_port
            self._health = HealthServer(*where, self.stats, self._services.timings)
            self._ending.callback(self._health.close)
            log.info("serving /healthz, /readyz and /metrics on %s:%d", *self._health.address)

    def _go_live(self) -> None:
        """Intake starts last, when all that a delivery needs is there."""
        setup, ending = self._setup, self._ending
        if self._settings.relay:
            self._relay.listen()
            ending.callback(self._relay.close)
        self._services.keep_threads(ending)
        handlers = filter(None, [*setup.handlers.values(), setup.request_handler])
        self._services.invoker.prepare(handler.function for handler in handlers)
        self._hold_lease()
        ending.callback(self._services.closed.set)
        self._declaration.say_if_none()
        self._requests.recover()
        self._open_sockets()  # they carry Stops during the drain
        ending.callback(setup.transport.close)  # ends needless calls, such as a fetch of keys
        ending.callback(self._intake.close)  # sends the last acknowledgements
        ending.callback(self._drain)
        self._intake.start(self._fail)
        if self._settings.grants != "off":
            self._dispatcher.fetch_keys()

    def _hold_lease(self) -> None:
        self._hook(self._keeper.watchers, self._on_lease)
        self._hook(self._keeper.chores, self._look_after_folder)
        self._keeper.start()
        self._ending.callback(self._keeper.stop)

    def _open_sockets(self) -> None:
        setup = self._setup
        self._hook(self._realtime.interceptors, self._on_row)
        self._hook(self._realtime.hearing_watchers, self._on_socket_change)
        for name in ("realtime", "terminal", "canvas"):
            with contextlib.suppress(ModuleNotFoundError):
                socket = core_of(getattr(setup, name))
                self._ending.callback(socket.stop)
                socket.reopen()
        if setup.wants_realtime:
            self._realtime.start()
        if setup.shell:
            self._ending.enter_context(setup.shell)

    def _hook(self, hooks: list[Any], function: Callable[..., object]) -> None:
        """The clients outlast this session, so what it adds to them is taken out at its end."""
        hooks.append(function)
        self._ending.callback(hooks.remove, function)

    def _drain(self) -> None:
        def others_are_busy() -> bool:
            return self._realtime.has_busy_listeners or self._requests.are_on_their_way

        self._intake.pause()  # what is held is still renewed
        self._roster.drain(self._settings.drain_timeout, others_are_busy)
        self._requests.close()
        self._roster.cut_short()

    # What the clients tell a running session

    def _on_row(self, row: Message) -> bool:
        self._requests.on_row(row)
        return self._stops.on_row(row)

    def _heard_since(self) -> float | None:
        return self._realtime.heard_since

    def _on_socket_change(self) -> None:
        self._stops.on_socket_change()
        self._requests.on_socket_change()

    def _on_room(self) -> None:
        self._intake.notice_room()

    def _on_lease(self) -> None:
        if self._keeper.fatal:
            self.fatal = self.fatal or self._keeper.fatal
            self.ask_to_stop()
        self._requests.on_lease()
        self._declaration.on_lease()

    def _look_after_folder(self) -> None:
        """After each heartbeat: write the folder again if it was deleted or replaced."""
        try:
            if self._services.journal.restore_if_lost():
                said = "the journal in %s was deleted or replaced; it is saved again"
                log.warning(said, self._settings.state_dir)
            if self._settings.relay:
                self._relay.restore_if_lost()
            self._has_failed_to_restore = False
        except StateError as error:
            # One failure may be a race with whatever is still deleting the folder.
            if self._has_failed_to_restore or error.code == "in_use":
                self._fail(error)
            self._has_failed_to_restore = True
        self._services.journal.empty_log()

    def _fail(self, error: BeeOSError) -> None:
        if not self.fatal:
            log.error("taking no more work: %s", error)
            self.fatal = error
        self.ask_to_stop()

    # The harness's own thread

    def _run(self, standby: Standby | None) -> None:
        try:
            try:
                if standby is None or self._stand_by(standby):
                    self._stop_requests.get()
                log.info("stopping")
            finally:
                if self._lending:
                    self._lending.refuse_more()
                self._ending.close()
        except Exception as error:
            self._fail(error if isinstance(error, BeeOSError) else BeeOSError(repr(error)))
        finally:
            self._running_in = None
            if self._was_signalled and self._lending and self._lending.is_in_job:
                press_ctrl_c()  # a handler has outlasted the drain, on the thread of `run`

    def _stand_by(self, standby: Standby) -> bool:
        """Wait for the folder, and go live. False if a stop comes first."""
        log.info("standing by until %s is free", self._settings.state_dir)
        self._ending.callback(self._keeper.stop)  # ends a `lease.wait()`
        while not self._stopping:
            if not standby.must_wait() and self._take_folder(standby):
                standby.restore_identity()
                self._go_live()
                return True
            with contextlib.suppress(queue.Empty):
                self._stop_requests.get(timeout=_STANDBY_POLL)
        return False


class Standby:
    """What a standby knows of the live harness that it waits for. One thread at a time uses this.

    A state folder that looks free may only have been deleted or replaced under the live harness,
    which restores it at its next heartbeat. A standby that took it then would register as a
    stranger, and lock the live one out. So the standby watches the lock file that kept it out, even
    when that file has lost its name. It also remembers the identity, in case the live one dies
    before it restores it.
    """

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
