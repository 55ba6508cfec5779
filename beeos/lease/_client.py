"""The public face of the lease."""

from __future__ import annotations

import os
from typing import Callable, Iterable, Optional, TypeVar

from .. import backoff
from .._net.http import Transport
from .._runtime import Face, core_of
from .._runtime.threads import blocking
from ..errors import BeeOSError
from ..wire._answers import CONTRACT_REVISION, MANIFEST_DIGEST, Lease
from ..wire._types import ConnectionState
from ._identity import IdentityStore
from ._keeper import Keeper, Registrar

_OnChange = TypeVar("_OnChange", bound=Callable[[Optional[Lease]], object])
_OnStarvation = TypeVar("_OnStarvation", bound=Callable[[float, bool], object])


class Client(Face[Keeper]):
    """Holds the instance's lease: on a thread from `start()`, or by hand from `register()`.

    With `fenced_retry=None` a fence is fatal. With `save_identity=False` nothing is written.
    `connection_status` is asked before each heartbeat, on its thread, and must not block. If it
    raises, or gives what is no `wire.ConnectionState` or None, Cloud is told "unknown".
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
        connection_status: Callable[[], ConnectionState | None] | None = None,
        contract_revision: str = CONTRACT_REVISION,
        manifest_digest: str = MANIFEST_DIGEST,
    ) -> None:
        blocking(connection_status)
        store = IdentityStore(state_dir, instance_id, handler_identity, saving=save_identity)
        registrar = Registrar(core_of(transport), instance_id, contract_revision, manifest_digest)
        self._core = Keeper(registrar, store, fenced_retry, starvation_after, connection_status)
        registrar.advertise(methods, capabilities)

    @property
    def error(self) -> BeeOSError | None:
        """What has ended the client since its last start, or None."""
        return self._core.fatal

    def on_change(self, listener: _OnChange) -> _OnChange:
        """Call `listener(lease)` for each new lease, and with None when it is lost."""
        self._core.change_listeners.append(blocking(listener))
        return listener

    def on_starvation(self, listener: _OnStarvation) -> _OnStarvation:
        """Call `listener(seconds, recovered)` after a long time with no lease, and at its end."""
        self._core.starvation_listeners.append(blocking(listener))
        return listener

    def register(self, timeout: float | None = None) -> Lease:
        """Register on this thread, as often as Cloud's answers ask for, and give the lease.

        After `timeout` seconds it raises LeaseLost, and the next call goes on from there. It raises
        a refusal that no later try would get past. On a started client it only waits.
        """
        return self._core.register(timeout)

    def heartbeat(self) -> Lease:
        """Send one heartbeat, and give the lease. The next is due after `heartbeat_interval_ms`.

        If it does not get through, that is logged, and the lease comes with its old expiry and a
        short interval. Raises LeaseLost once the lease is over.
        """
        return self._core.heartbeat()

    def start(self) -> None:
        """Load the identity, then register and send heartbeats in the background."""
        self._core.start()

    def stop(self) -> None:
        """Stop heartbeats. Cloud has no way to give a lease back, so it runs out there."""
        self._core.stop()

    def current(self) -> Lease:
        """The lease with its newest credential. Raises LeaseLost if there is none."""
        return self._core.current()

    def wait(self, timeout: float | None = None) -> Lease:
        """Wait for a lease. Raises the refusal that ended the client, or else LeaseLost."""
        return self._core.wait(timeout)

    def __enter__(self) -> Client:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Raises the error that ended the client, unless the block has an error of its own."""
        self.stop()
        if self.error and not any(isinstance(each, Exception) for each in exc_info):
            raise self.error
