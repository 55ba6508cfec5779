"""What Cloud is told about one operation, and in which order.

| Kind    | Before the handler            | After it                                         |
|---------|-------------------------------|--------------------------------------------------|
| call    | `started`                     | the final response                               |
| prompt  | `started`, beside runs/start  | the reply's ending, runs/finish, the response    |
| clear   | `started`, then its boundary  | the boundary's commit or abort, and the response |
| request | nothing, but its row is read  | one message, which is its answer or its failure  |

Every call is bound to the delivery's ticket, so all of them stop with its lease. The operation's
phase lets one thread at a time come here, so only the queue of progress reports has a lock. There
are two more exceptions: whoever cancels the handler seals `reply` and gives the reason, and a
handler's threads append to `streams`.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import threading
from collections import deque
from functools import cached_property, partial
from typing import Any, Callable, Iterator, TypeVar

from .. import chat, delivery
from .._net.caller import Caller, ForeignAnswer, Scope, is_temporary
from .._runtime import core_of
from .._runtime.threads import WatchedEvent
from ..backoff import ONCE, persistent_for
from ..chat._client import Answerer
from ..chat._reply import Stream, read_row
from ..delivery._client import is_finished
from ..delivery._intake import Ticket
from ..errors import ApiError, BeeOSError, Cancelled, LeaseLost, LimitError, OperationError
from ..journal import Entry
from ..wire import _answers, _assumed
from ..wire._assumed import Ending
from ..wire._routes import CLEAR
from ..wire._types import BoundaryAction, CancelReason, HistoryPage, Invocation, JsonObject, Message
from ._services import Services, operation_log

_T = TypeVar("_T")

MAX_TRIES = 8  # deliveries of one operation
# Seconds for one step before the delivery goes back. Between them, the operation's deadline counts.
_LEAST_PATIENCE, _MOST_PATIENCE = 30.0, 600.0
# Misses in a row that show a route to be missing, by whether Cloud had it when last asked.
_MISSES_OF_A_MISSING_ROUTE = {None: 3, True: 8, False: 0}
_MAX_PROGRESS = 16  # unsent reports. Past this, the oldest are dropped: newer ones say more.


def kind_of(call: Invocation) -> type[Report]:
    """For what a delivery asks."""
    if "prompt" in call:
        return PromptReport
    return ClearReport if call["method"] == CLEAR and "conversationId" in call else CallReport


class Report:
    """What all kinds share. `chat` makes one try at each call, so wrap those in `persist`."""

    reply: chat.Reply | None = None
    is_request = False

    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        call: Invocation,
        entry: Entry | None,
        fault: BeeOSError | None,
    ) -> None:
        self.services, self.ticket, self.call = services, ticket, call
        self.fault = fault  # why it cannot run, if its delivery is malformed
        self.id, self.method = call["operationId"], call["method"]
        self.conversation_id, self.deadline = call.get("conversationId"), call.get("deadline")
        self.row_id, self.grant = _assumed.row_id(call), call.get("executionGrant")
        self.log = operation_log(self.id)
        # An earlier delivery may have done some of the work.
        self.seen_before = entry is not None or ticket.delivery["redelivered"]
        self.tries = (entry.tries if entry else 0) + 1
        self.last_try = self.tries >= MAX_TRIES
        self.run: Any = entry and entry.run  # what the journal keeps, to find the work again
        self.cancel_reason: CancelReason | None = None  # set once, just before `cancelled`
        self.streams: list[Any] = []  # those that the handler opened itself
        self.refusals: list[str] = []  # what Cloud would never take
        patience = _MOST_PATIENCE
        if self.deadline:
            patience = max(self.deadline - services.http.clock.now(), _LEAST_PATIENCE)
        self.retry = persistent_for(min(patience, _MOST_PATIENCE))
        self._patient = Scope(ticket, ticket.lost, self.retry, detect_proxies=True)
        self._once = self._patient._replace(retry=ONCE)
        self.chat = chat.Client(services.transport, self._once)

    @cached_property
    def cancel_names(self) -> set[tuple[str | None, str | None]]:
        """Only prompts and requests are asked for these."""
        return _assumed.cancel_names(self.call)

    def open(self, idempotent: bool, cancelled: WatchedEvent) -> JsonObject | None:
        """Announce the work. Gives a response, or raises OperationError, if it must not run."""
        raise NotImplementedError

    def add_progress(self, payload: JsonObject) -> None:
        """Only an operation has a place for it."""

    def verdict(self, response: JsonObject) -> JsonObject:
        """All that is needed to report this outcome, from this process or the next."""
        return {"response": response}

    def close(self, verdict: JsonObject, *, recovering: bool) -> str:
        """Tell Cloud a verdict, and give the outcome. It may be `recovering` earlier work."""
        raise NotImplementedError

    def end_handlers_streams(self, ending: Ending) -> None:
        for stream in self.streams.copy():
            stream.seal(ending)
            if not stream.ended:  # the handler's own client refuses to work by now
                ours = core_of(self._read_reply(stream.ids, last_try=True))
                ours.restore(stream.snapshot())
                self._end_reply(ours, last_try=True)

    def page(self, cursor: str | None) -> HistoryPage:
        """One try at a page of its conversation."""
        return self.chat.history(str(self.conversation_id), cursor=cursor, limit=100)

    # How patiently a step is tried

    def persist(self, step: Callable[[], _T], stop: threading.Event | None = None) -> _T:
        return core_of(self.chat).persist(step, self.retry, stop)

    def persist_unless_missing(
        self, step: str, call: Callable[[], _T], stop: threading.Event | None = None
    ) -> _T:
        """Retry a prompt's bookkeeping call, but give up once Cloud seems not to have the route.

        A missing route and a proxy's bad moment give the same answer. Only the missing route
        keeps giving it while Cloud answers another call.
        """
        has_route = self.services.has_route
        misses = 0

        def attempt() -> _T:
            nonlocal misses
            try:
                answer = call()
                has_route[step] = True
                return answer
            except ForeignAnswer as error:
                status, is_page = error.answered, error.is_page
                if not (self.reply and (status < 300 or status in _assumed.NO_SUCH_ROUTE)):
                    raise
            needed = _MISSES_OF_A_MISSING_ROUTE[has_route.get(step)]
            if needed:
                try:
                    read_row(core_of(self.chat), *_assumed.reply_ids(self.call))
                except Exception:
                    misses = 0  # all of Cloud is out of reach, which says nothing of the route
                    raise
                misses += 1
                if misses < needed:
                    raise ForeignAnswer(step, status)
                has_route[step] = None if is_page else False  # a page is no fact to remember
            raise ApiError(f"{step}: {status}, and not in Cloud's words", status=status)

        return self.persist(attempt, stop)

    @contextlib.contextmanager
    def optional(self, step: str, *, even_temporary: bool = False) -> Iterator[None]:
        """Go on if Cloud refuses this step, so that it does not cost the user the reply.

        A failure that a later delivery could get past is still raised, unless `even_temporary`.
        """
        try:
            yield
        except (LeaseLost, Cancelled, OperationError):
            raise
        except BeeOSError as error:
            if is_temporary(error) and not even_temporary:
                raise
            logged = self.services.failed_steps
            level = logging.DEBUG if (step, error.status) in logged else logging.WARNING
            logged.add((step, error.status))
            self.log.log(level, "going on although %s failed: %s", step, error)

    # Replies

    def _open_reply(self, ids: tuple[str, str], row: Message | None = None) -> chat.Reply:
        """With no `row`, the reply is taken to have no text yet."""
        return chat.Reply(Caller(self.services.http, self._patient), *ids, row)

    def _read_reply(self, ids: tuple[str, str], *, last_try: bool = False) -> chat.Reply:
        """The reply with what Cloud holds of it."""
        row = None
        with self.optional("reading the reply", even_temporary=last_try):
            row = self.persist(partial(read_row, core_of(self.chat), *ids))
        return self._open_reply(ids, row)

    def _end_reply(self, stream: Stream, *, last_try: bool) -> None:
        try:
            stream.deliver(last_try=last_try)
        except BeeOSError as error:
            if not stream.ended:
                raise
            self.log.warning("Cloud refused the reply's content: %s", error)
        if stream.left_open:
            self.refusals.append(f"reply {stream.ids[1]} is left open ({stream.left_open})")


class CallReport(Report):
    """What is appended to an operation: that it started, its progress, and its final response."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._delivery = delivery.Client(self.services.transport, self._once)
        # Cloud may have a final response already, so its history is read before one is sent.
        self._may_be_answered = self.seen_before
        self._progress: deque[JsonObject] = deque(maxlen=_MAX_PROGRESS)
        self._is_sending_progress = False
        self._progress_changed = threading.Condition(threading.Lock())  # guards those two

    def open(self, idempotent: bool, cancelled: WatchedEvent) -> JsonObject | None:
        if self.seen_before and (response := self._check_earlier_work(idempotent)):
            return response
        return _assumed.unknown(self.id) if self._announce(cancelled) else None

    def add_progress(self, payload: JsonObject) -> None:
        """Any thread may call. The reports are sent in order, by a sender."""
        with self._progress_changed:
            self._progress.append(payload)
            if not self._is_sending_progress:
                self._is_sending_progress = True
                self.services.http.senders.submit(self._send_progress)

    def close(self, verdict: JsonObject, *, recovering: bool) -> str:
        with self._progress_changed:
            self._progress_changed.wait_for(lambda: not self._is_sending_progress)
        response = verdict["response"]
        said = response.get("error")
        try:
            return self._respond(response)
        except ApiError as error:
            if error.status != 413:
                raise
            code = said["code"] if said else "RUNTIME_EXECUTION_FAILED"
            message = f"the {'message' if said else 'result'} is larger than Cloud accepts"
            self.log.error("%s (%s)", message, error)
            return self._respond(_assumed.failure(self.id, code, message))

    def _check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        """A response, if Cloud shows that an earlier process ran this and it must not run again."""
        history = self.persist(partial(self._delivery.history, self.id))
        if history["status"] == "expired":
            raise OperationError("COMMAND_EXPIRED", "Cloud no longer keeps this operation")
        # This is never sent, since `_respond` reads the history too.
        return _assumed.unknown(self.id) if _answers.is_finished(history.get("snapshot")) else None

    def _announce(self, cancelled: WatchedEvent) -> bool:
        """Append `started`. True if Cloud shows the operation as finished."""
        finished = False
        with self.optional(_assumed.STARTED, even_temporary=True):
            finished = self._delivery.begin(self.call)["outcome"] == "reconciled"
        self._may_be_answered |= finished
        return finished

    def _send_progress(self) -> None:
        """If Cloud does not take one, those behind it are dropped too."""
        with self._progress_changed:
            payload = self._progress.popleft()
        optional, taken = self.optional(_assumed.PROGRESS, even_temporary=True), False
        try:
            with contextlib.suppress(LeaseLost, Cancelled), optional:
                receipt = self._delivery.progress(self.call, **payload)
                taken = receipt["outcome"] != "outcome_unknown"
        finally:  # whatever happens, since the final response waits for this
            with self._progress_changed:
                if taken and self._progress:
                    self.services.http.senders.submit(self._send_progress)
                else:
                    self._progress.clear()
                    self._is_sending_progress = False
                    self._progress_changed.notify_all()

    def _respond(self, response: JsonObject) -> str:
        def attempt() -> None:
            if self._may_be_answered and is_finished(self._delivery, self.call):
                return
            self._may_be_answered = True
            if said := response.get("error"):
                self._delivery.fail(self.call, said["code"], said["message"])
            else:
                self._delivery.succeed(self.call, response["result"])

        try:
            self.persist(attempt)
        except ApiError as error:
            if error.status not in _assumed.RESPONSE_REFUSED:
                raise
            self.refusals.append(f"the final response is refused ({error})")
        return str(response["outcome"])


