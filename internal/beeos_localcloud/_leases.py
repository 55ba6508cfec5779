"""Registrations, heartbeats and lease credentials."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field

from ._auth import PROOF_FIELDS, Auth
from ._core import Answer, Json, Refusal, Request, World, new_id, signed

_STATUSES = ("unknown", "connecting", "connected", "reconnecting", "disconnected", "failed")


@dataclass
class Lease:
    registration: Json
    epoch: str
    issued: float
    expires: float = 0
    id: str = field(default_factory=new_id)
    fenced_until: float | None = None
    # A credential lasts until the expiry that it came with.
    credentials: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def authority(self) -> Json:
        handler = self.registration["handlerIdentity"]
        return {"leaseId": self.id, "handlerIdentity": handler, "runtimeEpoch": self.epoch}


class Leases:
    def __init__(self, world: World, auth: Auth, ttl: float) -> None:
        self._world, self._auth, self._ttl = world, auth, ttl
        self._intents: dict[str, str] = {}  # payload hashes by registration id
        self.latest: Lease | None = None

    @property
    def live(self) -> Lease | None:
        lease = self.latest
        alive = lease and lease.fenced_until is None and lease.expires > self._world.now()
        return lease if alive else None

    def holder(self, credential: object) -> Lease:
        lease = self.live
        if lease is None or lease.credentials.get(str(credential), 0) <= self._world.now():
            raise Refusal(401, "invalid_lease", "the credential belongs to no live lease")
        return lease

    def check_authority(self, claimed: Json) -> Lease:
        lease = self.holder(claimed.get("runtimeLeaseCredential"))
        if any(claimed.get(name) != value for name, value in lease.authority.items()):
            raise Refusal(403, "lease_mismatch", "the authority is not the live lease's")
        return lease

    @signed("runtimeRegister", "POST /runtime/registrations")
    def register(self, request: Request) -> Json | Answer:
        texts = "registrationId handlerIdentity contractRevision manifestDigest journalStoreId"
        body = request.fields(
            optional=f"{PROOF_FIELDS} signature",
            **dict.fromkeys([*texts.split(), "journalGeneration"], str),
            runtimeRpcProtocolVersion=int,
            runtimeMethods=list,
            capabilities=list,
        )
        intent = self._auth.check_proof(body, "runtime.register", "beeos.runtime.registration.v1")
        name, latest = body["registrationId"], self.latest
        if self._intents.get(name, intent) != intent:
            raise Refusal(409, "conflict", "registration_id intent conflict")
        if latest and name in self._intents:
            if name != latest.registration["registrationId"]:
                return self._fenced(latest)
            if latest.fenced_until is None:
                return self._active(latest)
        elif latest:
            self._check_succession(latest.registration, body)
        if latest and (latest.fenced_until or 0) > self._world.now():
            return self._fenced(latest)
        self._intents[name] = intent
        epoch = str(int(latest.epoch) + 1 if latest else 1)
        self.latest = lease = Lease(body, epoch, self._world.now())
        self._renew(lease)
        return self._active(lease)

    @signed("runtimeHeartbeat", "POST /runtime/registrations/*/heartbeat")
    def heartbeat(self, request: Request, registration_id: str) -> Json:
        body = request.fields(
            optional=f"{PROOF_FIELDS} signature msConnectionStatus",
            leaseId=str,
            handlerIdentity=str,
            runtimeEpoch=str,
        )
        self._auth.check_proof(body, "runtime.heartbeat", "beeos.runtime.heartbeat.v1")
        if body.get("msConnectionStatus", "unknown") not in _STATUSES:
            raise Refusal(400, "invalid_argument", "unknown msConnectionStatus")
        lease = self.latest
        if lease is None or registration_id not in self._intents:
            raise Refusal(404, "not_found", "no such registration")
        theirs = all(body[name] == value for name, value in lease.authority.items())
        if not theirs or lease.fenced_until is not None:
            return {"status": "fenced", "activeRuntimeEpoch": lease.epoch}
        if not self.live:
            return {"status": "expired"}
        self._renew(lease)
        return {"status": "renewed", **self._terms(lease)}

    def _check_succession(self, last: Json, body: Json) -> None:
        if body["journalStoreId"] != last["journalStoreId"]:
            raise Refusal(
                409, "conflict", "journal store change requires owner reset authorization"
            )
        current = int(last["journalGeneration"])
        if body["journalGeneration"] != str(current + 1):
            numbers = f"current={current} expected={current + 1}"
            raise Refusal(
                409, "conflict", f"journal generation must advance exactly once: {numbers}"
            )
        if self.live:
            raise Refusal(409, "conflict", "active runtime lease requires explicit handoff")

    def _renew(self, lease: Lease) -> None:
        now = self._world.now()
        lease.expires = now + self._ttl
        lease.credentials = {old: end for old, end in lease.credentials.items() if end > now}
        lease.credentials[f"lease-{secrets.token_urlsafe(24)}"] = lease.expires

    def _terms(self, lease: Lease) -> Json:
        return {
            "leaseExpiresAt": self._world.stamp(lease.expires),
            "runtimeLeaseCredential": list(lease.credentials)[-1],
        }

    def _active(self, lease: Lease) -> Json:
        return {
            "status": "active",
            "instanceId": self._world.instance_id,
            "runtimeEpoch": lease.epoch,
            "journalStoreId": lease.registration["journalStoreId"],
            "journalGeneration": lease.registration["journalGeneration"],
            "leaseId": lease.id,
            "issuedAt": self._world.stamp(lease.issued),
            "heartbeatIntervalMs": round(self._ttl * 250),
            **self._terms(lease),
        }

    def _fenced(self, lease: Lease) -> Json:
        epochs = {"runtimeEpoch": lease.epoch, "activeRuntimeEpoch": str(int(lease.epoch) + 1)}
        return {"status": "fenced", "activationId": new_id(), **epochs}
