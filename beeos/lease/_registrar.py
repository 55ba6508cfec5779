"""One registration or one heartbeat, which gives Cloud's JSON as it came."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterable

from .._net.caller import Caller
from .._net.http import Http
from .._net.scope import ONCE, Scope
from .._runtime.threads import WatchedEvent, call_in_fresh_context
from ..wire._json import present
from ..wire._lease import Lease
from ..wire._methods import advertised
from ..wire._signing import with_proof
from ..wire._types import JsonObject
from ._identity import Identity


class Registrar:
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
