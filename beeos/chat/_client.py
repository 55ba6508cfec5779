"""The conversation calls. Any thread may make them."""

from __future__ import annotations

import uuid
from typing import Any, Callable, Iterator, Mapping, cast

from typing_extensions import Literal, get_args

from .._net.caller import Caller, HttpClient, LeaseSource, Pinned, Scope, idempotency, is_temporary
from .._net.http import Transport
from .._runtime import core_of
from .._runtime.threads import blocking, call_user_code
from ..backoff import PERSISTENT
from ..errors import ApiError, ConfigError, LimitError
from ..wire import _answers, _assumed, _turns
from ..wire._answers import Lease
from ..wire._json import MAX_DEPTH, as_object, decode_clipped, encode, need, present
from ..wire._redact import Secretive
from ..wire._routes import ROUTES
from ..wire._types import (
    BoundaryAction,
    Conversation,
    HistoryPage,
    Invocation,
    JsonObject,
    Message,
    MessagePatch,
    RealtimeToken,
    Run,
)
from ._draft import MAX_REPLY
from ._history import History, all_rows
from ._reply import Reply, read_row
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
        self._history = History()

    def close(self) -> None:
        """End the threads that sent replies. Left alone, they end after an idle minute."""
        if not self._core.http.senders.is_kept:  # a running harness ends them itself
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
        return _create(self._core, "runtimeConversationMessageCreate", conversation_id, body, id)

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
            reply = self.reply(conversation_id, row["id"])
        else:
            reply = Reply(pinned, conversation_id, row["id"], {"state": "streaming", **row})
        if pinned.work:
            pinned.work.streams.append(core_of(reply))
        return reply

    def reply(self, conversation_id: str, message_id: str) -> Reply:
        """Continue a message that is already open, after the text and parts that it holds."""
        pinned = self._pinned()
        row = pinned.persist(lambda: read_row(pinned, conversation_id, message_id))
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
        yield from all_rows(
            lambda at: self.history(conversation_id, cursor=at, limit=page_size or 100)
        )

    def was_stopped(self, call: Invocation) -> bool:
        """Read the rows, and say whether the user has pressed Stop on this prompt."""
        if "prompt" not in call:
            return False
        conversation_id = call["conversationId"]
        targets: set[str | None] = set()

        def fetch(cursor: str | None) -> HistoryPage:
            page = self.history(conversation_id, cursor=cursor, limit=100)
            targets.update(map(_assumed.chat_cancel_target, page["messages"]))
            return page

        self._history.read(fetch, conversation_id, _assumed.row_id(call), 0, to_end=True)
        names = _assumed.cancel_names(call)
        return any((None, target) in names for target in targets)

    def request(self, message: Message) -> Request | None:
        """Read a realtime message as another agent's request, which waits for Cloud's history.

        Gives None for any other kind of row, for a prompt's, and for one that has an answer.
        """
        is_request = _turns.is_request(message, self._core.lease().instance_id)
        answerer = Answerer(self, self._history, message)
        if is_request and answerer.conversation_id and answerer.row_if_waiting():
            return Request(message, self._transport, self._core, answerer.send)
        return None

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
        return _create(self._core, "conversationMessageSend", conversation_id, body, id)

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

    def _pinned(self) -> Caller:
        """For one reply, which stops with the lease and the operation that it began under."""
        scope, work = self._core.scope, self._core.work
        pinned = Pinned(scope, self._core.lease())
        detect_proxies = scope.detect_proxies or bool(work)
        own = Scope(pinned, scope.stop, PERSISTENT, detect_proxies, work, confirm=scope.confirm)
        return Caller(self._core.http, own)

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

        return self._core.call(operation, run["conversationId"], build=build)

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


class Answerer:
    """Gives another agent's request its one answer."""

    def __init__(self, client: Client, history: History, row: Message) -> None:
        self._client, self._history, self._row = client, history, row
        self.conversation_id = _turns.conversation_of(row)

    def row_if_waiting(self) -> Message | None:
        """Read Cloud's history. None if the row has an answer, or may be a prompt that is gone."""
        may_be_a_prompt = _turns.may_be_a_prompt(self._row)
        try:
            walk = self._history.read(self.page, self.conversation_id, self._row["id"], 0)
        except ApiError as error:
            if is_temporary(error) or (may_be_a_prompt and error.status != 404):
                raise  # only the history tells a prompt from such a request
            return None if may_be_a_prompt else self._row
        if walk.answered or (may_be_a_prompt and walk.may_be_cleared):
            return None
        return {**self._row, **walk.row} if walk.row else self._row

    def page(self, cursor: str | None) -> HistoryPage:
        return self._client.history_v2(self.conversation_id, cursor=cursor, limit=100)

    def send(self, type: str, content: JsonObject) -> Message | None:
        """None if it needs no answer by now."""
        if len(encode(content)) > MAX_REPLY:
            raise LimitError(f"an answer holds at most {MAX_REPLY >> 20} MiB")
        if not self.row_if_waiting():
            return None
        asked, sender = self._row["id"], core_of(self._client).lease().instance_id
        # The key follows from the request, so two answers that race make one message.
        key = str(uuid.uuid5(uuid.NAMESPACE_URL, f"beeos:answer:{asked!r}"))
        return self._client.send_v2(
            self.conversation_id, content, type=type, reply_to=asked, sender=sender, id=key
        )


def _create(
    caller: Caller, operation: str, conversation_id: str, body: JsonObject, id: str | None
) -> Message:
    answer = caller.call(operation, conversation_id, body=body, headers=idempotency(id))
    return _answers.message(answer)