class Registered(enum.Enum):
    NO = "Cloud has no run for this prompt"
    PERHAPS = "a request went out, here or in an earlier process, and its answer is not known"
    EARLIER = "under an earlier delivery; the journal kept the registration"
    HERE = "under this delivery"


class PromptReport(CallReport):
    """A prompt also has a reply, and a run that Cloud wants registered and then finished."""

    reply: chat.Reply

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.reply = self._open_reply(_assumed.reply_ids(self.call))
        may_have_started = self.seen_before and not self.fault
        self._registered = Registered.PERHAPS if may_have_started else Registered.NO
        if self.run:
            self._registered = Registered.EARLIER

    def take_as_never_started(self) -> None:
        """It came behind unfinished work. Asking Cloud would displace the run that is under way."""
        self._registered = Registered.NO

    def open(self, idempotent: bool, cancelled: WatchedEvent) -> JsonObject | None:
        self.services.journal.receive(self.id, self.method)
        return super().open(idempotent, cancelled)

    def verdict(self, response: JsonObject) -> JsonObject:
        stream = core_of(self.reply)
        stream.seal(_assumed.ending_for(response))
        return {"response": response, "reply": stream.snapshot()}

    def close(self, verdict: JsonObject, *, recovering: bool) -> str:
        stream = core_of(self.reply)
        if recovering:
            stream = core_of(self._read_reply(stream.ids, last_try=self.last_try))
            stream.restore(verdict["reply"])
        self._end_reply(stream, last_try=self.last_try)
        ending, outcome = stream.ending or _assumed.FAILED, verdict["response"]["outcome"]
        if stream.found_ended:
            ending = core_of(self._read_reply(stream.ids, last_try=self.last_try)).ending or ending
        if outcome == "succeeded" and ending == _assumed.LOST:
            self.refusals.append("Cloud had ended the reply as agent_lost before it got the answer")
        if outcome == "succeeded" and ending.state == "failed":  # by Cloud's doing
            verdict = {"response": _assumed.prompt_response(self.id, ending)}
        self._finish_run(ending)
        return super().close(verdict, recovering=recovering)

    def _check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        if response := super()._check_earlier_work(idempotent):
            return response
        self.reply = self._read_reply(_assumed.reply_ids(self.call))
        ending = core_of(self.reply).ending
        if ending and ending.state != "failed":
            return _assumed.prompt_response(self.id, ending)
        if ending or (self.reply.text and not idempotent):
            return _assumed.unknown(self.id)
        return None

    def _announce(self, cancelled: WatchedEvent) -> bool:
        """Neither `started` nor runs/start needs the other's answer, so they share a round trip."""
        announce = partial(super()._announce, cancelled)
        announced = self.services.http.senders.begin(announce)
        try:
            self._start_run(cancelled)
        finally:  # `started` comes before the response, even before a refusal
            finished = announce() if announced.cancel() else announced.result()
        core_of(self.reply).run = self.run
        return finished

    def _start_run(self, stop: threading.Event | None = None) -> None:
        """Raises OperationError if Cloud does not let the prompt run."""
        if self.run is None:
            self._registered = Registered.PERHAPS
        start = partial(self.chat.start_run, self.call["prompt"]["run"])
        with self.optional("runs/start"):
            try:
                self.run = self.persist_unless_missing("runs/start", start, stop)
                self._registered = Registered.HERE
            except ApiError as error:
                if self.run is None and not is_temporary(error):
                    self._registered = Registered.NO
                if error.status not in _assumed.RUN_FORBIDDEN:
                    raise
                self.log.warning("Cloud does not let this prompt run: %s", error)
                code = _assumed.refusal_code(error)
                raise OperationError(code, "Cloud refused to start the run") from None

    def _finish_run(self, ending: Ending) -> None:
        source: Any = "runtime" if self._registered is Registered.HERE else "recovery"
        with self.optional("runs/finish", even_temporary=self.last_try):
            if self._registered is Registered.PERHAPS:
                with contextlib.suppress(OperationError):
                    self._start_run()  # the only way to learn the id that finishing needs
            if self.run:
                state: Any = _assumed.run_state(ending)
                finish = partial(self.chat.finish_run, self.run, state, source=source)
                self.persist_unless_missing("runs/finish", finish)


