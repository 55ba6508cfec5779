"""In which order Cloud is told about one operation.

Before the handler come the run or the history boundary, and `started`. After it come the replies'
endings, the end of the run or the boundary, and last the final response.

The operation's phase lets one thread at a time come here, so there is no lock. There are two
exceptions: whoever cancels the handler seals `reply` and gives the reason,
and a handler's threads append to `streams`.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import threading
from collections import deque
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, TypeVar

from .. import chat, delivery
from .._net.caller import ForeignAnswer, Scope, is_temporary
from .._runtime import core_of
from .._runtime.threads import Pool
from ..backoff import ONCE, persistent_for
from ..chat._reply import Stream, read_row
from ..delivery._intake import Ticket
from ..errors import (
    ApiError,
    BeeOSError,
    Cancelled,
    LeaseLost,
    LimitError,
    NetworkError,
    OperationError,
)
from ..wire import _assumed
from ..wire._answers import is_finished
from ..wire._assumed import Invocation
from ..wire._routes import CLEAR
from ..wire._types import BoundaryAction, CancelReason, JsonObject, Message, OperationHistory, Run
from ._services import Services, operation_log


class Report:
    def __init__(self, link: Link, run: RunRecord) -> None:
        invocation = link.invocation
        self.link, self.run_record, self._id = link, run, invocation.operation_id
        self.messages = Messages(link)
        self._boundary: Boundary | None = None
        if invocation.method == CLEAR and invocation.conversation_id:
            self._boundary = Boundary(link)
        self.reply = open_reply(link, invocation.reply_ids) if invocation.reply_id else None
        self.cancel_reason: CancelReason | None = None  # set once, just before `cancelled`
        self.streams: list[Stream] = []  # those that the handler opened itself

    # Before the handler

    def check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        """A response, if Cloud shows that an earlier process ran this and it must not run again."""
        if not self.link.seen_before:
            return None
        history = self.link.persist(self.messages.history)
        if history["status"] == "expired":
            raise OperationError("COMMAND_EXPIRED", "Cloud no longer keeps this operation")
        if is_finished(history.get("snapshot")):
            return _assumed.unknown(self._id)  # never sent, since `respond` reads the history too
        if self.reply:
            self.reply = read_reply(self.link, self.link.invocation.reply_ids)
            ending = core_of(self.reply).ending
            if ending and ending.state != "failed":
                return _assumed.prompt_response(self._id, ending)
            if ending or (self.reply.text and not idempotent):
                return _assumed.unknown(self._id)
        return None

    def open(self, cancelled: threading.Event) -> JsonObject | None:
        """Announce the work. Gives a response if the operation turns out to be over."""
        if self.reply:
            is_over = self._announce_and_start_run(core_of(self.reply), cancelled)
        else:
            is_over = self.messages.announce()
        if is_over:
            return _assumed.unknown(self._id)
        if self._boundary:
            self._boundary.open()
        return None

    def _announce_and_start_run(self, stream: Stream, cancelled: threading.Event) -> bool:
        """Neither needs the other's answer, so they share one round trip."""
        announced = self.link.http.senders.at_once.begin(self.messages.announce)
        try:
            self.run_record.start(cancelled)
        except BaseException:
            with contextlib.suppress(BeeOSError):  # `started` must not follow the response
                announced()
            raise
        if self.run_record.run:
            stream.belongs_to(self.run_record.run)
        return announced()

    # After it

    def verdict(self, response: JsonObject) -> JsonObject:
        """All that is needed to report this outcome, from this process or the next."""
        succeeded = response["outcome"] == "succeeded"
        if self._boundary and succeeded and response["result"] != {"cleared": False}:
            try:
                self._boundary.commit()
            except OperationError as error:
                response = _assumed.failure(self._id, str(error.code), str(error))
        if self.reply is None:
            return {"response": response}
        stream = core_of(self.reply)
        stream.seal(_assumed.ending_for(response))
        return {"response": response, "reply": stream.snapshot()}

    def close(self, verdict: JsonObject, *, recovering: bool, last_try: bool) -> Closed:
        """Tell Cloud a verdict. It is `recovering` if an earlier delivery began the work."""
        response = verdict["response"]
        succeeded = response["outcome"] == "succeeded"
        refusals = [] if succeeded else self._end_handlers_streams(_assumed.ending_for(response))
        if self.reply:
            stream = core_of(self.reply)
            if recovering:
                stream = take_over(self.link, stream.ids, verdict["reply"], last_try=last_try)
            refusals.append(end_reply(self.link, stream, last_try=last_try))
            if succeeded and stream.ending == _assumed.FAILED:  # Cloud refused its content
                response = _assumed.prompt_response(self._id, _assumed.FAILED)
            self.run_record.finish(stream.ending or _assumed.FAILED, last_try=last_try)
        if self._boundary:
            self._boundary.close(recovering=recovering, last_try=last_try)
        closed = self.messages.respond(response)
        refusal = "; ".join(filter(None, [*refusals, closed.refusal]))
        return Closed("abandoned" if refusal else closed.outcome, refusal)

    def _end_handlers_streams(self, ending: _assumed.Ending) -> list[str | None]:
        refusals = []
        for stream in self.streams.copy():
            stream.seal(ending)
            if not stream.ended:  # the handler's own client refuses to work by now
                ours = take_over(self.link, stream.ids, stream.snapshot(), last_try=True)
                refusals.append(end_reply(self.link, ours, last_try=True))
        return refusals


