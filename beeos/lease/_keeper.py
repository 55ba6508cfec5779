"""Gets the lease and keeps it alive, by carrying out the steps that `_state` decides.

The `lease` thread registers, sends heartbeats and calls the SDK's own `watchers`. Users' listeners
run on a callback thread, and `chores` on the `upkeep` thread. Any thread may start, stop, wait or
read the lease.

One lock, `_changed`, guards starting and stopping, the wish for an early heartbeat, and changes of
`_held`. That is replaced whole, so `valid` reads it with no lock and may be called under any other.
The lock is never held during a request, or while a watcher runs.

A lease is judged on this machine's steady clock, so Cloud may end one before we know.
"""

from __future__ import annotations

import logging
import os
import threading
from functools import partial
from typing import Any, Callable, Counter, Iterable

from .. import backoff
from .._net.caller import Caller, Scope
from .._net.http import Http
from .._runtime.host import Birthplace, steady, wait_in_steps
from .._runtime.threads import (
    CallbackQueue,
    Pool,
    WatchedEvent,
    call_each,
    call_in_fresh_context,
    call_user_code,
    join,
    spawn,
)
from ..backoff import ONCE
from ..errors import ApiError, BeeOSError, Cancelled, ConfigError, LeaseLost, StateError
from ..wire._answers import Lease
from ..wire._json import parse_time, present
from ..wire._routes import advertised
from ..wire._signing import with_proof
from ..wire._types import ConnectionState, JsonObject
from ._identity import FILE_NAME, Identity, IdentityStore
from ._state import Action, Step, after_heartbeat, after_register

log = logging.getLogger("beeos.lease")

# A roll is a new registration id and generation. The first few are tried without a delay, because
# an expired registration and a wrong generation can both come in one start.
_FREE_ROLLS = 3


