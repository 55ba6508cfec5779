"""The conversation calls. Any thread may make them."""

from __future__ import annotations

import uuid
from functools import cached_property
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, cast

from typing_extensions import Literal, get_args

from .._net.caller import HttpClient, LeaseSource, Pinned, Scope, idempotency, in_handler
from .._net.http import Transport
from .._runtime import core_of
from .._runtime.threads import blocking, call_user_code
from ..backoff import PERSISTENT
from ..errors import ApiError, ConfigError, LimitError
from ..wire import _answers, _turns
from ..wire._answers import Lease
from ..wire._json import MAX_DEPTH, as_object, decode_clipped, need, present
from ..wire._redact import Secretive
from ..wire._routes import ROUTES
from ..wire._types import (
    BoundaryAction,
    Conversation,
    HistoryPage,
    JsonObject,
    Message,
    MessagePatch,
    RealtimeToken,
    Run,
)
from ._reply import Reply, read_row

if TYPE_CHECKING:
    from ._history import History
    from ._turn import Request


class Client(HttpClient):
    """`delivery_key` is needed only by `project_model` and `deliver_cron`.

    It is the key, or a function that gives it and is called for each attempt.
    """

    def __init__(
        self,
        transport: Transport,
        leases: LeaseSource,
        *,
        delivery_key: str | Callable[[], str] | None = None,
    ) -> None:
        super().__init__(transport, leases)
        if callable(delivery_key):
            blocking(delivery_key, "delivery_key")
        self._transport, self._delivery_key = transport, delivery_key

    @cached_property
    def _history(self) -> History:
        from ._history import History

        return History()

    def close(self) -> None:
        """End the threads that sent replies. Left alone, they end after an idle minute."""
        self._core.http.senders.join(5)

    def send(
        self,
        conversation_id: str,
        content: Any,
        *,
        type: str = "agent_reply",
        reply_to: str | None = None,
        id: str | None = None,
    ) -> Message:
        """Send a whole message. Sending the same `id` again makes no second one."""
        body = {"type": type, "content": content, **present(reply_to=reply_to)}
        return _create(self, "runtimeConversationMessageCreate", conversation_id, body, id)

    def stream(
        self,
        conversation_id: str,
        *,
        type: str = "agent_reply",
        reply_to: str | None = None,
        id: str | None = None,
    ) -> Reply:
        """Open a new streaming message. For a prompt Cloud has opened one: see `reply`."""
        body = {"type": type, "content": {}, **present(reply_to=reply_to), "state": "streaming"}
        pinned = self._pinned()
        row = _create(pinned, "runtimeConversationMessageCreate", conversation_id, body, id)
        if row.get("idempotent"):
            return self.reply(conversation_id, row["id"])
        return Reply(pinned, conversation_id, row["id"], {"state": "streaming", **row})

    def reply(self, conversation_id: str, message_id: str) -> Reply:
        """Continue a message that is already open, after the text and parts that it holds."""
        pinned = self._pinned()
        caller = core_of(pinned)
        row = caller.persist(lambda: read_row(caller, conversation_id, message_id))
        return Reply(pinned, conversation_id, message_id, row)

    def get(self, conversation_id: str, message_id: str) -> Message:
        """One message, as Cloud holds it now."""
        answer = self._core.request(
            ROUTES["runtimeConversationMessageGet"], conversation_id, message_id
        )
        return _answers.message(decode_clipped(answer.read(), MAX_DEPTH))

    def patch(
        self,
        conversation_id: str,
        message_id: str,
        patch: MessagePatch,
        *,
        idempotency_key: str | None = None,
    ) -> None:
        """Send one patch. A `Reply` does this for you, with the offsets and the refusals."""
        route, headers = ROUTES["runtimeConversationMessagePatch"], idempotency(idempotency_key)
        self._core.request(route, conversation_id, message_id, body=patch, headers=headers)

    def history(
        self, conversation_id: str, *, cursor: str | None = None, limit: int | None = None
    ) -> HistoryPage:
        """A page of up to 100 rows, oldest first. Cloud decides the order of the pages."""
        return self._page("runtimeConversationMessagesList", conversation_id, cursor, limit)

    def messages(self, conversation_id: str, *, page_size: int | None = None) -> Iterator[Message]:
        """The whole history since its last clear, oldest first. It fetches every page first."""
        from ._history import all_rows

        yield from all_rows(
            lambda at: self.history(conversation_id, cursor=at, limit=page_size or 100)
        )

    def request(self, message: Message) -> Request | None:
        """Read a realtime message as another agent's request, which waits for Cloud's history.

        Gives None for any other kind of row, and for one that has an answer, as a prompt has.
        """
        from ._turn import Request

        conversation_id = _turns.conversation_of(message)
        instance_id = self._core.lease().instance_id

        def fetch(cursor: str | None) -> HistoryPage:
            return self.history_v2(conversation_id, cursor=cursor, limit=100)

        def is_answered() -> bool:
            try:
                return self._history.before(fetch, conversation_id, message["id"], 0).answered
            except ApiError as error:
                # With no history to go by, a chat message could still be a prompt's.
                if error.transient or (message["type"] == "chat_message" and error.status != 404):
                    raise
                return False

        def send(type: str, content: JsonObject) -> Message | None:
            if is_answered():
                return None
            # The key follows from the request, so two answers that race make one message.
            key = str(uuid.uuid5(uuid.NAMESPACE_URL, f"beeos:answer:{message['id']!r}"))
            return self.send_v2(
                conversation_id,
                content,
                type=type,
                reply_to=message["id"],
                sender=instance_id,
                id=key,
            )

        is_request = message.get("type") in _turns.REQUESTS and message.get("sender") != instance_id
        if not is_request or not conversation_id or is_answered():
            return None
        return Request(message, self._transport, self._core, send)

    def send_v2(
        self,
        conversation_id: str,
        content: Any,
        *,
        type: str = "agent_reply",
        reply_to: str | None = None,
        sender: str | None = None,
        id: str | None = None,
    ) -> Message:
        """`send`, on the general v2 route, which channels use."""
        body = {"type": type, "content": content, **present(reply_to=reply_to, sender=sender)}
        return _create(self, "conversationMessageSend", conversation_id, body, id)

    def history_v2(
        self, conversation_id: str, *, cursor: str | None = None, limit: int | None = None
    ) -> HistoryPage:
        """`history`, on the general v2 route."""
        return self._page("conversationMessagesList", conversation_id, cursor, limit)

    def sync(
        self,
        operation_id: str,
        session_id: str,
        *,
        session_key: str | None = None,
        title: str | None = None,
    ) -> Conversation:
        """Create or update the conversation of one of the harness's own sessions."""
        body = present(
            schemaVersion=1,
            operationId=operation_id,
            runtimeSessionId=session_id,
            runtimeSessionKey=session_key,
            title=title,
        )
        answer = self._core.call("runtimeConversationSync", body=body)
        need(answer, "id", str)
        return cast(Conversation, answer)

    def start_run(self, run: Run) -> Run:
        """Register a run, and return it as `finish_run` needs it."""
        answer = self._report_run("runtimeConversationRunStart", run)
        registration = need(answer, "activeRunRegistrationId", str)
        generation = str(answer.get("historyGeneration", run["historyGeneration"]))
        return {**run, "activeRunRegistrationId": registration, "historyGeneration": generation}

    def finish_run(
        self,
        run: Run,
        state: Literal["completed", "failed", "cancelled"],
        *,
        source: Literal["runtime", "recovery"] = "runtime",
    ) -> None:
        """Tell Cloud how a run ended. Only `recovery` may finish one of an earlier lease."""
        self._report_run("runtimeConversationRunFinish", run, terminalState=state, source=source)

    def history_boundary(
        self, conversation_id: str, action: BoundaryAction, body: Mapping[str, Any]
    ) -> JsonObject:
        """One step of clearing a conversation. The schema version and credential are added."""
        if action not in get_args(BoundaryAction):
            raise ConfigError(f"action must be one of: {', '.join(get_args(BoundaryAction))}")

        def build(lease: Lease) -> JsonObject:
            return {"schemaVersion": 1, **body, "runtimeLeaseCredential": lease.credential}

        operation = "runtimeHistoryBoundary" + action.title().replace("_", "")
        return Secretive(as_object(self._core.call(operation, conversation_id, build=build)))

    def project_model(self, conversation_id: str, body: Any) -> Any:
        """Tell Cloud which model a session uses. The body is your own JSON."""
        return self._keyed("runtimeConversationMetadataModel", conversation_id, body)

    def deliver_cron(self, conversation_id: str, body: Any) -> Any:
        """Deliver a scheduled task's result. The body is your own JSON."""
        return self._keyed("runtimeConversationCronDelivery", conversation_id, body)

    def realtime_token(self) -> RealtimeToken:
        """A token for the realtime socket. `realtime.Client` gets its own."""
        answer = self._core.call("runtimeRealtimeTokenCreate", body={})
        return _answers.realtime_token(answer, self._core.lease().instance_id)

    def _pinned(self) -> Client:
        """A client for one reply, which stops with the lease that it began under."""
        scope = self._core.scope
        pinned = Pinned(scope, self._core.lease())
        detect_proxies = scope.detect_proxies or in_handler(self._core.http)
        return Client(self._transport, Scope(pinned, scope.stop, PERSISTENT, detect_proxies))

    def _page(
        self, operation: str, conversation_id: str, cursor: str | None, limit: int | None
    ) -> HistoryPage:
        """A page that is too large to read is asked for again, with fewer rows."""
        query = {"cursor": cursor, "limit": None if limit is None else min(max(limit, 1), 100)}
        try:
            data = self._core.request(ROUTES[operation], conversation_id, query=query).read()
        except LimitError:
            if query["limit"] == 1:
                raise
            return self._page(operation, conversation_id, cursor, min(limit or 100, 100) // 4)
        return _answers.history_page(decode_clipped(data, MAX_DEPTH + 2))  # the page and its list

    def _report_run(self, operation: str, run: Run, **fields: str) -> Any:
        def build(lease: Lease) -> JsonObject:
            authority = {
                "leaseId": lease.lease_id,
                "handlerIdentity": lease.handler_identity,
                "runtimeEpoch": lease.runtime_epoch,
                "runtimeLeaseCredential": lease.credential,
            }
            return {**run, **fields, "lease": authority}

        return self._core.call(operation, run["conversationId"], build=build, headers=idempotency())

    def _keyed(self, operation: str, conversation_id: str, body: Any) -> Any:
        def key_header() -> dict[str, str]:
            key = self._delivery_key
            if callable(key):
                key = call_user_code(key)
                if not (isinstance(key, str) and key.strip()):
                    raise ConfigError("the delivery_key function must return the key as text")
            if not key:
                raise ConfigError(f"{operation} needs a delivery key: set BEEOS_DELIVERY_KEY")
            return {"X-Runtime-Delivery-Key": key.strip()}

        return self._core.call(operation, conversation_id, body=body, fresh_headers=key_header)


def _create(
    client: Client, operation: str, conversation_id: str, body: JsonObject, id: str | None
) -> Message:
    answer = core_of(client).call(operation, conversation_id, body=body, headers=idempotency(id))
    return _answers.message(answer)