# One operation's link to Cloud: its clients, and how patiently their calls are tried.
#
# Every call is bound to the delivery's ticket, so all of them stop with its lease. Nothing here
# changes once it is made, and any thread may use it.


_T = TypeVar("_T")

# Seconds for one step before the delivery goes back. Between them, the operation's deadline counts.
_LEAST_PATIENCE, _MOST_PATIENCE = 30.0, 600.0
# Misses in a row that show a route to be missing, by whether Cloud had it when last asked.
_MISSES_OF_A_MISSING_ROUTE = {None: 3, True: 8, False: 0}


class Link:
    """`chat` and `delivery` make one try at each call, so wrap their calls in `persist`."""

    def __init__(
        self, services: Services, ticket: Ticket, invocation: Invocation, *, seen_before: bool
    ) -> None:
        self.services, self.ticket, self.invocation = services, ticket, invocation
        self.seen_before = seen_before  # an earlier delivery may have done some of the work
        self.grant = ticket.delivery.get("executionGrant")
        self.log = operation_log(invocation.operation_id)
        self.http = core_of(services.transport)
        once = Scope(ticket, ticket.lost, ONCE, detect_proxies=True)
        self.chat = chat.Client(services.transport, once)
        self.delivery = delivery.Client(services.transport, once)
        patience = _MOST_PATIENCE
        if invocation.deadline:
            patience = max(invocation.deadline - self.http.clock.now(), _LEAST_PATIENCE)
        self.retry = persistent_for(min(patience, _MOST_PATIENCE))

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
                if not (status < 300 or status in _assumed.NO_SUCH_ROUTE):
                    raise
            needed = _MISSES_OF_A_MISSING_ROUTE[has_route.get(step)]
            if needed:
                try:
                    read_row(core_of(self.chat), *self.invocation.reply_ids)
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


# What is appended to an operation: that it started, its progress, and its final response.
#
# Any thread may add progress, which has its own queue and lock. The rest is called by one thread
# at a time: the one that starts the operation, and then the one that reports it.


class Closed(NamedTuple):
    outcome: str
    refusal: str  # what Cloud would not take; empty if it took all