class Keeper:
    def __init__(
        self,
        registrar: Registrar,
        store: IdentityStore,
        fenced_retry: backoff.BackoffPolicy | None,
        starvation_after: float,
        connection_status: Callable[[], ConnectionState | None] | None,
    ) -> None:
        self.registrar, self._store, self._fenced_retry = registrar, store, fenced_retry
        self._starvation_after, self._connection_status = starvation_after, connection_status
        self._callbacks = CallbackQueue("lease")
        self.change_listeners: list[Callable[..., object]] = []
        self.starvation_listeners: list[Callable[..., object]] = []
        self.watchers: list[Callable[[], object]] = []  # our own, told on the lease thread
        self.chores: list[Callable[[], object]] = []  # for the disk, after each heartbeat
        self._upkeep = Pool("upkeep", 1)  # so that no heartbeat waits for the disk
        self._chores_are_queued = False  # so that at most one round waits behind a slow one
        self._identity_lock = threading.Lock()  # held while the identity's file is written
        self.acquired = 0  # how many leases have been held
        self._birthplace = Birthplace()
        self._changed = threading.Condition()
        self._held: tuple[Lease, float] | None = None  # with its expiry on the steady clock
        self.fatal: BeeOSError | None = None
        self._started = self._heartbeat_wanted = False
        self._stop = WatchedEvent()  # each start has its own
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._changed:
            if self._birthplace.forked:
                self._birthplace = Birthplace()
                self._callbacks = CallbackQueue("lease")  # the old one's thread is the parent's
                self._upkeep, self._identity_lock = Pool("upkeep", 1), threading.Lock()
                self._chores_are_queued = False
                self._started, self._thread, self._held = False, None, None
            if self._started:
                raise ConfigError("the lease client is already started")
            self._store.open()
            self._upkeep.keep()
            self._started, self._stop, self.fatal = True, WatchedEvent(), None
            # A thread that outlasted its stop, in a slow signer, goes on to serve this start.
            self._thread = self._thread or spawn("lease", self._run)

    def stop(self) -> None:
        with self._changed:
            self._started, thread = False, self._thread
            self._stop.set()
            self._changed.notify_all()
        join(thread, 5)
        self._publish(None)
        self._upkeep.join(5)
        self._callbacks.join(1)

    def valid(self) -> Lease | None:
        held = self._held
        return held[0] if held and steady() < held[1] else None

    def current(self) -> Lease:
        if self._birthplace.forked:
            raise LeaseLost("a lease does not survive a fork; start the client in the child")
        lease = self.valid()
        if lease is None:
            raise LeaseLost("there is no lease")
        return lease

    def wait(self, timeout: float | None) -> Lease:
        def is_decided() -> object:
            return self.valid() or self.fatal or self._stop.is_set()

        with self._changed:
            wait_in_steps(partial(self._changed.wait_for, is_decided), timeout)
        if self.fatal:
            raise self.fatal
        return self.current()

    def heartbeat_soon(self) -> None:
        """Ask for an early heartbeat: a call was refused, or the machine may have slept."""
        with self._changed:
            self._heartbeat_wanted = True
            self._changed.notify_all()

    def _run(self) -> None:
        stop = None
        while True:
            with self._changed:
                if stop is self._stop or not self._started:
                    self._thread = None
                    return
                stop = self._stop
            self._keep(stop)

    def _keep(self, stop: WatchedEvent) -> None:
        loss = None
        try:
            while True:
                loss = self._hold(stop, self._acquire(stop, loss))
                log.warning("the lease is lost: %s", loss.cause)
                self._publish(None)
        except Cancelled:
            pass
        except BeeOSError as error:
            log.error("%s", error)
            self.fatal = error
        except Exception as error:
            log.exception("the lease thread failed")
            self.fatal = BeeOSError(f"the lease thread failed: {error!r}")
        finally:
            self._ask_for_chores()
            self._publish(None)

    def _acquire(self, stop: WatchedEvent, step: Step | None) -> Lease:
        """Register until there is a lease. `step` is what ended the last one."""
        since, starved = steady(), False
        seen = Counter[Action]()
        delays = backoff.STARTUP.delays()
        fenced_delays = (self._fenced_retry or backoff.FENCED).delays()
        while not (step and step.lease):
            delay = 0.0
            if step:
                seen[step.action] += 1
                self._prepare(step, seen[step.action])
                free_roll = step.action is Action.ROLL and seen[Action.ROLL] <= _FREE_ROLLS
                if step.action is Action.FENCED:
                    delay = next(fenced_delays)
                elif step.action is Action.PENDING and step.wait is not None:
                    delay = max(step.wait, 0.05)
                elif step.action is not Action.REGISTER and not free_roll:
                    delay = max(next(delays), step.wait or 0)
            wake, starving = steady() + delay, since + self._starvation_after
            if not starved and wake >= starving:
                self._sleep_until(stop, starving)
                starved = True
                log.warning("no lease for %.0f s", steady() - since)
                self._callbacks.post_or_drop(self.starvation_listeners, steady() - since, False)
            self._sleep_until(stop, wake)
            step = self._register(stop)
        if starved:
            self._callbacks.post_or_drop(self.starvation_listeners, steady() - since, True)
        return step.lease

    def _prepare(self, step: Step, count: int) -> None:
        """Do what a step asks before the next registration, or raise if there is to be none."""
        if step.action is Action.ROLL:
            with self._identity_lock:
                self._store.roll(step.generation)
        elif step.action is Action.FENCED:
            if not self._fenced_retry or count > self._fenced_retry.max_attempts:
                raise LeaseLost(str(step.cause), code="fenced")
        elif step.action is Action.RESET:
            raise ApiError(
                "Cloud knows this instance under another journal store. Restore "
                f"{self._store.folder / FILE_NAME}, or have the owner reset the instance "
                f"({step.cause})",
                status=409,
                code="owner_reset_required",
                request_id=getattr(step.cause, "request_id", None),
            )
        elif step.action is Action.FAIL and isinstance(step.cause, Exception):
            raise step.cause

    def _register(self, stop: WatchedEvent) -> Step:
        registrar, identity = self.registrar, self._store.identity
        self._ask_for_chores()
        answer = _answer(registrar.register, stop, identity)
        now, first = registrar.clock.now(), not self.acquired
        step = after_register(answer, identity, registrar.instance_id, now=now, first=first)
        if step.action is Action.FENCED and identity is self._store.resumed:
            # Cloud never takes it again. It still keeps a new one waiting while another is live.
            step = Step(Action.ROLL, "the saved registration is outdated, as in a backup")
        if step.action not in (Action.HOLD, Action.RESET, Action.FAIL):
            quiet = step.action in (Action.ROLL, Action.PENDING)
            log.log(logging.INFO if quiet else logging.WARNING, "not registered: %s", step.cause)
        return step

    def _hold(self, stop: WatchedEvent, lease: Lease) -> Step:
        """Heartbeat until the lease is lost, and give the step that lost it."""
        self.acquired += 1
        self._store.resumed = None  # from now on, a fence is meant for this process
        log.info("holding a lease on %s, epoch %s", lease.instance_id, lease.runtime_epoch)
        while True:
            lifetime = parse_time(lease.expires_at) - self.registrar.clock.now()
            expiry = steady() + lifetime
            self._publish((lease, expiry))
            self._ask_for_chores()
            delay = min(lease.heartbeat_interval_ms / 1000, lifetime / 2)
            self._sleep_until(stop, steady() + delay, earliest=steady() + min(0.25, delay / 4))
            step = self._renew(stop, lease, expiry)
            if step.lease is None:
                return step
            lease = step.lease

    def _renew(self, stop: WatchedEvent, lease: Lease, expiry: float) -> Step:
        delays = backoff.RECONNECT.delays()
        while (left := expiry - steady()) > 0:
            # Half of what is left, so that a silent server leaves time for another try.
            timeout = min(10, max(left / 2, min(left, 0.5)))
            answer = _answer(
                self.registrar.heartbeat, stop, lease, self._connection_status, timeout
            )
            step = after_heartbeat(answer, lease)
            if step.action is not Action.RETRY:
                return step
            left = max(0.0, expiry - steady())
            log.warning("a heartbeat failed with %.1f s of lease left: %s", left, step.cause)
            # Both our delay and Cloud's Retry-After are cut to leave time for another try.
            ours = min(next(delays), left / 3)
            asked = min(step.wait or 0, left * 0.75)
            pause = max(ours, asked, 0.05)
            self._sleep_until(stop, min(steady() + pause, expiry))
        return Step(Action.REGISTER, "it expired before a heartbeat got through")

    def _ask_for_chores(self) -> None:
        if not self._chores_are_queued:
            self._chores_are_queued = True
            self._upkeep.submit(self._do_chores)

    def _do_chores(self) -> None:
        self._chores_are_queued = False
        call_each(list(self.chores))
        with self._identity_lock:
            self._restore_identity()

    def _restore_identity(self) -> None:
        """Save the identity again if its file is lost, since Cloud would refuse a new one.

        An identity that has never won a lease may be the wrong one, and is not saved again.
        """
        try:
            if self.acquired and not self.fatal and self._store.save_if_lost():
                folder = self._store.folder
                log.warning("the identity in %s was deleted or replaced; it is saved again", folder)
        except StateError as error:
            log.error("%s. Without it, Cloud will refuse the next start", error)

    def _sleep_until(
        self, stop: WatchedEvent, moment: float, earliest: float | None = None
    ) -> None:
        """`heartbeat_soon` brings the moment forward to `earliest`."""
        with self._changed:
            while True:
                _raise_if_stopped(stop)
                if self._heartbeat_wanted and earliest is not None:
                    self._heartbeat_wanted, moment = False, min(moment, earliest)
                if steady() >= moment:
                    return
                self._changed.wait(moment - steady())

    def _publish(self, held: tuple[Lease, float] | None) -> None:
        with self._changed:
            before, self._held = self._held, held
            self._changed.notify_all()
        call_each(list(self.watchers))
        if bool(before) != bool(held):
            self._callbacks.post_or_drop(self.change_listeners, held[0] if held else None)


