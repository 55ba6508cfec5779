"""One registration or one heartbeat, and what its answer asks of the identity."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from .._net.caller import ONCE, Caller
from .._net.transport import Transport
from ..errors import ApiError, BeeOSError, ProtocolError
from ..wire._json import counter, need, present
from ..wire._lease import Lease, classify_conflict, credential_of
from ..wire._signing import with_proof
from ..wire._time import parse_time
from . import _identity


class NotYet(BeeOSError):
    """No lease this time. `code` is "pending", "fenced", "rolled", "handoff" or "refused"."""


class Registrar(Caller):
    def __init__(self, transport: Transport, instance_id: str, folder: Path, saving: bool) -> None:
        super().__init__(transport, None)
        self._retry = ONCE  # the lease loop has its own schedule
        self._instance_id, self._folder, self._saving = instance_id, folder, saving

    def open(self, handler_identity: str | None) -> None:
        """Continue the saved identity, or begin one."""
        saved = _identity.load(self._folder)
        identity = saved or (
            _identity.fresh() if self._saving else _identity.derived(self._instance_id)
        )
        if handler_identity not in (None, identity.handlerIdentity):
            identity = identity._replace(handlerIdentity=str(handler_identity))
            identity = identity.rolled() if saved else identity
        self._identity = identity
        if identity != saved:
            self._adopt(identity)

    def expiry(self, lease: Lease) -> float:
        return parse_time(lease.expires_at) - self._transport._clock.now()

    def register(self, offer: dict[str, Any]) -> Lease:
        identity = self._identity
        try:
            answer = self._prove("runtimeRegister", "register", {**identity._asdict(), **offer})
        except ApiError as error:
            if error.status == 409:
                raise self._conflict(error) from None
            raise
        status = need(answer, "status", str)
        if status == "pending_activation":
            wait = answer.get("retryAfterMs")
            seconds = min(wait / 1000, 3600) if isinstance(wait, (int, float)) else None
            raise NotYet("waiting for activation", code="pending", retry_after=seconds)
        if status == "fenced":
            raise NotYet("fenced by another registration", code="fenced")
        if status != "active":
            raise ProtocolError(f"runtimeRegister: unknown status {status[:40]!r}")
        interval = answer.get("heartbeatIntervalMs")
        lease = Lease(
            instance_id=need(answer, "instanceId", str),
            handler_identity=identity.handlerIdentity,
            runtime_epoch=counter(answer, "runtimeEpoch"),
            lease_id=need(answer, "leaseId", str),
            journal_store_id=need(answer, "journalStoreId", str),
            journal_generation=counter(answer, "journalGeneration"),
            registration_id=identity.registrationId,
            expires_at=need(answer, "leaseExpiresAt", str),
            heartbeat_interval_ms=interval
            if isinstance(interval, int) and interval > 0
            else 15_000,
            credential=credential_of(answer),
        )
        ours = (self._instance_id, identity.journalStoreId, identity.journalGeneration)
        if (lease.instance_id, lease.journal_store_id, lease.journal_generation) != ours:
            raise ProtocolError("Cloud granted a lease for another instance, store or generation")
        if self.expiry(lease) <= 0:
            raise self._roll("the saved registration has expired")
        return lease

    def heartbeat(self, lease: Lease, connection: str | None, timeout: float) -> Lease:
        """Raises NotYet if the lease is lost, and another error if it may still be ours."""
        payload = present(
            leaseId=lease.lease_id,
            handlerIdentity=lease.handler_identity,
            runtimeEpoch=lease.runtime_epoch,
            msConnectionStatus=connection,
        )
        try:
            answer = self._prove(
                "runtimeHeartbeat", "heartbeat", payload, lease.registration_id, timeout=timeout
            )
        except ApiError as error:
            if 400 <= (error.status or 0) < 500 and not error.transient:
                raise NotYet(str(error), code="refused") from None
            raise
        status = need(answer, "status", str)
        if status == "fenced":
            raise NotYet("fenced by another registration", code="fenced")
        if status == "expired":
            raise self._roll("Cloud says that the lease has expired")
        if status != "renewed":
            raise ProtocolError(f"runtimeHeartbeat: unknown status {status[:40]!r}")
        expires_at = need(answer, "leaseExpiresAt", str)
        parse_time(expires_at)
        return dataclasses.replace(lease, expires_at=expires_at, credential=credential_of(answer))

    def _prove(
        self, operation: str, purpose: str, payload: dict[str, Any], *ids: str, **options: Any
    ) -> Any:
        key, clock = self._transport._key, self._transport._clock

        def build(_: None) -> dict[str, Any]:
            proving = (key, f"runtime.{purpose}", self._instance_id, payload)
            return with_proof(*proving, now=clock.now(), nonce=os.urandom(18))

        return self._call(operation, *ids, build=build, **options)

    def _conflict(self, error: ApiError) -> BeeOSError:
        kind, generation = classify_conflict(f"{error} {error.body}")
        if kind == "roll":
            return self._roll(str(error), generation)
        if kind == "handoff":
            return NotYet(f"waiting for a predecessor's lease to end ({error})", code="handoff")
        return ApiError(
            f"Cloud knows this instance under another journal store. Restore "
            f"{self._folder / _identity.FILE_NAME}, or have the owner reset the instance ({error})",
            status=409,
            code="owner_reset_required",
            request_id=error.request_id,
        )

    def _roll(self, why: str, generation: int | None = None) -> NotYet:
        self._adopt(self._identity.rolled(generation))
        return NotYet(why, code="rolled")

    def _adopt(self, identity: _identity.Identity) -> None:
        if self._saving:
            _identity.save(self._folder, identity)
        self._identity = identity
