"""The harness: handlers and clients on the outside, an ordered start and stop within."""

from __future__ import annotations

import contextlib
import inspect
import queue
import signal
import threading
from functools import partial
from typing import Any, Callable, Iterator, TypeVar

from .. import canvas, chat, delivery, gateway, grants, lease, realtime, terminal
from .._net.transport import Transport
from .._threads import spawn
from ..delivery._intake import Intake, Ticket
from ..errors import BeeOSError, ConfigError, GrantError
from ..journal._store import Journal
from ..keys import load_key
from ..wire._methods import CANCEL, PROMPT, check_method
from . import _settings
from ._dispatch import Dispatcher
from ._health import HealthServer
from ._roster import Roster
from ._services import Handler, Services, ThreadLease, log

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Harness:
    """Makes blocking functions a BeeOS agent. The keyword arguments are its settings."""

    def __init__(self, **settings: Any) -> None:
        self._settings = given = _settings.resolve(settings)
        self._transport = transport = Transport(
            key=given.key or load_key(given.key_file),
            gateway_url=given.gateway_url,
            message_url=given.message_url,
            session=given.session,
        )
        self.lease = lease.Client(
            transport,
            instance_id=given.instance_id,
            state_dir=given.state_dir,
            capabilities=given.capabilities,
            handler_identity=given.handler_identity,
            save_identity=given.journal == "disk",
            connection_status=(lambda: self.realtime.state) if given.realtime else None,
            fenced_retry=given.fenced_retry,
            contract_revision=given.contract_revision,
            manifest_digest=given.manifest_digest,
        )
        self._thread_lease = ThreadLease(self.lease)
        transport._fence = self._thread_lease.fence
        self.delivery = delivery.Client(transport, self._thread_lease)
        self.chat = chat.Client(transport, self._thread_lease, delivery_key=given.delivery_key)
        self.gateway = gateway.Client(transport, self._thread_lease)
        self.realtime = realtime.Client(transport, self.lease)
        self.terminal = terminal.Client(transport, self.lease)
        self.canvas = canvas.Client(transport, self.lease)
        self._shell = terminal.Shell(self.terminal, given.terminal) if given.terminal else None
        self._verifier = grants.Verifier(transport, strict=given.grants == "require")
        self._handlers: dict[str, Handler] = {}
        self._roster = Roster(given.workers, given.cancel_grace)
        self._starting = threading.RLock()  # a stop waits for a start to finish
        self._thread: threading.Thread | None = None
        # A SimpleQueue, because a signal handler may put to it while any lock is held.
        self._stop_requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        self._fatal: BeeOSError | None = None

    @classmethod
    def from_env(cls, **settings: Any) -> Harness:
        """Read the settings from the environment. Keyword arguments override it."""
        return cls(**{**_settings.from_environment(), **settings})

    def on(self, method: str, *, idempotent: bool = False) -> Callable[[_Function], _Function]:
        """Handle a runtime method. An `idempotent` handler runs again if it was cut short."""
        check_method(method)

        def register(function: _Function) -> _Function:
            self._check_handler(function)
            if method in self._handlers:
                raise ConfigError(f"{method} already has a handler")
            self._handlers[method] = Handler(function, idempotent)
            return function

        return register

    def on_prompt(self, function: _Function | None = None, *, idempotent: bool = False) -> Any:
        """Handle chat prompts: `@harness.on_prompt` or `@harness.on_prompt(idempotent=True)`."""
        register = self.on(PROMPT, idempotent=idempotent)
        return register(function) if function else register

    def on_message(self, listener: _Function) -> _Function:
        """With `realtime`, call `listener(message)` for each new message but a `chat_cancel`."""
        return self.realtime.on_message(listener)

    def stats(self) -> dict[str, Any]:
        """The numbers that /metrics serves."""
        held, runs, stuck = self.lease._valid(), self._roster.runs(), self._roster.stuck
        # Replacements keep the pool whole until as many again are stuck.
        healthy = self._fatal is None and stuck < 2 * self._settings.workers
        sockets = (self.realtime, self.terminal, self.canvas)
        return {
            "healthy": healthy,
            "ready": healthy and held is not None and not self._stopping,
            "lease_epoch": int(held.runtime_epoch) if held else 0,
            "leases_total": self.lease._acquired,
            "operations_held": len(runs),
            "handlers_running": sum(run.in_handler for run in runs),
            "handlers_stuck": stuck,
            "operations_total": dict(self._roster.outcomes),
            "sockets_connected": {each._name: each.state == "connected" for each in sockets},
            "clock_offset_seconds": self._transport._clock.offset,
        }

    def run(self) -> None:
        """Serve until `stop()`, SIGTERM or Ctrl-C. Raises the error that ended it, if one did."""
        if _settings.imposed.get() is not None:
            return  # our module is being imported by a command that will run us itself
        with self._signals():
            self.start()
            assert self._thread
            self._thread.join()
        if self._fatal:
            raise self._fatal

    def start(self) -> None:
        """Open the state folder, then go live in the background. `lease.wait()` waits for that."""
        with self._starting, contextlib.ExitStack() as shutdown:
            if self._alive():
                raise ConfigError("the harness is already started")
            self._stopping, self._fatal = False, None
            self._start_parts(shutdown)
            self._thread = spawn("harness", partial(self._stop_when_asked, shutdown.pop_all()))

    def stop(self) -> None:
        """End intake, drain and acknowledge. From a handler or a callback it does not wait."""
        with self._starting:
            thread = self._thread
        if thread and thread.is_alive():
            self._ask_to_stop()
            if not threading.current_thread().name.startswith("beeos-"):
                thread.join()

    def __enter__(self) -> Harness:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _check_handler(self, function: Callable[..., Any]) -> None:
        if self._alive():
            raise ConfigError("add handlers before the harness starts: it has advertised its own")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError("a handler is a blocking function; call asyncio.run() inside it")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise ConfigError("a handler is a function that takes one argument") from None
        except ValueError:
            pass  # a built-in that does not show its signature

    def _alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _start_parts(self, shutdown: contextlib.ExitStack) -> None:
        """Intake starts last and stops first. Each part stops before those that it needs."""
        given = self._settings
        shutdown.callback(self._transport.close)
        journal = Journal(given.state_dir if given.journal == "disk" else None)
        shutdown.callback(journal.close)

        if given.health_port is not None:
            self._health = HealthServer(given.health_host, given.health_port, self.stats)
            shutdown.callback(self._health.close)
            log.info("serving /healthz, /readyz and /metrics on %s:%d", *self._health.address)

        methods = {*self._handlers, *([CANCEL] if PROMPT in self._handlers else [])}
        self.lease._advertise(methods, [*given.capabilities, *["terminal"] * bool(self._shell)])
        self.lease._watchers.append(self._on_lease)
        shutdown.callback(self.lease._watchers.remove, self._on_lease)
        self.lease.start()
        shutdown.callback(self.lease.stop)

        clients = self.delivery, self.chat, self.gateway
        services = Services(
            *clients, self._transport._clock, self._thread_lease, journal, self._fail
        )
        self._roster = roster = Roster(given.workers, given.cancel_grace)
        shutdown.callback(self.chat.close)
        shutdown.callback(services.control.join, 2)
        shutdown.callback(roster.close)
        self.chat._senders.keep_one()
        services.control.keep_one()
        roster.start()

        self._dispatcher = Dispatcher(services, roster, self._handlers, self._check_grant)
        self._start_sockets(shutdown)
        intake = Intake(
            self.delivery,
            self.lease,
            self._dispatcher.receive,
            capacity=given.workers + given.prefetch,
            read_count=max(given.prefetch, given.workers),
            renew_interval=given.renew_interval,
        )
        self._verifier.grant_keys._stop = intake.paused  # keys are fetched on the reader
        intake.start()
        idempotent = {method for method, handler in self._handlers.items() if handler.idempotent}
        shutdown.callback(intake.close)
        shutdown.callback(roster.drain, given.drain_timeout, idempotent)
        shutdown.callback(intake.pause)

    def _start_sockets(self, shutdown: contextlib.ExitStack) -> None:
        for socket in (self.realtime, self.terminal, self.canvas):
            socket._stopped = False  # a harness may be started again
            shutdown.callback(socket.stop)
        self.realtime._intercept = self._dispatcher.intercept
        if self._settings.realtime:
            self.realtime.start()
        if self._shell:
            shutdown.enter_context(self._shell)
        if self.canvas._wanted:
            self.canvas.start()

    def _check_grant(self, ticket: Ticket) -> None:
        grant = ticket.delivery.get("executionGrant")
        if grant and self._settings.grants != "off":
            self._verifier.verify_grant(grant, ticket.delivery["message"], ticket.lease)
        elif self._settings.grants == "require":
            raise GrantError("it is missing, and this harness requires one")

    def _on_lease(self) -> None:
        if self.lease._fatal:
            self._fatal = self._fatal or self.lease._fatal
            self._ask_to_stop()

    def _fail(self, error: BeeOSError) -> None:
        if not self._fatal:
            log.error("taking no more work: %s", error)
            self._fatal = error
        self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            self._stop_requests.put(None)

    def _stop_when_asked(self, shutdown: contextlib.ExitStack) -> None:
        with shutdown:
            while not self._stopping:
                self._stop_requests.get()
            log.info("stopping")

    @contextlib.contextmanager
    def _signals(self) -> Iterator[None]:
        """The first signal drains, and a second ends the drain. Only the main thread has any."""

        def on_signal(*_: object) -> None:
            if self._stopping:
                self._roster.hurry()
            self._ask_to_stop()

        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    before = signal.signal(number, on_signal)
                    restore.callback(signal.signal, number, before or signal.SIG_DFL)
            yield
