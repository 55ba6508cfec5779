"""Claims on operations. The Message Service does not serve them yet; nothing here needs them."""

from __future__ import annotations

import uuid
from typing import Any, Mapping, cast

from typing_extensions import Literal

from ._net.caller import HttpClient, LeaseSource
from ._net.http import Transport
from .errors import ProtocolError
from .wire._answers import Lease
from .wire._json import need
from .wire._redact import Secretive
from .wire._types import Claim, JsonObject

__all__ = ["Client"]


class Client(HttpClient):
    """Each answer is Cloud's JSON, with a `status` that has been checked."""

    def __init__(self, transport: Transport, leases: LeaseSource) -> None:
        super().__init__(transport, leases)

    def next(self, *, request_id: str | None = None) -> JsonObject:
        """Claim the next operation. Cloud deduplicates on `request_id`."""
        answer = self._post("runtimeClaimNext", fields=self._asking(request_id))
        return _checked(answer, "claimed", "empty", "fenced")

    def exact(
        self,
        operation_id: str,
        request_message_id: str,
        dispatch_epoch: str,
        *,
        request_id: str | None = None,
    ) -> JsonObject:
        """Claim one operation by its ids. Cloud deduplicates on `request_id`."""
        fields = {
            **self._asking(request_id),
            "operationId": operation_id,
            "requestMessageId": request_message_id,
            "dispatchEpoch": dispatch_epoch,
        }
        answer = self._post("runtimeClaimExact", operation_id, fields=fields)
        return _checked(
            answer, "claimed", "already_claimed", "fenced", "epoch_handoff_required", "terminal"
        )

    def renew(self, claim: Claim) -> JsonObject:
        """Keep a claim from expiring."""
        answer = self._post("runtimeClaimRenew", claim["operationId"], fields=_own_fields(claim))
        return _checked(answer, "renewed", "fenced", "expired", "terminal")

    def release(
        self,
        claim: Claim,
        reason: Literal["completed", "cancelled", "worker_shutdown", "claim_rejected"],
    ) -> None:
        """Give a claim up."""
        fields = {**_own_fields(claim), "reason": reason}
        self._post("runtimeClaimRelease", claim["operationId"], fields=fields)

    def _asking(self, request_id: str | None) -> JsonObject:
        instance_id = self._core.lease().instance_id
        return {"claimRequestId": request_id or str(uuid.uuid4()), "instanceId": instance_id}

    def _post(self, operation: str, *ids: str, fields: JsonObject) -> Any:
        def build(lease: Lease) -> JsonObject:
            return {
                **fields,
                "handlerIdentity": lease.handler_identity,
                "runtimeEpoch": lease.runtime_epoch,
                "journalStoreId": lease.journal_store_id,
                "journalGeneration": lease.journal_generation,
                "runtimeLeaseCredential": lease.credential,
            }

        return self._core.call(operation, *ids, build=build)


def _own_fields(claim: Claim) -> JsonObject:
    return {name: cast(Mapping[str, Any], claim)[name] for name in Claim.__annotations__}


def _checked(answer: Any, *statuses: str) -> JsonObject:
    if need(answer, "status", str) not in statuses:
        raise ProtocolError(f"a claim's status must be one of: {', '.join(statuses)}")
    return Secretive(answer)