class Stage(enum.Enum):
    UNTOUCHED = "this delivery has not asked for a boundary"
    OPEN = "it has, and Cloud may be holding the conversation for it"
    COMMITTED = "the conversation is cleared"


class ClearReport(CallReport):
    """A history boundary surrounds the handler. One that may have been left open is reconciled."""

    _stage = Stage.UNTOUCHED
    _token: str | None = None  # once Cloud has answered `prepare`

    def open(self, idempotent: bool, cancelled: WatchedEvent) -> JsonObject | None:
        if response := super().open(idempotent, cancelled):
            return response
        if self.seen_before:
            with self.optional("history-boundary/reconcile"):
                self._send("reconcile")
        self._stage = Stage.OPEN
        token = self._require("prepare").get("boundaryToken")
        self._token = token if isinstance(token, str) else None
        self._require("resetting")
        return None

    def verdict(self, response: JsonObject) -> JsonObject:
        has_declined = response.get("result") == {"cleared": False}
        if response["outcome"] == "succeeded" and not has_declined and self._stage is Stage.OPEN:
            try:
                self._require("reset_done")
                self._require("commit")
                self._stage = Stage.COMMITTED
            except OperationError as error:
                response = _assumed.failure(self.id, str(error.code), str(error))
        return {"response": response}

    def close(self, verdict: JsonObject, *, recovering: bool) -> str:
        """Leave no boundary open, whether this delivery's or an earlier one's."""
        earlier_may_be_open = recovering or (self.seen_before and not self._token)
        with self.optional("ending the history boundary", even_temporary=self.last_try):
            if self._stage is Stage.OPEN and self._token:
                self._send("abort")
            elif self._stage is Stage.OPEN or earlier_may_be_open:
                self._send("reconcile")
        return super().close(verdict, recovering=recovering)

    def _require(self, action: BoundaryAction) -> JsonObject:
        try:
            return self._send(action)
        except ApiError as error:
            if is_temporary(error):
                raise
            self.log.error("Cloud refused the clear: %s", error)
            raise OperationError("RUNTIME_EXECUTION_FAILED", "Cloud refused the clear") from None

    def _send(self, action: BoundaryAction) -> JsonObject:
        body = _assumed.boundary_body(self.call, self._token)
        conversation_id = str(self.conversation_id)
        return self.persist(partial(self.chat.history_boundary, conversation_id, action, body))


