"""The delivery and operation calls. Any thread may make them."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any, Iterable

from .._net.caller import ForeignAnswer, HttpClient, LeaseSource, granted
from .._net.http import Transport
from ..backoff import PERSISTENT
from ..errors import ApiError, BeeOSError, LimitError, NetworkError, ProtocolError
from ..wire import _answers, _assumed
from ..wire._json import WRAPPED_DEPTH, as_object, decode_batch, decode_clipped, listed, need
from ..wire._routes import ROUTES
from ..wire._types import AppendReceipt, Delivery, Invocation, JsonObject, OperationHistory, Renewal

log = logging.getLogger("beeos.delivery")


class Client(HttpClient):
    """Deliveries and their operations. Each call waits for Cloud's answer."""

    def __init__(self, transport: Transport, leases: LeaseSource) -> None:
        super().__init__(transport, leases)

    def read(self, *, count: int = 32, block: float = 5.0) -> list[Delivery]:
        """Claim up to `count` deliveries, waiting up to `block` seconds for the first."""
        body = {"schemaVersion": 1, "maxCount": count, "blockMs": round(block * 1000)}
        response = self._core.request(
            ROUTES["runtimeDeliveriesRead"], body=body, timeout=block + 10
        )
        answer = decode_batch(response.read())
        _expect("runtimeDeliveriesRead", answer, "deliveries")
        if not answer.get("deliveries"):
            return []
        deliveries = []
        for item in need(answer, "deliveries", list):
            try:
                deliveries.append(_answers.delivery(item))
            except ProtocolError:
                log.error("skipping a delivery that has no deliveryId")
        return deliveries

    def renew(self, delivery_ids: Iterable[str]) -> Renewal:
        """Keep deliveries from coming back. Those in `notPending` are no longer ours."""
        answers = self._with_ids("runtimeDeliveriesRenew", listed(delivery_ids), "renewed")
        return {"renewed": _ids(answers, "renewed"), "notPending": _ids(answers, "notPending")}

    def ack(self, delivery_ids: Iterable[str]) -> None:
        """Tell Cloud that these deliveries are done, so that they do not come again."""
        ids = listed(delivery_ids)
        answers = self._with_ids("runtimeDeliveriesAck", ids, "acknowledged")
        if set(_ids(answers, "deliveryIds")) != set(ids):
            raise ProtocolError("runtimeDeliveriesAck: Cloud acknowledged another set of ids")

    def begin(self, call: Invocation) -> AppendReceipt:
        """Tell Cloud that the work starts.

        The outcome "reconciled" says that it has its final response already, and must not run.
        After any other the work may go on, even if it is unknown whether Cloud has heard.
        """
        payload = _assumed.started(self._core.http.clock.now())
        try:
            return self._report(call, _assumed.STARTED, payload)
        except ApiError as error:
            ask = partial(is_finished, self, call)
            if error.status in (409, 410) and self._core.persist(ask, PERSISTENT):
                return {"outcome": "reconciled"}
            raise

    def progress(
        self, call: Invocation, phase: str, current: float | None = None, total: float | None = None
    ) -> AppendReceipt:
        """Tell Cloud how far the work is."""
        return self._report(call, _assumed.PROGRESS, _assumed.progress(phase, current, total))

    def succeed(self, call: Invocation, result: Any = None) -> AppendReceipt:
        """Give the final response, with JSON as its result. If this returns, Cloud has one."""
        return self._respond(call, _assumed.success(result))

    def fail(self, call: Invocation, code: str, message: str = "") -> AppendReceipt:
        """As `succeed`, with an error. A code that Cloud does not know goes into the message."""
        return self._respond(call, _assumed.failure(call["operationId"], code, message or code))

    def history(self, operation_id: str) -> OperationHistory:
        """What Cloud holds of an operation. One that it lacks is a status, not an error."""
        try:
            data = self._core.request(ROUTES["runtimeOperationHistoryGet"], operation_id).read()
        except ForeignAnswer as error:
            if error.answered != 404 or error.is_page:
                raise
            return {"status": "not_found"}  # the contract gives this answer no body
        except ApiError as error:
            if error.status not in (404, 410) or _assumed.is_page(error.body):
                raise
            return {"status": "not_found" if error.status == 404 else "expired"}
        snapshot = decode_clipped(data, WRAPPED_DEPTH) if data else None
        return {"status": "found", "snapshot": snapshot}

    def append(
        self, operation_id: str, type: str, payload: Any, *, grant: str | None = None
    ) -> AppendReceipt:
        """Append once. If the answer is lost, the history decides what is known."""
        body = {"schemaVersion": 1, "type": type, "payload": payload}
        try:
            route = ROUTES["runtimeOperationMessageAppend"]
            response = self._core.request(route, operation_id, body=body, headers=granted(grant))
            answer = decode_clipped(response.read(), WRAPPED_DEPTH)
            _expect("runtimeOperationMessageAppend", answer, "persisted")
        except BeeOSError as error:
            if not _answer_lost(error):
                raise
            return self._reconcile(operation_id)
        reused = answer.get("disposition") == "reused"
        return {"outcome": "duplicate" if reused else "created", "message": answer.get("message")}

    def _report(self, call: Invocation, type: str, payload: JsonObject) -> AppendReceipt:
        return self.append(call["operationId"], type, payload, grant=call.get("executionGrant"))

    def _respond(self, call: Invocation, response: JsonObject) -> AppendReceipt:
        """A response may be sent again only once the history has shown that Cloud lacks it."""
        was_sent = False

        def attempt() -> AppendReceipt:
            nonlocal was_sent
            if was_sent and is_finished(self, call):
                return {"outcome": "reconciled"}
            was_sent = True
            receipt = self._report(call, _assumed.RESPONSE, response)
            if receipt["outcome"] == "outcome_unknown":
                raise NetworkError("the final response was not confirmed", transient=True)
            return receipt

        return self._core.persist(attempt)

    def _reconcile(self, operation_id: str) -> AppendReceipt:
        try:
            snapshot = self.history(operation_id).get("snapshot")
        except BeeOSError:
            return {"outcome": "outcome_unknown"}
        finished = _answers.is_finished(snapshot)
        return {"outcome": "reconciled" if finished else "outcome_unknown", "history": snapshot}

    def _with_ids(self, operation: str, ids: list[str], status: str) -> list[Any]:
        """One answer, or several if the batch is refused as too large and must be halved."""
        # Short, because one thread does both: a silent ack must not cost a renewal.
        timeout = min(self._core.http.timeout, 10)
        try:
            answer = self._core.call(
                operation, body={"schemaVersion": 1, "deliveryIds": ids}, timeout=timeout
            )
        except ApiError as error:
            if error.status != 413 or len(ids) < 2:
                raise
            halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
            return [each for half in halves for each in self._with_ids(operation, half, status)]
        _expect(operation, answer, status)
        return [answer]


def is_finished(client: Client, call: Invocation) -> bool:
    try:
        return _answers.is_finished(client.history(call["operationId"]).get("snapshot"))
    except LimitError:  # too long to read, so Cloud's answer to the response must decide
        return False


def _expect(operation: str, answer: Any, status: str) -> None:
    if need(answer, "status", str) != status:
        raise ProtocolError(f"{operation}: the status is not {status!r}")


def _ids(answers: list[Any], name: str) -> list[str]:
    lists = (as_object(answer).get(name) for answer in answers)
    return [item for ids in lists if isinstance(ids, list) for item in ids if isinstance(item, str)]


def _answer_lost(error: BeeOSError) -> bool:
    if isinstance(error, NetworkError):
        return error.transient
    garbled = isinstance(error, ProtocolError)
    return garbled or error.status in (502, 503, 504) or error.code == "OUTCOME_UNKNOWN"
