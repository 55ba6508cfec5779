"""Conversation control: runs, the history boundary, the session model and cron results."""

from __future__ import annotations

import secrets

from ._chat import Chat, Conversation
from ._core import Json, Refusal, Request, World, exactly, found, leased, new_id
from ._leases import Leases
from ._operations import Ledger, Operations

_RUN = ("operationId", "requestMessageId", "conversationId", "historyGeneration", "runtimeRunId")
_STEPS = ("prepare", "resetting", "reset_done", "commit")
_BOUNDARY = "POST /conversations/*/history-boundary/"


class Control:
    def __init__(self, world: World, leases: Leases, operations: Operations, chat: Chat) -> None:
        self._world, self._leases, self._operations, self._chat = world, leases, operations, chat
        self._committed: set[str] = set()  # boundary tokens
        self.delivery_key = f"delivery-{secrets.token_urlsafe(16)}"

    @leased("runtimeConversationRunStart", "POST /conversations/*/runs/start")
    def start(self, request: Request, conversation_id: str) -> Json:
        body, ledger = self._run_report(request, conversation_id)
        conversation = self._chat.conversation(conversation_id)
        if conversation.clear:
            raise Refusal(409, "conversation_clearing", "the conversation is being cleared")
        if body["historyGeneration"] != conversation.generation:
            raise Refusal(409, "history_generation_mismatch", "the history has been cleared")
        ledger.run = conversation.run = ledger.run or {"id": new_id()}
        ledger.run["epoch"] = request.lease.epoch
        return {
            "status": "registered",
            "activeRunRegistrationId": ledger.run["id"],
            "historyGeneration": conversation.generation,
        }

    @leased("runtimeConversationRunFinish", "POST /conversations/*/runs/finish")
    def finish(self, request: Request, conversation_id: str) -> Json:
        names = ("activeRunRegistrationId", "terminalState", "source")
        body, ledger = self._run_report(request, conversation_id, *names)
        run, conversation = ledger.run, self._chat.conversation(conversation_id)
        if run is None or run["id"] != body["activeRunRegistrationId"]:
            raise Refusal(404, "not_found", "no such run")
        if body["terminalState"] not in ("completed", "failed", "cancelled"):
            raise Refusal(400, "invalid_argument", "unknown terminalState")
        if run["epoch"] != request.lease.epoch and body["source"] != "recovery":
            raise Refusal(409, "epoch_mismatch", "only recovery finishes another lease's run")
        status = "idempotent" if "state" in run else "finished"
        run.setdefault("state", body["terminalState"])
        run.setdefault("source", body["source"])
        if conversation.run is run:
            conversation.run = None
        return {"status": status}

    def begin_clear(self, conversation: Conversation, operation_id: str) -> Json:
        live, run = self._leases.live, conversation.run
        proof = {
            "clearIntentId": new_id(),
            "activeRunRegistrationId": run and run["id"],
            "historyGeneration": conversation.generation,
            "runtimeEpoch": live and live.epoch,
        }
        token = f"boundary-{secrets.token_urlsafe(16)}"
        conversation.clear = {"operation": operation_id, "token": token, "step": 0, "proof": proof}
        return conversation.clear

    @leased("runtimeHistoryBoundaryPrepare", _BOUNDARY + "prepare")
    def prepare(self, request: Request, conversation_id: str) -> Json:
        body, conversation = self._boundary(request, conversation_id)
        record = found(self._operations.ledgers, str(body.get("operationId")), "operation").record
        if any(body.get(name) != record.get(name) for name in ("requestMessageId", "requestHash")):
            raise Refusal(409, "conflict", "the request is not this operation's")
        clear = conversation.clear or self.begin_clear(conversation, body["operationId"])
        if clear["operation"] != body["operationId"]:
            raise Refusal(409, "history_clear_in_progress", "another clear is in progress")
        return {"status": "prepared", "boundaryToken": clear["token"]}

    @leased("runtimeHistoryBoundaryResetting", _BOUNDARY + "resetting")
    @leased("runtimeHistoryBoundaryResetDone", _BOUNDARY + "reset_done")
    @leased("runtimeHistoryBoundaryCommit", _BOUNDARY + "commit")
    @leased("runtimeHistoryBoundaryAbort", _BOUNDARY + "abort")
    def advance(self, request: Request, conversation_id: str) -> Json:
        body, conversation = self._boundary(request, conversation_id)
        step, clear = request.target.rpartition("/")[2], conversation.clear
        if body.get("boundaryToken") in self._committed:
            return {"status": "committed"}
        if clear is None and step == "abort":
            return {"status": "aborted"}
        if clear is None or body.get("boundaryToken") != clear["token"]:
            raise Refusal(409, "conflict", "the boundary token names no clear in progress")
        if step in _STEPS:
            if _STEPS.index(step) - clear["step"] not in (0, 1):
                raise Refusal(409, "conflict", f"{step} is out of order")
            clear["step"] = _STEPS.index(step)
        if step in ("commit", "abort"):
            return self._end_clear(conversation, clear, commit=step == "commit")
        return {"status": step}

    @leased("runtimeHistoryBoundaryReconcile", _BOUNDARY + "reconcile")
    def reconcile(self, request: Request, conversation_id: str) -> Json:
        body, conversation = self._boundary(request, conversation_id)
        clear = conversation.clear
        if clear is None or clear["operation"] != body.get("operationId"):
            return {"status": "reconciled"}
        return self._end_clear(conversation, clear, commit=_STEPS[clear["step"]] == "reset_done")

    @leased("runtimeConversationMetadataModel", "POST /conversations/*/metadata/model")
    def project_model(self, request: Request, conversation_id: str) -> Json:
        fields = self._keyed(request, conversation_id).fields
        fields.update(model=request.json, metadata_version=fields["metadata_version"] + 1)
        return {"status": "projected", "metadata_version": fields["metadata_version"]}

    @leased("runtimeConversationCronDelivery", "POST /conversations/*/deliveries/cron")
    def deliver_cron(self, request: Request, conversation_id: str) -> Json:
        conversation = self._keyed(request, conversation_id)
        given = {"type": "cron_result", "content": request.json}
        message = self._chat.add(conversation, new_id(), self._world.instance_id, given)
        return {"status": "delivered", "message": message.row}

    def _run_report(
        self, request: Request, conversation_id: str, *more: str
    ) -> tuple[Json, Ledger]:
        if "idempotency-key" in request.headers:
            raise Refusal(400, "invalid_argument", "a run call declares no Idempotency-Key")
        body = request.fields(optional="", **dict.fromkeys((*_RUN, *more), str), lease=dict)
        names = ("leaseId", "handlerIdentity", "runtimeEpoch", "runtimeLeaseCredential")
        self._leases.check_authority(
            exactly(body["lease"], optional="", **dict.fromkeys(names, str))
        )
        ledger: Ledger = found(self._operations.ledgers, body["operationId"], "operation")
        expected = (conversation_id, ledger.record.get("requestMessageId"))
        if (body["conversationId"], body["requestMessageId"]) != expected:
            raise Refusal(400, "invalid_argument", "the run is not this operation's")
        return body, ledger

    def _boundary(self, request: Request, conversation_id: str) -> tuple[Json, Conversation]:
        body = request.fields(
            optional="operationId requestMessageId requestHash boundaryToken effectReceipt "
            "runConvergence activeRunRegistrationId",
            schemaVersion=int,
            runtimeLeaseCredential=str,
        )
        self._leases.holder(body["runtimeLeaseCredential"])
        return body, self._chat.conversation(conversation_id)

    def _end_clear(self, conversation: Conversation, clear: Json, *, commit: bool) -> Json:
        conversation.clear = None
        if commit:
            self._committed.add(clear["token"])
            conversation.start_afresh()
        return {"status": "committed" if commit else "aborted"}

    def _keyed(self, request: Request, conversation_id: str) -> Conversation:
        if request.headers.get("x-runtime-delivery-key") != self.delivery_key:
            raise Refusal(403, "invalid_delivery_key", "the delivery key is missing or wrong")
        return self._chat.conversation(conversation_id)
