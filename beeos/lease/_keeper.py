"""Gets the lease and keeps it alive, by carrying out the steps that `_state` decides.

`register` and `heartbeat` do that on the thread that calls them. After `start`, that is the `lease`
thread, which is a loop round the two. Users' listeners then run on a callback thread, and `chores`
on the `upkeep` thread. By hand there is no thread of ours, and the caller's does those too. Any
thread may start, stop, wait, send a heartbeat or read the lease, but only one at a time registers.

`_changed` guards starting and stopping, the wish for an early heartbeat, and changes of `_held`.
That is replaced whole, so `valid` reads it with no lock and may be called under any other.
`_changed` is never held during a request, or while one of the SDK's own `watchers` runs.
`_beating` is held through a heartbeat, so that an older credential never replaces a newer one.

A lease is judged on this machine's steady clock, so Cloud may end one before we know.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import logging
import math
import os
import threading
from functools import partial
from typing import Any, Callable, Iterable, Iterator

from typing_extensions import get_args

from .. import backoff
from .._net.caller import Caller, Scope
from .._net.http import Http
from .._runtime.host import Birthplace, steady, wait_in_steps
from .._runtime.threads import (
    CallbackQueue,
    Listeners,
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
from ._state import Action, Search, Step, after_heartbeat, after_register

log = logging.getLogger("beeos.lease")

_SHORTEST_TRY = 1.0  # seconds that a registration gets, however little is left of its timeout


class Mode(enum.Enum):
    BY_HAND = "the user calls `register` and `heartbeat`"
    THREAD = "the lease thread does"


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
        self._beating = threading.RLock()
        self._interval_ms = 0  # between heartbeats, as Cloud asked
        self._retry_delays: Iterator[float] | None = None  # while heartbeats fail
        self._heartbeat_wanted = False
        self._step: Step | None = None  # what ended the last lease, until `_register` acts on it
        self._search: Search | None = None
        self._mode: Mode | None = None  # since it was last opened
        self._stop = WatchedEvent()  # each opening has its own
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._changed:
            if self._open() is Mode.THREAD:
                raise ConfigError("the lease client is already started")
            self._upkeep.keep()
            self._mode = Mode.THREAD
            # A thread that outlasted its stop, in a slow signer, goes on to serve this start.
            self._thread = self._thread or spawn("lease", self._run)

    def stop(self) -> None:
        with self._changed:
            thread = self._thread
            self._stop.set()
            self._changed.notify_all()
        join(thread, 5)
        self._publish(None)
        self._upkeep.join(5)
        self._callbacks.join(1)

    def register(self, timeout: float | None) -> Lease:
        with self._changed:
            mode = self._open()
        return self.wait(timeout) if mode is Mode.THREAD else self._register(self._stop, timeout)

    def heartbeat(self) -> Lease:
        self._check_process()
        stop = self._stop
        with self._beating:
            held = self._held
            if held is None:
                raise LeaseLost("there is no lease")
            step = self._try_to_renew(stop, *held)
            if step.action is Action.RETRY:
                return self._plan_retry(step, *held)
            if step.lease:
                return self._hold(step.lease)
            log.warning("the lease is lost: %s", step.cause)
            self._step = step
            self._publish(None)
        raise LeaseLost(f"the lease is lost: {step.cause}")

    def confirm(self) -> None:
        """Cloud has refused a call. By hand, nothing else would find that the lease is lost."""
        if self._mode is Mode.BY_HAND:
            self.heartbeat()

    def valid(self) -> Lease | None:
        held = self._held
        return held[0] if held and steady() < held[1] else None

    def current(self) -> Lease:
        self._check_process()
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

    def _check_process(self) -> None:
        if self._birthplace.forked:
            raise LeaseLost("a lease does not survive a fork; start the client in the child")

    def _open(self) -> Mode:
        """Under the lock. Load the identity, unless the client is in use already."""
        if self._birthplace.forked:  # the threads are the parent's, and may have held the locks
            self._birthplace, self._callbacks = Birthplace(), CallbackQueue("lease")
            self._upkeep, self._identity_lock = Pool("upkeep", 1), threading.Lock()
            self._beating, self._chores_are_queued = threading.RLock(), False
            self._mode = self._thread = self._held = None
        if self._mode is None or self._stop.is_set():
            self._store.open()
            self._mode, self._stop = Mode.BY_HAND, WatchedEvent()
            self.fatal = self._step = self._search = None
        return self._mode

    def _run(self) -> None:
        stop = None
        while True:
            with self._changed:
                if stop is self._stop or self._stop.is_set() or self._mode is Mode.BY_HAND:
                    self._thread = None
                    self._upkeep.join(0)  # `stop` may have given up on us before our last chores
                    return
                stop = self._stop
            self._keep(stop)

    def _keep(self, stop: WatchedEvent) -> None:
        try:
            while True:
                lease = self.valid() or self._register(stop, None)
                with contextlib.suppress(LeaseLost):
                    while True:
                        delay = lease.heartbeat_interval_ms / 1000
                        least = delay if self._retry_delays else min(0.25, delay / 4)
                        self._sleep_until(stop, steady() + delay, earliest=steady() + least)
                        lease = self.heartbeat()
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

    def _register(self, stop: WatchedEvent, timeout: float | None) -> Lease:
        """After a timeout, the next call takes up the search where this one left it."""
        deadline = math.inf if timeout is None else steady() + timeout
        if self._held:
            self._publish(None)
        search = self._search = self._search or Search(self._fenced_retry, steady())
        step, self._step = self._step, None
        while not (step and step.lease):
            if step:
                self._prepare(step, search.plan(step, steady()))
            self._wait_for_try(stop, search, deadline)
            step = self._try_to_register(stop, max(deadline - steady(), _SHORTEST_TRY))
        if search.is_starved:
            self._tell(self.starvation_listeners, steady() - search.since, True)
        lease, self._search = step.lease, None
        self.acquired += 1
        self._interval_ms = lease.heartbeat_interval_ms
        self._store.resumed = None  # from now on, a fence is meant for this process
        log.info("holding a lease on %s, epoch %s", lease.instance_id, lease.runtime_epoch)
        return self._hold(lease)

    def _wait_for_try(self, stop: WatchedEvent, search: Search, deadline: float) -> None:
        wake, starving = min(search.next_at, deadline), search.since + self._starvation_after
        if not search.is_starved and max(wake, steady()) >= starving:
            self._sleep_until(stop, starving)
            search.is_starved = True
            log.warning("no lease for %.0f s", steady() - search.since)
            self._tell(self.starvation_listeners, steady() - search.since, False)
        self._sleep_until(stop, wake)
        if search.next_at > deadline:
            raise LeaseLost(f"there is no lease yet: {search.cause}", transient=True)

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

    def _try_to_register(self, stop: WatchedEvent, timeout: float) -> Step:
        registrar, identity = self.registrar, self._store.identity
        self._ask_for_chores()
        answer = _answer(registrar.register, stop, identity, timeout)
        now, first = registrar.clock.now(), not self.acquired
        step = after_register(answer, identity, registrar.instance_id, now=now, first=first)
        if step.action is Action.FENCED and identity is self._store.resumed:
            # Cloud never takes it again. It still keeps a new one waiting while another is live.
            step = Step(Action.ROLL, "the saved registration is outdated, as in a backup")
        if step.action not in (Action.HOLD, Action.RESET, Action.FAIL):
            quiet = step.action in (Action.ROLL, Action.PENDING)
            log.log(logging.INFO if quiet else logging.WARNING, "not registered: %s", step.cause)
        return step

    def _hold(self, lease: Lease) -> Lease:
        """A lease that was resumed may have less time left than Cloud's interval."""
        lifetime = parse_time(lease.expires_at) - self.registrar.clock.now()
        interval_ms = min(self._interval_ms, int(lifetime * 1000 / 2))
        lease = dataclasses.replace(lease, heartbeat_interval_ms=interval_ms)
        self._retry_delays = None
        self._publish((lease, steady() + lifetime))
        self._ask_for_chores()
        return lease

    def _try_to_renew(self, stop: WatchedEvent, lease: Lease, expiry: float) -> Step:
        if (left := expiry - steady()) > 0:
            # Half of what is left, so that a silent server leaves time for another try.
            timeout = min(10, max(left / 2, min(left, 0.5)))
            answer = _answer(
                self.registrar.heartbeat, stop, lease, self._connection_status, timeout
            )
            step = after_heartbeat(answer, lease)
            if step.action is not Action.RETRY or steady() < expiry:
                return step
        return Step(Action.REGISTER, "it expired before a heartbeat got through")

    def _plan_retry(self, step: Step, lease: Lease, expiry: float) -> Lease:
        left = max(0.0, expiry - steady())
        log.warning("a heartbeat failed with %.1f s of lease left: %s", left, step.cause)
        self._retry_delays = self._retry_delays or backoff.RECONNECT.delays()
        # Both our delay and Cloud's Retry-After are cut to leave time for another try.
        ours = min(next(self._retry_delays), left / 3)
        asked = min(step.wait or 0, left * 0.75)
        pause = min(max(ours, asked, 0.05), left)
        return dataclasses.replace(lease, heartbeat_interval_ms=math.ceil(pause * 1000))

    def _ask_for_chores(self) -> None:
        if self._mode is Mode.BY_HAND:
            self._do_chores()
        elif not self._chores_are_queued:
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
                wait_in_steps(self._changed.wait, moment - steady())

    def _publish(self, held: tuple[Lease, float] | None) -> None:
        with self._changed:
            held = None if self._stop.is_set() else held
            before, self._held = self._held, held
            self._changed.notify_all()
        call_each(list(self.watchers))
        if bool(before) != bool(held):
            self._tell(self.change_listeners, held[0] if held else None)

    def _tell(self, listeners: Listeners, *args: Any) -> None:
        if self._mode is Mode.BY_HAND:
            call_each(listeners, *args)
        else:
            self._callbacks.post_or_drop(listeners, *args)