class Messages:
    def __init__(self, link: Link) -> None:
        self._link, self._id = link, link.invocation.operation_id
        self.progress = Progress(link.http.senders.at_once, self._send_progress)
        # Cloud may have a final response already, so its history is read before one is sent.
        self._may_be_answered = link.seen_before

    def history(self) -> OperationHistory:
        """One try."""
        try:
            return self._link.delivery.history(self._id)
        except ForeignAnswer as error:
            if error.answered == 404 and not error.is_page:  # the contract gives this no body
                return {"status": "not_found"}
            raise

    def announce(self) -> bool:
        """Append `started`. True if Cloud shows the operation as finished."""
        link, finished = self._link, False
        payload = _assumed.started(link.http.clock.now())
        with link.optional(_assumed.STARTED, even_temporary=True):
            try:
                finished = self._append(_assumed.STARTED, payload) == "reconciled"
            except ApiError as error:
                finished = error.status in (409, 410) and link.persist(self._is_finished)
                if not finished:
                    raise
        if finished:
            self._may_be_answered = True
        return finished

    def respond(self, response: JsonObject) -> Closed:
        """Append the final response, after all progress."""
        self.progress.flush()
        if said := response.get("error"):  # an earlier release journalled any code at all
            response = _assumed.failure(self._id, said["code"], said["message"])
        try:
            return self._respond(response)
        except ApiError as error:
            if error.status != 413:
                raise
            code = said["code"] if said else "RUNTIME_EXECUTION_FAILED"
            message = f"the {'message' if said else 'result'} is larger than Cloud accepts"
            self._link.log.error("%s (%s)", message, error)
            return self._respond(_assumed.failure(self._id, code, message))

    def _respond(self, response: JsonObject) -> Closed:
        def attempt() -> None:
            if self._may_be_answered and self._is_finished():
                return
            self._may_be_answered = True
            if self._append(_assumed.RESPONSE, response) == "outcome_unknown":
                raise NetworkError("the final response was not confirmed", transient=True)

        try:
            self._link.persist(attempt)
        except ApiError as error:
            if error.status not in _assumed.RESPONSE_REFUSED:
                raise
            return Closed(response["outcome"], f"the final response is refused ({error})")
        return Closed(response["outcome"], "")

    def _send_progress(self, payload: JsonObject) -> bool:
        optional = self._link.optional(_assumed.PROGRESS, even_temporary=True)
        with contextlib.suppress(LeaseLost, Cancelled), optional:
            return self._append(_assumed.PROGRESS, payload) != "outcome_unknown"
        return False

    def _append(self, type: str, payload: JsonObject) -> str:
        link = self._link
        return link.delivery.append(self._id, type, payload, grant=link.grant)["outcome"]

    def _is_finished(self) -> bool:
        try:
            return is_finished(self.history().get("snapshot"))
        except LimitError:  # too long to read, so Cloud's answer to the response must decide
            return False


# One operation's progress reports, sent in order by a thread that is not the handler's.
#
# Any thread may add one. The lock guards the queue, and is not held while a report is sent.


_MAX_UNSENT = 16  # past this, the oldest are dropped: newer ones say more


class Progress:
    """`send(payload)` says whether Cloud took it. If not, those behind it are dropped too."""

    def __init__(self, senders: Pool, send: Callable[[JsonObject], bool]) -> None:
        self._senders, self._send = senders, send
        self._changed = threading.Condition(threading.Lock())  # guards the two below
        self._unsent: deque[JsonObject] = deque(maxlen=_MAX_UNSENT)
        self._sending = False

    def add(self, payload: JsonObject) -> None:
        with self._changed:
            self._unsent.append(payload)
            if not self._sending:
                self._sending = True
                self._senders.submit(self._send_one)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sending)

    def _send_one(self) -> None:
        """A sender's job. The next report goes to the back of the senders' queue."""
        with self._changed:
            payload = self._unsent.popleft()
        taken = False
        try:
            taken = self._send(payload)
        finally:  # whatever happens, since the final response waits for this
            with self._changed:
                if taken and self._unsent:
                    self._senders.submit(self._send_one)
                else:
                    self._unsent.clear()
                    self._sending = False
                    self._changed.notify_all()


# A prompt's run, which Cloud wants registered before the handler and finished after it.
#
# Only the thread that starts or reports the operation comes here, so there is no lock.


class Registered(enum.Enum):
    NO = "Cloud has no run for this prompt"
    PERHAPS = "a request went out, here or in an earlier process, and its answer is not known"
    EARLIER = "under an earlier delivery; the journal kept the registration"
    HERE = "under this delivery"


class RunRecord:
    """`run` is what the journal holds of it."""

    def __init__(self, link: Link, run: Run | None, *, may_have_started: bool) -> None:
        self._link, self.run = link, run
        self._registered = Registered.PERHAPS if may_have_started else Registered.NO
        if run:
            self._registered = Registered.EARLIER

    def start(self, stop: threading.Event | None = None) -> None:
        """Raises OperationError if Cloud does not let the prompt run."""
        link = self._link
        if self.run is None:
            self._registered = Registered.PERHAPS
        start = partial(link.chat.start_run, _assumed.run_of(link.invocation))
        with link.optional("runs/start"):
            try:
                self.run = link.persist_unless_missing("runs/start", start, stop)
                self._registered = Registered.HERE
            except ApiError as error:
                if self.run is None and not is_temporary(error):
                    self._registered = Registered.NO
                if error.status not in _assumed.RUN_FORBIDDEN:
                    raise
                link.log.warning("Cloud does not let this prompt run: %s", error)
                code = _assumed.refusal_code(error)
                raise OperationError(code, "Cloud refused to start the run") from None

    def finish(self, ending: _assumed.Ending, *, last_try: bool) -> None:
        source: Any = "runtime" if self._registered is Registered.HERE else "recovery"
        with self._link.optional("runs/finish", even_temporary=last_try):
            if self._registered is Registered.PERHAPS:
                with contextlib.suppress(OperationError):
                    self.start()  # the only way to learn the id that finishing needs
            if self.run:
                state: Any = _assumed.run_state(ending)
                finish = partial(self._link.chat.finish_run, self.run, state, source=source)
                self._link.persist_unless_missing("runs/finish", finish)


