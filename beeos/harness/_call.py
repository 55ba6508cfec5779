"""What a handler receives.

Any thread may use a call. Its only lock is in `on_cancel`, and picks who runs the callback.
"""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from .. import chat
from .._net.caller import Caller, Scope, is_temporary
from .._runtime import Face
from .._runtime.host import steady
from .._runtime.threads import WatchedEvent, blocking, call_each
from ..chat._turn import messages, shown
from ..errors import ApiError, ConfigError
from ..wire import _assumed, _turns
from ..wire._types import CancelReason, JsonObject, Message
from ._report import Report, RequestReport

if TYPE_CHECKING:
    from ..chat import Agent
    from ..gateway import Client as GatewayClient
    from ..gateway import OperationFiles

_FILES_WITHIN = 15.0  # seconds that `messages` waits for all of a prompt's attachments
_OnCancel = TypeVar("_OnCancel", bound=Callable[[], object])


class Call(Face[Report]):
    """One operation. Once `cancelled` is set its clients refuse to work: return soon."""

    def __init__(self, report: Report, scope: Scope) -> None:
        assert scope.stop
        self._core, self._scope, self._stop = report, scope, scope.stop
        # The calls that the SDK makes on the handler's behalf outlast outages and proxies.
        patient = scope._replace(retry=report.retry, detect_proxies=True)
        self._services, self._caller = report.services, Caller(report.services.http, patient)
        self.operation_id: str = report.id
        self.method: str = report.method
        self.params: JsonObject = dict(report.call["params"])  # cancels match on ours
        self.conversation_id: str | None = report.conversation_id
        self._agent_id = report.call.get("platformAgentId")
        self.cancelled: threading.Event = scope.stop

    @property
    def deadline(self) -> float | None:
        """When it is cancelled unless it has ended, as `time.time()` counts. None if never."""
        deadline = self._core.deadline
        return deadline and deadline - self._services.http.clock.offset

    @property
    def cancel_reason(self) -> CancelReason | None:
        """Why `cancelled` is set: "user", "deadline", "lease" or "shutdown". Until then, None."""
        return self._core.cancel_reason

    @property
    def agent(self) -> Agent:
        """Which of the declared agents is addressed: `agent.id` and `agent.name`."""
        return chat.Agent(self._agent_id, self._caller)

    @property
    def chat(self) -> chat.Client:
        """The chat client, bound to this operation on any thread."""
        key = self._services.settings.delivery_key
        return chat.Client(self._services.transport, self._scope, delivery_key=key)

    @property
    def gateway(self) -> GatewayClient:
        """The gateway client, bound to this operation on any thread."""
        from .. import gateway

        return gateway.Client(self._services.transport, self._scope)

    @property
    def files(self) -> OperationFiles:
        """This operation's inputs, outputs and resources, with its grant."""
        report, params_hash = self._core, self._core.call["record"].get("paramsHash")
        return self.gateway.operation(
            report.id, grant=report.grant, run=report.run, params_hash=params_hash
        )

    def progress(
        self, phase: str, current: float | None = None, total: float | None = None
    ) -> None:
        """Tell Cloud how far the work is, without waiting. A refusal is only logged."""
        self._scope.current()
        self._core.add_progress(_assumed.progress(phase, current, total))

    def on_cancel(self, callback: _OnCancel) -> _OnCancel:
        """Call `callback()` once when `cancelled` is set, on a thread of its own.

        If it is set already, the callback runs here and now. Use it to end a call that is stalled.
        """
        unclaimed = threading.Lock()  # whoever takes it runs the callback

        def post() -> None:
            if unclaimed.acquire(blocking=False):
                self._services.on_cancel.submit(callback)

        blocking(callback)
        self._stop.watchers.add(post)
        if self._stop.is_set() and unclaimed.acquire(blocking=False):
            call_each([callback])
        return callback

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.method} {self.operation_id}>"


class Prompt(Call):
    """A chat message to answer: return text, yield text and parts, or write to `reply`."""

    def __init__(self, report: Report, scope: Scope, reply: chat.Reply) -> None:
        super().__init__(report, scope)
        self.reply = reply
        self.conversation_id: str = reply.conversation_id
        prompt = report.call["prompt"]
        self.text: str = prompt["text"]
        self.model: str | None = prompt.get("modelOverrideId")  # None for the default
        self.attachments: list[chat.Attachment] = self._attachments(self._caller)
        self._shown: list[str] | None = None  # what a model gets of those
        # Not a cached_property, which before Python 3.12 makes all prompts wait for one lookup.
        self._row: Message | None = None

    @property
    def sender(self) -> str | None:
        """Who wrote it, or None where Cloud does not tell. The first use waits for Cloud."""
        if self._row is None:
            client = chat.Client(self._services.transport, self._caller.scope)
            try:
                self._row = client.get(self.conversation_id, self._core.row_id)
            except ApiError as error:
                if is_temporary(error):
                    raise
                self._row = {"id": self._core.row_id}  # Cloud hides it
        return _turns.sender(self._row)

    def history(self, limit: int = 20) -> list[chat.Turn]:
        """The last `limit` turns before this prompt, oldest first. It waits for Cloud."""
        if not (isinstance(limit, int) and limit >= 0):
            raise ConfigError("limit is a whole number of turns, 0 or more")
        history, own_id = self._services.conversations, self._core.row_id
        client = chat.Client(self._services.transport, self._caller.scope)
        walk = history.read(
            lambda cursor: client.history(self.conversation_id, cursor=cursor, limit=100),
            self.conversation_id,
            own_id,
            limit,
        )
        return [chat.Turn(row, self._caller) for row in walk.last_turns()]

    def messages(self, limit: int = 20) -> list[Any]:
        """Up to `limit` earlier turns and then this prompt, as `{"role", "content"}` dicts of text.

        The first and the last are the user's, the roles alternate, and no content is blank.
        Files are named, and this prompt's small text files are there in full. It waits for Cloud.
        """
        earlier = self.history(limit)
        if self._shown is None:
            self._shown = self._show_files() if self.attachments else []
        return messages(earlier, self.text, self._shown)

    def _attachments(self, caller: Caller) -> list[chat.Attachment]:
        report = self._core
        files = report.call["prompt"]["attachments"]
        return [chat.Attachment(dict(file), caller, (report.id, report.grant)) for file in files]

    def _show_files(self) -> list[str]:
        """A file that is out of reach is only named, and must not hold up the conversation."""
        give_up, timers = WatchedEvent(), self._services.timers
        caller = self._caller.within(stop=give_up)
        timers.set(give_up, steady() + _FILES_WITHIN, give_up.set)
        with self._stop.watched_by(give_up.set):
            files = list(shown(self._attachments(caller)))
        timers.clear(give_up)
        self._scope.current()  # a cancel may be why they were not read
        return files


class Request(Call, chat.Request):
    """Another agent's request to answer: return text, or yield text and parts."""

    conversation_id: str

    def __init__(self, report: RequestReport, scope: Scope) -> None:
        Call.__init__(self, report, scope)
        send = partial(report.answer_early, self._caller.scope)
        chat.Request.__init__(self, report.row, self._services.transport, self._caller, send)
