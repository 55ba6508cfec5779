"""The local cloud as its user sees it: the other side of the chat, and the fault verbs."""

from __future__ import annotations

import math
import mimetypes
import secrets
import ssl
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence, TypeVar

from . import _records
from ._auth import Auth
from ._canvas import Canvas
from ._chat import Chat, Message
from ._claims import Claims
from ._control import Control
from ._core import Json, Refusal, Request, World, new_id, route
from ._faults import Fault
from ._files import Files
from ._gateway import Gateway
from ._grants import Grants, NoGrants
from ._leases import Leases
from ._operations import Ledger, Operations
from ._optional import can_sign
from ._realtime import Realtime
from ._records import Operation
from ._router import Router
from ._server import Server
from ._sockets import Endpoint, Sockets, send_to_all
from ._terminal import Terminal, TerminalView

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["LocalCloud", "Operation"]

_T = TypeVar("_T")
DECLARATION_COMES_WITHIN = 3.0  # seconds. A harness declares its agents once it has the lease.


class LocalCloud:
    """Serves on loopback between `start()` and `stop()`. Times are seconds.

    `grants` defaults to whether `cryptography` is installed. `clock_offset` moves Cloud's clock.
    `port` is the gateway's; the other services take free ones. With `tls`, whose certificate is for
    127.0.0.1, it serves https, as an operation's outputs need. Name its CA in REQUESTS_CA_BUNDLE.

    The rest choose among things that Cloud has not published. `newest_first` turns the order of
    history pages around. With `latest_offset_per_page`, a page's `latest_offset` is its own highest
    offset. Without `realtime_history`, the realtime socket replays nothing after a gap.
    `realtime_token_ttl` is how long that socket's tokens last. Without `agent_finds_inputs`, only
    the operation's own route finds a prompt's attachments until the prompt is answered.
    `a2a_version` is how tasks are spelt, "1.0" or "0.3".
    """

    def __init__(
        self,
        *,
        lease_ttl: float = 60,
        redelivery_after: float = 60,
        grants: bool | None = None,
        clock_offset: float = 0,
        tls: ssl.SSLContext | None = None,
        port: int = 0,
        newest_first: bool = False,
        latest_offset_per_page: bool = False,
        realtime_history: bool = True,
        realtime_token_ttl: int = 600,
        agent_finds_inputs: bool = True,
        a2a_version: str = "1.0",
    ) -> None:
        self.instance_id = f"inst_{secrets.token_hex(12)}"
        self.conversation_id = new_id()
        self._tls, self._port = tls, port
        self._world = world = World(self.instance_id, clock_offset)
        self._auth = Auth(world)
        self._leases = Leases(world, self._auth, lease_ttl)
        self._operations = Operations(world, self._leases, redelivery_after)
        self._chat = Chat(world, newest_first, latest_offset_per_page)
        self._chat.open(self.conversation_id)
        self._control = Control(world, self._leases, self._operations, self._chat)
        self._gateway = Gateway(world, self._leases, self._chat, a2a_version)
        self._files = Files(world, self._operations, agent_finds_inputs)
        signing = can_sign() if grants is None else grants
        self._grants = Grants(world) if signing else None
        self._sockets = Sockets(world, tls)
        self._realtime = Realtime(self._sockets, self._leases, realtime_history, realtime_token_ttl)
        self._terminal = Terminal(self._sockets, self._auth, self._leases)
        self._canvas = Canvas(self._sockets, self._auth)
        self._chat.on_created = self.publish
        parts = [self, self._leases, self._operations, self._chat, self._control, self._gateway]
        parts += [self._files, self._grants or NoGrants(), Claims(self._leases, self._operations)]
        parts += [self._realtime, self._terminal, self._canvas]
        self._router = Router(world, self._auth, self._leases, parts)
        self._model_choices: dict[str, list[Operation]] = {}  # by conversation
        self._servers: list[Server] = []
        self.delivery_key = self._control.delivery_key

    def start(self) -> None:
        for service, port in (("gateway", self._port), ("message", 0), ("storage", 0)):
            self._servers.append(Server(service, self._router, port, self._tls))
            self._world.urls[service] = self._servers[-1].url

    def stop(self) -> None:
        self._router.stopping.set()
        with self._world.changed:
            self._world.closed = True
            self._world.changed.notify_all()
        while self._servers:
            self._servers.pop().close()
        self._sockets.close()
        self._files.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def gateway_url(self) -> str:
        return self._world.urls["gateway"]

    @property
    def message_url(self) -> str:
        return self._world.urls["message"]

    @property
    def environment(self) -> dict[str, str]:
        """The variables that point a harness here. It brings its own key."""
        return {
            "AGENT_GATEWAY_URL": self.gateway_url,
            "BEEOS_MESSAGE_URL": self.message_url,
            "BEEOS_INSTANCE_ID": self.instance_id,
            "BEEOS_DELIVERY_KEY": self.delivery_key,
        }

    @property
    def agent_id(self) -> str:
        """The agent that is addressed when none is named: the first one of the last sync."""
        return self._gateway.agent_id

    @agent_id.setter
    def agent_id(self, agent_id: str) -> None:
        self._gateway.agent_id = agent_id

    def find_agent(self, name: str) -> str:
        """An active agent's id. It waits briefly for a declaration, and then raises ValueError."""
        try:
            return self.wait_until(
                lambda: self._gateway.active.get(name, ""), DECLARATION_COMES_WITHIN
            )
        except TimeoutError:
            with self._world.changed:
                names = ", ".join(map(repr, self._gateway.active)) or "none"
            raise ValueError(
                f"no active agent is named {name!r}; the agents are: {names}"
            ) from None

    # The user's side

    def prompt(
        self,
        text: str,
        *,
        conversation_id: str | None = None,
        attachments: Sequence[Json] = (),
        deadline: float = 600,
        files: Mapping[str, bytes] | None = None,
        model: str | None = None,
        agent: str | None = None,
        sender: str = "user",
    ) -> Operation:
        """Send a chat message, open its reply, and queue the prompt.

        `files` are bytes by file name. `model` defaults to the one that session/set_model chose.
        `agent` is a declared agent's name, and defaults to the first.
        """
        agent_id = self._addressed(agent)
        task, stored = new_id(), self._store(files)
        attached = [{"type": "file", "blobRef": file["uri"]} for file in stored]
        parts = [{"type": "text", "text": text}, *attachments, *attached]
        params = {
            "conversationId": conversation_id or self.conversation_id,
            "replyMessageId": f"cloud-chat-reply:{task}",
            "taskRequestMessageId": task,
            "runtimeRunId": new_id(),
            **({"platformAgentId": agent_id} if agent_id else {}),
            "parts": parts,
        }
        with self._world.changed:
            conversation = self._chat.open(str(params["conversationId"]))
            model = model or self._chosen_model(conversation.fields["id"])
            params.update({"modelOverrideId": model} if model else {})
            stored += [{"uri": part["blobRef"]} for part in attachments if "blobRef" in part]
            content = {**parts[0], "message": text, **({"attachments": stored} if stored else {})}
            self._chat.add(conversation, task, sender, {"type": "chat_message", "content": content})
            opened = {"type": "agent_reply", "content": {}, "state": "streaming", "reply_to": task}
            reply = self._chat.add(
                conversation, f"cloud-chat-reply:{task}", self.instance_id, opened
            )
            return self._queue("session/prompt", params, deadline, reply)

    def call(
        self,
        method: str,
        params: Any = None,
        *,
        deadline: float = 600,
        conversation_id: str | None = None,
        agent: str | None = None,
    ) -> Operation:
        """Queue a runtime method. A session/* call with no conversationId gets the default one.

        With `conversation_id`, only the command's context names the conversation.
        Without `agent`, the call is addressed to the instance and to none of its agents.
        """
        agent_id = None if agent is None else self.find_agent(agent)
        params = {} if params is None else params
        if method.startswith("session/") and isinstance(params, dict) and not conversation_id:
            params = {"conversationId": self.conversation_id, **params}
        return self._queue(method, params, deadline, None, conversation_id, agent_id)

    def add_turn(
        self,
        role: str,
        text: str,
        *,
        files: Mapping[str, bytes] | None = None,
        conversation_id: str | None = None,
    ) -> None:
        """Seed the history with what the "user" or the "assistant" once said. Nothing is queued."""
        if role not in ("user", "assistant"):
            raise ValueError('role is "user" or "assistant"')
        stored = self._store(files)
        row: Json = {"type": "chat_message", "content": {"message": text, "attachments": stored}}
        if role == "assistant":
            parts = [{"type": "file", "url": file.pop("uri"), **file} for file in stored]
            row = {"type": "agent_reply", "content": {"text": text}, "parts": parts}
        with self._world.changed:
            conversation = self._chat.open(conversation_id or self.conversation_id)
            sender = "user" if role == "user" else self.instance_id
            self._chat.add(conversation, new_id(), sender, row, announce=False)

    def cancel(self, prompt: Operation) -> Operation:
        target = {"targetMessageId": prompt.params["taskRequestMessageId"]}
        return self.call(
            "session/cancel", {"conversationId": prompt.params["conversationId"], **target}
        )

    def press_stop(self, prompt: Operation | Json) -> None:
        """Cancel a prompt or a request as the Stop button does, with a row on the socket."""
        if isinstance(prompt, Operation):
            target, place = prompt.params["taskRequestMessageId"], prompt.params["conversationId"]
        else:
            target, place = prompt["id"], prompt["conversation_id"]
        row = {"type": "chat_cancel", "reply_to": target}
        with self._world.changed:
            conversation = self._chat.open(place)
            self._chat.add(conversation, new_id(), "user", {**row, "content": None, "state": ""})

    def clear(self, conversation_id: str | None = None) -> None:
        """Clear a conversation's history without telling the harness: nothing is delivered."""
        with self._world.changed:
            self._chat.open(conversation_id or self.conversation_id).start_afresh()

    def ask(
        self,
        text: str,
        *,
        sender: str = "agent:other",
        agent: str | None = None,
        conversation_id: str | None = None,
    ) -> Json:
        """Send a request as another agent would, and return its row for `answers`.

        It opens a channel of its own, unless `conversation_id` names one.
        """
        with self._world.changed:
            return self._chat.ask(text, sender, self._addressed(agent), conversation_id)

    def answers(self, request: Json) -> list[Json]:
        with self._world.changed:
            return self._chat.answers(request)

    def open_terminal(self, **fields: Any) -> TerminalView:
        """Open a terminal that speaks frames, and wait for the first answer."""
        view = self._terminal.view(new_id())
        view.send("open", **fields)
        self.wait_until(lambda: view.frames)
        return view

    def add_file(self, data: bytes, name: str, mime_type: str = "application/octet-stream") -> str:
        """Put a file in storage, and return its id."""
        with self._world.changed:
            return self._files.store(data, name, mime_type)

    def read_file(self, file_id: str) -> bytes:
        """The bytes of a stored file, by its id or by the `url` of a file part."""
        return self._files.path(file_id.replace("beeos-file://", "")).read_bytes()

    def add_resource(self, kind: str, ref: str, content: Any) -> None:
        """What redeeming this resource gives: bytes or JSON."""
        self._files.resources[kind, ref] = content

    def publish(self, message: Json) -> None:
        """Announce a message row on the realtime socket, as a user's own messages are."""
        self._realtime.publish({"type": "message.created", "data": {"message": message}})

    def type(self, keys: str | bytes) -> None:
        """Type into the terminal, once it is connected."""
        send_to_all(self.wait_until(lambda: list(self._terminal.connections)), keys)

    def draw(self, canvas_id: str, payload: bytes) -> None:
        """Send a payload to a canvas, once it is joined."""
        self._canvas.draw(canvas_id, payload)

    # Looking

    @property
    def screen(self) -> bytes:
        """What the terminal has sent."""
        with self._world.changed:
            return bytes(self._terminal.screen)

    @property
    def drawn(self) -> list[tuple[str, bytes]]:
        """The canvas ids and payloads that harnesses have sent."""
        with self._world.changed:
            return list(self._canvas.drawn)

    def wait_until(self, condition: Callable[[], _T], timeout: float | None = 20) -> _T:
        """Wait for something that a request to this cloud makes true. Raises TimeoutError."""
        return _records.wait_until(self._world, condition, timeout)

    def requests(self, operation: str | None = None) -> list[Request]:
        """The last 10,000 requests, or those among them for one operation id."""
        with self._world.changed:
            return [each for each in self._router.requests if operation in (None, each.operation)]

    def messages(self, conversation_id: str | None = None) -> list[Json]:
        with self._world.changed:
            conversation = self._chat.conversations[conversation_id or self.conversation_id]
            return [message.row for message in conversation.messages.values()]

    @property
    def events(self) -> list[Json]:
        with self._world.changed:
            return list(self._gateway.events)

    @property
    def agents(self) -> list[Json]:
        """The agents as they were last declared. A new lease has none until it declares them."""
        lease = self._leases.latest
        is_current = lease and int(lease.epoch) == self._gateway.declared_epoch
        return list(self._gateway.declared) if is_current else []

    @property
    def epoch(self) -> int:
        """The live lease's epoch, or 0."""
        lease = self._leases.live
        return int(lease.epoch) if lease else 0

    # Faults

    def inject(self, operation: str, **what: Any) -> Fault:
        """Make requests for an operation id (or "*") go wrong. docs/testing.md lists the ways."""
        if operation not in ("*", *self._router.operations):
            raise ValueError(f"{operation!r} is not an operation id")
        fault = Fault(operation, **what)
        self._router.faults.append(fault)
        return fault

    def proxy_page(self, operation: str, status: int, **what: Any) -> Fault:
        """Answer as a proxy would, with a page of its own. It takes the keywords of `inject`."""
        headers = {"Content-Type": "text/html", "Location": "/login"}
        page = {"body": b"<html><body>This is not Cloud</body></html>", "headers": headers}
        return self.inject(operation, status=status, **{**page, **what})

    def outage(self, operation: str = "*", seconds: float = math.inf) -> Fault:
        """Answer 503 for so many seconds from the next request, or until the fault is cleared."""
        return self.inject(operation, status=503, times=math.inf, seconds=seconds)

    def fence_lease(self, seconds: float = 0) -> None:
        """End the lease as fenced. After `seconds` its registration gets a new epoch."""
        self._change_lease(fenced_until=self._world.now() + seconds)

    def expire_lease(self) -> None:
        self._change_lease(expires=self._world.now() - 10)

    def lose_agent(self, prompt: Operation) -> None:
        """End a prompt's open reply with agent_lost, as Cloud does when it gives up on an agent."""
        with self._world.changed:
            conversation = self._chat.conversation(prompt.params["conversationId"])
            fields = conversation.messages[prompt.params["replyMessageId"]].fields
            if fields["state"] == "streaming":
                fields.update(state="failed", stop_reason="agent_lost")
            self._world.changed.notify_all()

    def drop_socket(self, name: str, code: int | None = None) -> None:
        """Cut "realtime", "terminal" or "canvas" once it is connected, or close it with `code`."""
        self._endpoint(name).drop(code)

    def refuse_socket(self, name: str, code: int, *, times: int = 1) -> None:
        """Close the next connections of a socket with `code`, before they have authenticated."""
        with self._world.changed:
            self._endpoint(name).refusals += [code] * times

    def duplicate(self, operation: Operation) -> None:
        """Deliver an operation once more, under a new delivery id."""
        self._enqueue(
            {"type": "runtime_rpc_request", "payload": operation.record}, operation._ledger
        )

    def deliver(self, message: Any) -> None:
        """Deliver any JSON at all, with no operation behind it."""
        self._enqueue(message, None)

    def _addressed(self, name: str | None) -> str | None:
        with self._world.changed:
            return self._gateway.default_id if name is None else self.find_agent(name)

    def _endpoint(self, name: str) -> Endpoint:
        sockets = {"realtime": self._realtime, "terminal": self._terminal, "canvas": self._canvas}
        return sockets[name]

    def _store(self, files: Mapping[str, bytes] | None) -> list[Json]:
        stored = []
        for name, data in (files or {}).items():
            kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
            uri = f"beeos-file://{self.add_file(data, name, kind)}"
            stored.append({"uri": uri, "name": name, "mime_type": kind})
        return stored

    def _chosen_model(self, conversation_id: str) -> str | None:
        choices = reversed(self._model_choices.get(conversation_id, ()))
        accepted = (each for each in choices if each.outcome == "succeeded")
        return next((each.params.get("modelOverrideId") for each in accepted), None)

    def _enqueue(self, message: Any, ledger: Ledger | None) -> None:
        with self._world.changed:
            self._operations.enqueue(message, ledger)
            self._world.changed.notify_all()

    def _change_lease(self, **changes: float) -> None:
        with self._world.changed:
            if self._leases.live:
                vars(self._leases.live).update(changes)
            self._world.changed.notify_all()

    def _queue(
        self,
        method: str,
        params: Any,
        deadline: float,
        reply: Message | None,
        named: str | None = None,
        agent_id: str | None = None,
    ) -> Operation:
        with self._world.changed:
            named = params.get("conversationId", named) if isinstance(params, dict) else named
            conversation = self._chat.open(named) if isinstance(named, str) else None
            lease = self._leases.latest
            record = _records.record(
                self._world, lease, method, params, conversation, deadline, agent_id
            )
            ledger = Ledger(record, lambda: self._grant_for(record))
            self._operations.ledgers[record["operationId"]] = ledger
            operation = Operation(self._world, ledger, reply)
            if method == "session/set_model" and conversation:
                self._model_choices.setdefault(conversation.fields["id"], []).append(operation)
            self.duplicate(operation)
            return operation

    def _grant_for(self, record: Json) -> str | None:
        lease = self._leases.latest
        if not (self._grants and lease):
            return None
        return self._grants.sign(self._grants.claims(record, lease.authority["handlerIdentity"]))

    @route("localCall", "POST /local/call", "gateway", "none")
    def _call_over_http(self, request: Request) -> Json:
        """Lets a shell play the user of `harness-runner cloud`."""
        if "origin" in request.headers:
            raise Refusal(403, "forbidden", "a web page may not drive the local cloud")
        body = request.fields(optional="text conversationId method params")
        if "text" in body:
            operation = self.prompt(str(body["text"]), conversation_id=body.get("conversationId"))
        else:
            operation = self.call(str(body.get("method")), body.get("params"))
        try:
            self.wait_until(lambda: operation.response, 600)
        except TimeoutError:
            raise Refusal(504, "timeout", "no harness answered") from None
        return {"text": operation.text, "response": operation.response}
