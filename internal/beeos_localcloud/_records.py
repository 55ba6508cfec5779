"""The user's side: making the record of an operation, and watching what becomes of it."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from ._auth import domain_hash
from ._chat import Conversation, Message
from ._core import Json, World, new_id
from ._leases import Lease
from ._operations import Ledger

_T = TypeVar("_T")


def wait_until(world: World, condition: Callable[[], _T], timeout: float | None) -> _T:
    with world.changed:
        result = world.changed.wait_for(lambda: condition() or world.closed, timeout)
    if not result or world.closed:
        raise TimeoutError(f"the local cloud waited {timeout} s in vain")
    return result  # type: ignore[return-value]


def record(
    world: World,
    lease: Lease | None,
    method: str,
    params: Any,
    conversation: Conversation | None,
    deadline: float,
    agent_id: str | None = None,
) -> Json:
    operation_id = new_id()
    request = {"jsonrpc": "2.0", "id": operation_id, "method": method, "params": params}
    context: Json = {"scope": "instance"}
    if conversation:
        names = dict.fromkeys(
            ("runtimeConversationUid", "runtimeSessionKey"), conversation.fields["id"]
        )
        context = {"scope": "conversation", "historyGeneration": conversation.generation}
        context["conversation"] = names
    if agent_id:
        context["platformAgentId"] = agent_id
    command = {"name": method.replace("/", "."), "context": context}
    return {
        "schemaVersion": 2,
        "operationId": operation_id,
        "requestMessageId": new_id(),
        "method": method,
        "instanceId": world.instance_id,
        "leaseId": lease.id if lease else "",
        "runtimeHandlerIdentity": lease.authority["handlerIdentity"] if lease else "",
        "dispatchEpoch": lease.epoch if lease else "0",
        "executionDeadlineAt": world.stamp(world.now() + deadline),
        "requestHash": domain_hash("beeos.runtime.request.v1", request),
        "paramsHash": domain_hash("beeos.runtime.params.v1", {"method": method, "params": params}),
        "commandHash": domain_hash("beeos.runtime.command.v1", {"command": command}),
        "idempotencyKeyHash": domain_hash("local", operation_id),
        "authorityRealm": "local",
        "cloudSubject": "user",
        "request": request,
        "command": command,
    }


class Operation:
    """A live view of one prompt or call."""

    def __init__(self, world: World, ledger: Ledger, reply: Message | None) -> None:
        self._world, self._ledger, self._reply = world, ledger, reply or Message({})
        self.record = ledger.record
        self.id: str = ledger.record["operationId"]
        self.params: Any = ledger.record["request"]["params"]

    @property
    def response(self) -> Json:
        """The final response's payload; empty until there is one."""
        return next(iter(self._ledger.responses), {})

    @property
    def outcome(self) -> str | None:
        return self.response.get("outcome")

    @property
    def result(self) -> Any:
        return self.response.get("result")

    @property
    def code(self) -> str | None:
        code: str | None = self.response.get("error", {}).get("code")
        return code

    @property
    def messages(self) -> list[Json]:
        """All that the harness appended: started, progress, and the response."""
        return list(self._ledger.messages)

    @property
    def reply(self) -> Json:
        """A prompt's reply row, with `body`, `parts`, `state` and `stop_reason`."""
        with self._world.changed:
            return self._reply.row

    @property
    def text(self) -> str:
        return str(self.reply["body"])

    @property
    def acknowledged(self) -> bool:
        return not self._ledger.deliveries

    def wait(self, timeout: float | None = 20) -> Operation:
        """Wait for the final response and the acknowledgement."""
        try:
            wait_until(self._world, lambda: self.response and self.acknowledged, timeout)
        except TimeoutError as error:
            hint = "" if self.messages else "; nothing took it up. Is an agent being served?"
            raise TimeoutError(f"{error} for {self!r}{hint}") from None
        return self

    def __repr__(self) -> str:
        return f"<Operation {self.record['method']} {self.response or 'unanswered'}>"
