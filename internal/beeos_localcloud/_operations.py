"""Operations, their messages, and the at-least-once queue that delivers them."""

from __future__ import annotations

import heapq
import itertools
import re
import time
from dataclasses import dataclass, field
from typing import Any, Callable

from ._core import Json, Refusal, Request, World, exactly, found, leased, new_id
from ._leases import Leases

_FAILURES = ("failed", "cancelled", "expired", "outcome_unknown")
_CODES = re.findall(
    r"\w+",
    """AGENT_DEFAULT_MODEL_NOT_CONFIGURED COMMAND_EXPIRED CONTRACT_VERSION_MISMATCH
    CONVERSATION_CLEARING HISTORY_GENERATION_MISMATCH IDEMPOTENCY_CONFLICT INSTANCE_EPOCH_MISMATCH
    INSTANCE_OFFLINE INVALID_EXECUTION_GRANT INVALID_INVOCATION METHOD_NOT_SUPPORTED
    OPERATION_CANCELLED OPERATION_NOT_CANCELLABLE OPERATION_NOT_FOUND OUTCOME_UNKNOWN
    PROJECTION_BLOCKED PROJECTION_PENDING RUNTIME_EXECUTION_FAILED UNAUTHORIZED_PUBLISHER
    UNAUTHORIZED_TARGET USE_AGENTS_API""",
)


@dataclass
class Ledger:
    """All that Cloud knows of one operation."""

    record: Json
    make_grant: Callable[[], str | None]
    messages: list[Json] = field(default_factory=list)
    responses: list[Json] = field(default_factory=list)  # each final one sent; the first counts
    grants: list[str] = field(default_factory=list, repr=False)
    deliveries: set[str] = field(default_factory=set)  # not yet acknowledged
    handed_out: list[float] = field(default_factory=list)  # when, on the monotonic clock
    run: Json | None = None


@dataclass
class _Delivery:
    order: int
    message: Any
    ledger: Ledger | None
    id: str = field(default_factory=new_id)
    queued: float = field(default_factory=time.monotonic)
    count: int = 0
    epoch: str = ""
    until: float = 0