# The history boundary that surrounds the handler of a `session/clear`.
#
# It is prepared before the handler, and committed or aborted after it. One that an earlier process
# may have left open is reconciled. Only the thread that starts or reports the operation comes here,
# so there is no lock.


class Stage(enum.Enum):
    UNTOUCHED = "this delivery has not asked for a boundary"
    OPEN = "it has, and Cloud may be holding the conversation for it"
    COMMITTED = "the conversation is cleared"


class Boundary:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._stage = Stage.UNTOUCHED
        self._token: str | None = None  # once Cloud has answered `prepare`

    def open(self) -> None:
        """Raises OperationError if Cloud refuses."""
        if self._link.seen_before:
            with self._link.optional("history-boundary/reconcile"):
                self._send("reconcile")
        self._stage = Stage.OPEN
        token = self._require("prepare").get("boundaryToken")
        self._token = token if isinstance(token, str) else None
        self._require("resetting")

    def commit(self) -> None:
        """Raises OperationError if Cloud refuses."""
        if self._stage is Stage.OPEN:
            self._require("reset_done")
            self._require("commit")
            self._stage = Stage.COMMITTED

    def close(self, *, recovering: bool, last_try: bool) -> None:
        """Leave no boundary open, whether this delivery's or an earlier one's."""
        earlier_may_be_open = recovering or (self._link.seen_before and not self._token)
        with self._link.optional("ending the history boundary", even_temporary=last_try):
            if self._stage is Stage.OPEN and self._token:
                self._send("abort")
            elif self._stage is Stage.OPEN or earlier_may_be_open:
                self._send("reconcile")

    def _require(self, action: BoundaryAction) -> JsonObject:
        try:
            return self._send(action)
        except ApiError as error:
            if is_temporary(error):
                raise
            self._link.log.error("Cloud refused the clear: %s", error)
            raise OperationError("RUNTIME_EXECUTION_FAILED", "Cloud refused the clear") from None

    def _send(self, action: BoundaryAction) -> JsonObject:
        link = self._link
        body = _assumed.boundary_body(link.invocation, self._token)
        conversation_id = str(link.invocation.conversation_id)
        return link.persist(partial(link.chat.history_boundary, conversation_id, action, body))


# Opening, taking over and ending the replies of one operation, under its ticket.


def open_reply(link: Link, ids: tuple[str, str], row: Message | None = None) -> chat.Reply:
    """With no `row`, the reply is taken to have no text yet."""
    scope = Scope(link.ticket, link.ticket.lost, link.retry, detect_proxies=True)
    return chat.Reply(chat.Client(link.services.transport, scope), *ids, row)


def read_reply(link: Link, ids: tuple[str, str], *, last_try: bool = False) -> chat.Reply:
    """The reply with what Cloud holds of it."""
    row = None
    with link.optional("reading the reply", even_temporary=last_try):
        row = link.persist(partial(read_row, core_of(link.chat), *ids))
    return open_reply(link, ids, row)


def take_over(link: Link, ids: tuple[str, str], snapshot: JsonObject, *, last_try: bool) -> Stream:
    """A sealed stream, from the snapshot of one that can no longer send."""
    stream = core_of(read_reply(link, ids, last_try=last_try))
    stream.restore(snapshot)
    return stream


def end_reply(link: Link, stream: Stream, *, last_try: bool) -> str | None:
    """Send a sealed stream's ending. Says why, if the reply is left open for good."""
    try:
        stream.deliver(last_try=last_try)
    except BeeOSError as error:
        if not stream.ended:
            raise
        link.log.warning("Cloud refused the reply's content: %s", error)
    cause = stream.left_open
    return f"reply {stream.ids[1]} is left open ({cause})" if cause else None