class RequestReport(Report):
    """A success has the answer's content as its result, or None if it needs no answer."""

    is_request = True

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.seen_before = False  # its ticket says since when its Stop would have been heard
        self.row = _assumed.row_of(self.call)
        self._early_outcome: str | None = None

    def answer_early(self, scope: Scope, type: str, content: JsonObject) -> Message | None:
        """For the handler. What the sender has got is the outcome, whatever happens next."""
        row = self._answerer(scope).send(type, content)
        if row:
            self._early_outcome = "succeeded" if type == "agent_reply" else "failed"
        return row

    def _answerer(self, scope: Scope) -> Answerer:
        client = chat.Client(self.services.transport, scope)
        return Answerer(client, self.services.channels, self.row)

    def page(self, cursor: str | None) -> HistoryPage:
        return self._answerer(self._once).page(cursor)

    def open(self, idempotent: bool, cancelled: WatchedEvent) -> JsonObject | None:
        row = self._answerer(self._patient._replace(stop=cancelled)).row_if_waiting()
        if row is None:
            return _assumed.success(None)
        if row == self.run:  # all that is known of it comes from the journal
            raise OperationError("RUNTIME_EXECUTION_FAILED", "the request could not be read again")
        self.row = row
        return None

    def close(self, verdict: JsonObject, *, recovering: bool) -> str:
        if self._early_outcome:
            return self._early_outcome
        response, answerer = verdict["response"], self._answerer(self._patient)
        try:
            if "error" in response:
                answerer.send("agent_reply_error", {"error": response["error"]["message"]})
            elif response["result"] is not None:
                answerer.send("agent_reply", response["result"])
        except (ApiError, LimitError) as error:
            if is_temporary(error):
                raise
            if "error" in response:
                self.refusals.append(f"the answer is refused ({error})")
            else:
                too_large = error.status in (None, 413)
                message = f"the answer is {'larger than Cloud accepts' if too_large else 'refused'}"
                self.log.error("%s (%s)", message, error)
                failure = _assumed.failure(self.id, "RUNTIME_EXECUTION_FAILED", message)
                return self.close({"response": failure}, recovering=recovering)
        return str(response["outcome"])