class Operations:
    def __init__(self, world: World, leases: Leases, redelivery_after: float) -> None:
        self._world, self._leases, self._visibility = world, leases, redelivery_after
        self._order = itertools.count()
        self._queue: list[tuple[int, str]] = []  # a heap; a redelivery keeps its place
        self.pending: dict[str, _Delivery] = {}
        self.claimed: dict[str, _Delivery] = {}
        self.ledgers: dict[str, Ledger] = {}

    def enqueue(self, message: Any, ledger: Ledger | None) -> str:
        delivery = _Delivery(next(self._order), message, ledger)
        self.pending[delivery.id] = delivery
        heapq.heappush(self._queue, (delivery.order, delivery.id))
        if ledger:
            ledger.deliveries.add(delivery.id)
        return delivery.id

    def take_back(self, delivery_id: str) -> None:
        if self.claimed.pop(delivery_id, None):
            heapq.heappush(self._queue, (self.pending[delivery_id].order, delivery_id))

    def granted(self, request: Request, operation_id: str) -> Ledger:
        ledger: Ledger = found(self.ledgers, operation_id, "operation")
        grant = request.headers.get("x-beeos-execution-grant")
        if (grant or ledger.grants) and grant not in ledger.grants:
            raise Refusal(403, "invalid_execution_grant", "the grant is not this operation's")
        return ledger

    @leased("runtimeDeliveriesRead", "POST /deliveries/read")
    def read(self, request: Request) -> Json:
        body = request.fields(schemaVersion=int, maxCount=int, blockMs=int)
        if body["maxCount"] < 1:
            raise Refusal(400, "invalid_argument", "maxCount must be positive")
        deadline = time.monotonic() + min(body["blockMs"] / 1000, 60)
        batch: list[Json] = []
        self._world.changed.notify_all()
        while not (batch or self._world.closed):
            if request.lease != self._leases.live:
                raise Refusal(401, "invalid_lease", "the lease ended during the read")
            self._sweep(request.lease.epoch)
            if self._queue and request.hung_up():
                break
            while self._queue and len(batch) < body["maxCount"]:
                delivery = self.pending.get(heapq.heappop(self._queue)[1])
                if delivery:
                    batch.append(self._hand_out(delivery, request.lease.epoch))
            if not batch:
                if time.monotonic() >= deadline:
                    break
                wake = min([deadline, *(held.until for held in self.claimed.values())])
                self._world.changed.wait(wake - time.monotonic())
        return {"status": "deliveries", "deliveries": batch}

    @leased("runtimeDeliveriesRenew", "POST /deliveries/renew")
    def renew(self, request: Request) -> Json:
        ids = request.fields(schemaVersion=int, deliveryIds=list)["deliveryIds"]
        self._sweep(request.lease.epoch)
        renewed = [name for name in ids if name in self.claimed]
        for name in renewed:
            self.claimed[name].until = time.monotonic() + self._visibility
        gone = [name for name in ids if name not in self.claimed]
        return {"status": "renewed", "renewed": renewed, "notPending": gone}

    @leased("runtimeDeliveriesAck", "POST /deliveries/ack")
    def ack(self, request: Request) -> Json:
        ids = request.fields(schemaVersion=int, deliveryIds=list)["deliveryIds"]
        for name in ids:
            self.claimed.pop(name, None)
            delivery = self.pending.pop(name, None)
            if delivery and delivery.ledger:
                delivery.ledger.deliveries.discard(name)
        return {"status": "acknowledged", "deliveryIds": ids}

    @leased("runtimeOperationHistoryGet", "GET /operations/*/history")
    def history(self, request: Request, operation_id: str) -> Json:
        ledger = found(self.ledgers, operation_id, "operation")
        ending = {"terminalSource": "final_message"} if ledger.responses else {}
        snapshot = {"operationId": operation_id, "messages": ledger.messages}
        return {**snapshot, "terminal": bool(ledger.responses), **ending}

    @leased("runtimeOperationMessageAppend", "POST /operations/*/messages")
    def append(self, request: Request, operation_id: str) -> Json:
        body = request.fields(schemaVersion=int, type=str, payload=dict)
        ledger = self.granted(request, operation_id)
        _check_payload(body["type"], body["payload"], operation_id)
        finished = bool(ledger.responses)
        if body["type"] == "runtime_rpc_response":
            ledger.responses.append(body["payload"])
        if not finished:
            ledger.messages.append(
                {"id": new_id(), "type": body["type"], "payload": body["payload"]}
            )
        elif body["payload"] != ledger.responses[0]:
            raise Refusal(409, "operation_terminal", "the operation already has a final response")
        disposition = "reused" if finished else "created"
        return {"status": "persisted", "disposition": disposition, "message": ledger.messages[-1]}

    def _sweep(self, epoch: str) -> None:
        now = time.monotonic()
        for held in list(self.claimed.values()):
            if held.until <= now or held.epoch != epoch:
                self.take_back(held.id)

    def _hand_out(self, delivery: _Delivery, epoch: str) -> Json:
        now = time.monotonic()
        delivery.count, delivery.epoch = delivery.count + 1, epoch
        delivery.until = now + self._visibility
        self.claimed[delivery.id] = delivery
        item = {
            "deliveryId": delivery.id,
            "redelivered": delivery.count > 1,
            "idleMs": round((now - delivery.queued) * 1000),
            "message": delivery.message,
        }
        if delivery.ledger:
            delivery.ledger.handed_out.append(now)
        grant = delivery.ledger and delivery.ledger.make_grant()
        if delivery.ledger and grant:
            delivery.ledger.grants.append(grant)
            item["executionGrant"] = grant
        return item


def _check_payload(kind: str, payload: Json, operation_id: str) -> None:
    if kind == "runtime_operation_started":
        exactly(payload, claimedAt=str, executionMode=str)
    elif kind == "runtime_operation_progress":
        counts = [payload.get(name, 0) for name in ("current", "total")]
        phase = exactly(payload, optional="current total", phase=str)["phase"]
        if not (phase and all(type(count) in (int, float) and count >= 0 for count in counts)):
            raise Refusal(400, "invalid_argument", "an empty phase, or a count that is no count")
    elif kind != "runtime_rpc_response":
        raise Refusal(400, "invalid_argument", "unknown message type")
    elif payload.get("outcome") == "succeeded":
        exactly(payload, outcome=str, result=object)
    else:
        names = ("code", "message", "operationId", "effectState", "retryMode")
        error = exactly(payload, outcome=str, error=dict)["error"]
        exactly(error, optional="", **dict.fromkeys(names, str))
        consistent = (error["effectState"], error["operationId"]) == (
            payload["outcome"],
            operation_id,
        )
        if error["code"] not in _CODES or error["retryMode"] not in ("none", "resume", "resubmit"):
            raise Refusal(400, "invalid_argument", "an unknown code or retryMode")
        if payload["outcome"] not in _FAILURES or not consistent:
            raise Refusal(400, "invalid_argument", "the error does not fit its outcome")