def _answer(call: Callable[..., Any], stop: WatchedEvent, *args: Any) -> Any:
    """Cloud's JSON, or the exception in its place."""
    try:
        answer = call_user_code(call, stop, *args)
    except Exception as error:  # a signer may raise anything
        answer = error
    _raise_if_stopped(stop)
    return answer


def _raise_if_stopped(stop: WatchedEvent) -> None:
    if stop.is_set():
        raise Cancelled("the lease client is stopping")


class Registrar:
    """One registration or one heartbeat, which gives Cloud's JSON as it came."""

    def __init__(self, http: Http, instance_id: str, revision: str, digest: str) -> None:
        self._http, self.instance_id, self.clock = http, instance_id, http.clock
        self._offer: JsonObject = {
            "contractRevision": revision,
            "manifestDigest": digest,
            "runtimeRpcProtocolVersion": 1,
        }

    def advertise(self, methods: Iterable[str], capabilities: Iterable[str]) -> None:
        methods, capabilities = advertised(methods, capabilities)
        self._offer.update(runtimeMethods=methods, capabilities=capabilities)

    def register(self, stop: WatchedEvent, identity: Identity) -> Any:
        return self._prove(stop, "register", {**identity._asdict(), **self._offer})

    def heartbeat(
        self,
        stop: WatchedEvent,
        lease: Lease,
        status: Callable[[], str | None] | None,
        timeout: float,
    ) -> Any:
        payload = present(
            leaseId=lease.lease_id,
            handlerIdentity=lease.handler_identity,
            runtimeEpoch=lease.runtime_epoch,
            msConnectionStatus=None if status is None else call_in_fresh_context(status),
        )
        return self._prove(stop, "heartbeat", payload, lease.registration_id, timeout=timeout)

    def _prove(
        self,
        stop: WatchedEvent,
        purpose: str,
        payload: JsonObject,
        *ids: str,
        timeout: float | None = None,
    ) -> Any:
        def build(_: None) -> JsonObject:
            return with_proof(
                self._http.key,
                f"runtime.{purpose}",
                self.instance_id,
                payload,
                now=self.clock.now(),
                nonce=os.urandom(18),
            )

        caller = Caller(self._http, Scope(None, stop, ONCE))  # the keeper has its own schedule
        return caller.call(f"runtime{purpose.title()}", *ids, build=build, timeout=timeout)
