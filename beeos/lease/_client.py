"""The lease loop: register, heartbeat until the lease is lost, register again.

One thread owns the lease and publishes it as a snapshot. Listeners run on another.
A lease is judged on this machine's steady clock, so Cloud may end one before we know.
"""

from __future__ import annotations

import logging
import os
import threading
from typing import Callable, Iterable

from .. import backoff
from .._net.clock import steady
from .._net.transport import Transport
from .._threads import Callbacks, Listener, call_each, join, spawn
from ..errors import BeeOSError, Cancelled, ConfigError, LeaseLost, StateError
from ..wire._lease import CONTRACT_REVISION, MANIFEST_DIGEST, Lease
from ..wire._methods import advertised
from ..wire._types import ConnectionState
from ._identity import state_folder
from ._registrar import NotYet, Registrar

log = logging.getLogger("beeos.lease")

_FREE_ROLLS = 3  # an expired registration and a wrong generation can both come in one start


class Client:
    """Holds the instance's lease between `start()` and `stop()`.

    With `fenced_retry=None` a fence is fatal. With `save_identity=False` nothing is written.
    `connection_status` is asked before each heartbeat, on its thread, and must not block.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        instance_id: str,
        state_dir: str | os.PathLike[str] | None = None,
        methods: Iterable[str] = (),
        capabilities: Iterable[str] = (),
        handler_identity: str | None = None,
        save_identity: bool = True,
        fenced_retry: backoff.BackoffPolicy | None = backoff.FENCED,
        starvation_after: float = 60.0,
        connection_status: Callable[[], ConnectionState] | None = None,
        contract_revision: str = CONTRACT_REVISION,
        manifest_digest: str = MANIFEST_DIGEST,
    ) -> None:
        self._transport = transport
        folder = state_folder(state_dir, instance_id)
        self._registrar = Registrar(transport, instance_id, folder, save_identity)
        self._offer: dict[str, object] = {
            "contractRevision": contract_revision,
            "manifestDigest": manifest_digest,
            "runtimeRpcProtocolVersion": 1,
        }
        self._advertise(methods, capabilities)
        self._handler_identity = handler_identity
        self._fenced_retry = fenced_retry
        self._starvation_after = starvation_after
        self._connection_status = connection_status
        self._callbacks = Callbacks("lease")
        self._listeners: list[Callable[..., object]] = []
        self._starvation_listeners: list[Callable[..., object]] = []
        self._watchers: list[Callable[[], object]] = []  # our own, told on the lease thread
        self._changed = threading.Condition()  # guards the three below
        self._held: tuple[Lease, float] | None = None  # with its expiry on the steady clock
        self._doubted = False
        self._fatal: BeeOSError | None = None
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self._acquired = 0

    def on_change(self, listener: Listener) -> Listener:
        """Call `listener(lease)` for each new lease, and with None when it is lost."""
        self._listeners.append(listener)
        return listener

    def on_starvation(self, listener: Listener) -> Listener:
        """Call `listener(seconds, recovered)` after a long time with no lease, and at its end."""
        self._starvation_listeners.append(listener)
        return listener

    def start(self) -> None:
        """Load the identity, then register in the background."""
        if self._thread:
            raise ConfigError("the lease client is already started")
        self._registrar.open(self._handler_identity)
        self._pid, self._fatal = os.getpid(), None
        self._stop = self._registrar._stop = threading.Event()
        self._thread = spawn("lease", self._run)

    def stop(self) -> None:
        """Stop heartbeats. Cloud has no way to give a lease back, so it runs out there."""
        self._transport._interrupt(self._stop)
        with self._changed:
            self._changed.notify_all()
        thread, self._thread = self._thread, None
        join(thread, 5)
        self._callbacks.join(1)

    def __enter__(self) -> Client:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def current(self) -> Lease:
        """The lease with its newest credential. Raises LeaseLost if there is none."""
        if self._pid != os.getpid():
            raise LeaseLost("a lease does not survive a fork; start the client in the child")
        lease = self._valid()
        if lease is None:
            raise LeaseLost("there is no lease")
        return lease

    def wait(self, timeout: float | None = None) -> Lease:
        """Wait for a lease. Raises the refusal that ended the client, or else LeaseLost."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._valid() or self._fatal or self._stop.is_set(), timeout
            )
        if self._fatal:
            raise self._fatal
        return self.current()

    def _advertise(self, methods: Iterable[str], capabilities: Iterable[str]) -> None:
        methods, capabilities = advertised(methods, capabilities)
        self._offer.update(runtimeMethods=methods, capabilities=capabilities)

    def _valid(self) -> Lease | None:
        held = self._held
        return held[0] if held and steady() < held[1] else None

    def _doubt(self) -> None:
        """Ask for an early heartbeat: a call was refused, or the machine may have slept."""
        with self._changed:
            self._doubted = True
            self._changed.notify_all()

    def _run(self) -> None:
        refusal = None
        try:
            while True:
                refusal = self._hold(self._acquire(refusal))
                log.warning("the lease is lost: %s", refusal)
                self._publish(None)
        except Cancelled:
            pass
        except BeeOSError as error:
            log.error("%s", error)
            self._fatal = error
        finally:
            self._publish(None)

    def _acquire(self, error: Exception | None) -> Lease:
        """Register until there is a lease. `error` is what ended the last one."""
        since, starved, rolls, fences = steady(), False, 0, 0
        delays, fenced_delays = (
            backoff.STARTUP.delays(),
            (self._fenced_retry or backoff.FENCED).delays(),
        )
        delay = 0.0
        while True:
            if isinstance(error, NotYet) and error.code == "fenced":
                fences += 1
                if not self._fenced_retry or fences > self._fenced_retry.max_attempts:
                    raise LeaseLost(str(error), code="fenced")
                delay = next(fenced_delays)
            wake, hungry = steady() + delay, since + self._starvation_after
            if not starved and wake >= hungry:
                self._sleep_until(hungry)
                starved = True
                log.warning("no lease for %.0f s", steady() - since)
                self._callbacks.post(self._starvation_listeners, steady() - since, False)
            self._sleep_until(wake)
            try:
                lease = self._registrar.register(self._offer)
            except Exception as failure:  # a signer may raise anything
                self._raise_if_final(failure)
                error, asked = failure, getattr(failure, "retry_after", None)
                code = failure.code if isinstance(failure, NotYet) else None
                rolls += code == "rolled"
                if code == "rolled" and rolls <= _FREE_ROLLS:
                    delay = 0.0
                elif code == "pending" and asked is not None:
                    delay = max(asked, 0.05)
                else:
                    delay = max(next(delays), asked or 0)
                quiet = code in ("rolled", "pending")
                log.log(logging.INFO if quiet else logging.WARNING, "not registered: %s", failure)
                continue
            if starved:
                self._callbacks.post(self._starvation_listeners, steady() - since, True)
            return lease

    def _raise_if_final(self, error: Exception) -> None:
        code = getattr(error, "code", None)
        # A bad certificate at the start is a wrong setting. Later it is Cloud's to mend.
        misconfigured = not self._acquired and (
            code == "certificate" or isinstance(error, ConfigError)
        )
        if misconfigured or code == "owner_reset_required":
            raise error
        if isinstance(error, (Cancelled, StateError)):
            raise error

    def _hold(self, lease: Lease) -> NotYet:
        """Heartbeat until the lease is lost, and say why it was."""
        self._acquired += 1
        log.info("holding a lease on %s, epoch %s", lease.instance_id, lease.runtime_epoch)
        while True:
            lifetime = self._registrar.expiry(lease)
            expiry = steady() + lifetime
            self._publish((lease, expiry))
            delay = min(lease.heartbeat_interval_ms / 1000, lifetime / 2)
            self._sleep_until(steady() + delay, earliest=steady() + min(0.25, delay / 4))
            try:
                lease = self._renew(lease, expiry)
            except NotYet as refusal:
                return refusal

    def _renew(self, lease: Lease, expiry: float) -> Lease:
        for delay in backoff.RECONNECT.delays():
            left = expiry - steady()
            if left <= 0:
                break
            try:
                status = self._connection_status() if self._connection_status else None
                # Half of what is left, so that a silent server leaves time for another try.
                return self._registrar.heartbeat(
                    lease, status, min(10, max(left / 2, min(left, 0.5)))
                )
            except NotYet:
                raise
            except Exception as error:
                self._raise_if_final(error)
                left = max(0.0, expiry - steady())
                log.warning("a heartbeat failed with %.1f s of lease left: %s", left, error)
                # Retry-After is honoured as far as the lease allows.
                asked = min(getattr(error, "retry_after", None) or 0, left * 0.75)
                pause = max(min(delay, left / 3), asked, 0.05)
                self._sleep_until(min(steady() + pause, expiry))
        raise NotYet("it expired before a heartbeat got through", code="refused")

    def _sleep_until(self, moment: float, earliest: float | None = None) -> None:
        """A doubt brings the moment forward to `earliest`."""
        with self._changed:
            while not self._stop.is_set():
                if self._doubted and earliest is not None:
                    self._doubted, moment = False, min(moment, earliest)
                if steady() >= moment:
                    return
                self._changed.wait(moment - steady())
        raise Cancelled("the lease client is stopping")

    def _publish(self, held: tuple[Lease, float] | None) -> None:
        with self._changed:
            before, self._held = self._held, held
            self._changed.notify_all()
        call_each(list(self._watchers))
        if bool(before) != bool(held):
            self._callbacks.post(self._listeners, held and held[0])
