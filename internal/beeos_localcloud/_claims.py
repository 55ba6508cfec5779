"""Claims on operations."""

from __future__ import annotations

import itertools

from ._core import Answer, Json, Refusal, Request, found, leased, new_id
from ._leases import Leases
from ._operations import Ledger, Operations

_HOLDER = "handlerIdentity runtimeEpoch journalStoreId journalGeneration runtimeLeaseCredential"
_ASKING = "claimRequestId instanceId"
_FENCE = "claimId fencingToken operationId requestMessageId"
_REASONS = ("completed", "cancelled", "worker_shutdown", "claim_rejected")


class Claims:
    def __init__(self, leases: Leases, operations: Operations) -> None:
        self._leases, self._ledgers = leases, operations.ledgers
        self._tokens = itertools.count(1)
        self._claims: dict[str, Json] = {}  # by operation id

    @leased("runtimeClaimNext", "POST /claims/next")
    def next(self, request: Request) -> Json:
        body = self._held(request, _ASKING)
        if body is None:
            return {"status": "fenced"}
        for claim in self._claims.values():
            if claim["claimRequestId"] == body["claimRequestId"]:
                return claim
        for operation_id, ledger in self._ledgers.items():
            if not ledger.responses and operation_id not in self._claims:
                return self._claim(ledger, body)
        return {"status": "empty"}

    @leased("runtimeClaimExact", "POST /operations/*/claims")
    def exact(self, request: Request, operation_id: str) -> Json:
        body = self._held(request, f"{_ASKING} operationId requestMessageId dispatchEpoch")
        ledger = found(self._ledgers, operation_id, "operation")
        if body is None or ledger.responses:
            return {"status": "fenced" if body is None else "terminal"}
        if body["dispatchEpoch"] != body["runtimeEpoch"]:
            return {"status": "epoch_handoff_required"}
        claim = self._claims.get(operation_id) or self._claim(ledger, body)
        same = claim["claimRequestId"] == body["claimRequestId"]
        return claim if same else {"status": "already_claimed"}

    @leased("runtimeClaimRenew", "POST /operations/*/claims/renew")
    def renew(self, request: Request, operation_id: str) -> Json:
        return {"status": self._standing(self._held(request, _FENCE), operation_id)}

    @leased("runtimeClaimRelease", "POST /operations/*/claims/release")
    def release(self, request: Request, operation_id: str) -> Answer:
        body = self._held(request, f"{_FENCE} reason")
        if body and body["reason"] not in _REASONS:
            raise Refusal(400, "invalid_argument", "unknown reason")
        if self._standing(body, operation_id) == "fenced":
            raise Refusal(409, "fenced", "the claim is another's")
        self._claims.pop(operation_id, None)
        return Answer(204, None)

    def _standing(self, body: Json | None, operation_id: str) -> str:
        ledger, claim = (
            found(self._ledgers, operation_id, "operation"),
            self._claims.get(operation_id),
        )
        if body is None or (claim and any(body[name] != claim[name] for name in _FENCE.split())):
            return "fenced"
        return "terminal" if ledger.responses else "renewed" if claim else "expired"

    def _held(self, request: Request, more: str) -> Json | None:
        """The body, if it comes from the live lease."""
        body = request.fields(optional="", **dict.fromkeys(f"{_HOLDER} {more}".split(), str))
        lease = self._leases.holder(body["runtimeLeaseCredential"])
        known = {**lease.registration, **lease.authority}
        return body if all(body[name] == known[name] for name in _HOLDER.split()[:4]) else None

    def _claim(self, ledger: Ledger, body: Json) -> Json:
        self._claims[ledger.record["operationId"]] = claim = {
            "status": "claimed",
            "claimRequestId": body["claimRequestId"],
            "claimId": new_id(),
            "fencingToken": str(next(self._tokens)),
            "operationId": ledger.record["operationId"],
            "requestMessageId": ledger.record["requestMessageId"],
        }
        return claim