def _answer(call: Callable[..., Any], stop: WatchedEvent, *args: Any) -> Any:
    """Cloud's JSON, or the exception in its place."""
    try:
        answer = call_user_code(call, stop, *args)
    except Exception as error:  # a signer may raise anything
        answer = error
    _raise_if_stopped(stop)
    return answer


def _checked_status(source: Callable[[], str | None]) -> str | None:
    """Cloud refuses a heartbeat with any other value, which would cost the lease."""
    try:
        status = call_in_fresh_context(source)
        if status is None or status in get_args(ConnectionState):
            return status
        log.warning("connection_status gave %.40r, so Cloud is told 'unknown'", status)
    except Exception as error:
        log.warning("connection_status raised %r, so Cloud is told 'unknown'", error)
    return "unknown"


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

    def register(self, stop: WatchedEvent, identity: Identity, timeout: float) -> Any:
        payload = {**identity._asdict(), **self._offer}
        return self._prove(stop, "register", payload, timeout=min(timeout, self._http.timeout))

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
            msConnectionStatus=None if status is None else _checked_status(status),
        )
        return self._prove(stop, "heartbeat", payload, lease.registration_id, timeout=timeout)

    def _prove(
        self, stop: WatchedEvent, purpose: str, payload: JsonObject, *ids: str, timeout: float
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
