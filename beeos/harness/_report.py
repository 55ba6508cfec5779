"""What Cloud is told about one operation, and in which order.

Every call is bound to the delivery's ticket, so all of them stop with its lease. Until then they
are tried again, for as long as the operation's deadline allows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
from functools import partial
from typing import Any, Callable, Iterator, TypeVar

from .. import chat, delivery
from .._face import core_of
from .._net.caller import ForeignAnswer, may_pass
from .._net.scope import ONCE, PERSISTENT, Scope
from ..chat._stream import Stream, read_row
from ..delivery._intake import Ticket
from ..errors import ApiError, BeeOSError, Cancelled, LeaseLost, NetworkError, OperationError
from ..journal import Entry
from ..wire import _assumed
from ..wire._answers import is_finished
from ..wire._assumed import Invocation
from ..wire._methods import CLEAR
from ..wire._types import BoundaryAction, JsonObject, OperationHistory, Run
from ._progress import Progress
from ._services import Services, operation_log

_T = TypeVar("_T")

_LEAST_PATIENCE, _MOST_PATIENCE = 30.0, 600.0  # seconds for one step, before the delivery goes back
# Misses in a row that show a route to be missing, by whether Cloud had it when last asked.
_MISSES_OF_A_MISSING_ROUTE = {None: 3, True: 8, False: 0}


class Report:
    """One that `waited_in_line` came behind unfinished work, so no earlier process started it."""

    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        invocation: Invocation,
        entry: Entry | None,
        waited_in_line: bool,
    ) -> None:
        self.services, self.invocation, self._id = services, invocation, invocation.operation_id
        self._ticket, self._http = ticket, core_of(services.transport)
        self._once = Scope(ticket, ticket.lost, ONCE, wary=True)
        self._delivery = delivery.Client(services.transport, self._once)
        self._chat = chat.Client(services.transport, self._once)
        left = (
            invocation.deadline - self._http.clock.now() if invocation.deadline else _MOST_PATIENCE
        )
        patience = min(max(left, _LEAST_PATIENCE), _MOST_PATIENCE)
        self.retry = dataclasses.replace(PERSISTENT, budget_ms=int(patience * 1000))
        self._seen_before = entry is not None or ticket.delivery["redelivered"]
        # An earlier try may have registered the run, and ended before it could note that.
        self._maybe_registered = self._seen_before and not (invocation.fault or waited_in_line)
        self._run_is_ours = False  # registered under this lease, not found in the journal
        self._boundary_token: str | None = None
        self._boundary_open = False
        self._progress: Progress | None = None
        self.grant = ticket.delivery.get("executionGrant")
        self.run: Run | None = entry and entry.run
        self.streams: list[Stream] = []  # those that the handler opened itself
        self._reply_ids = str(invocation.conversation_id), str(invocation.reply_id)
        self.reply = self._reply(self._reply_ids, None) if invocation.reply_id else None

    # Before the handler

    def check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        """A response, if Cloud shows that an earlier process ran this and it must not run again."""
        if not self._seen_before:
            return None
        history = self._persist(self._history)
        if history["status"] == "expired":
            raise OperationError("COMMAND_EXPIRED", "Cloud no longer keeps this operation")
        if is_finished(history.get("snapshot")):
            return _assumed.unknown(self._id)  # never sent: `_respond` reads the history too
        if self.reply:
            self.reply = self._read_reply(self._reply_ids)
            ending = core_of(self.reply).ending
            if ending and ending.state != "failed":
                return _assumed.prompt_response(self._id, ending)
            if ending or (self.reply.text and not idempotent):
                return _assumed.unknown(self._id)
        return None

    def open(self, cancelled: threading.Event) -> JsonObject | None:
        """Announce the work. Gives a response if the operation turns out to be over."""
        announce: Callable[[], bool] = self._announce
        if self.reply:
            announce = self._http.senders.begin(announce)  # neither needs the other's answer
            try:
                self._start_run(cancelled)
            except BaseException:
                with contextlib.suppress(BeeOSError):  # `started` must not follow the response
                    self._seen_before |= announce()
                raise
            if self.run:
                core_of(self.reply).belongs_to(self.run)
        if announce():
            self._seen_before = True
            return _assumed.unknown(self._id)
        if self.invocation.method == CLEAR:
            if self._seen_before:
                with self._optional("history-boundary/reconcile"):
                    self._boundary("reconcile")
            self._boundary_open = True
            self._clear_steps("prepare", "resetting")
        return None

    # During it

    def progress(self, payload: JsonObject) -> None:
        self._progress = self._progress or Progress(self._http.senders, self._send_progress)
        self._progress.add(payload)

    # After it

    def verdict(self, response: JsonObject) -> JsonObject:
        """All that is needed to report this outcome, from this process or the next."""
        cleared = response["outcome"] == "succeeded" and response["result"] != {"cleared": False}
        if self._boundary_open and cleared:
            try:
                self._clear_steps("reset_done", "commit")
                self._boundary_open = False
            except OperationError as error:
                response = _assumed.failure(self._id, str(error.code), str(error))
        if self.reply is None:
            return {"response": response}
        core_of(self.reply).seal(_assumed.ending_for(response))
        return {"response": response, "reply": core_of(self.reply).snapshot()}

    def close(self, verdict: JsonObject, *, recovering: bool, last_try: bool) -> str | None:
        """End the reply, the run and the operation. Says what Cloud would not take, if anything."""
        refused = []
        for stream in list(self.streams) if verdict["response"]["outcome"] != "succeeded" else ():
            stream.seal(_assumed.ending_for(verdict["response"]))
            if not stream.ended:  # the handler's own client refuses to work by now
                refused.append(
                    self._end(self._take_over(stream.ids, stream.snapshot(), True), True)
                )
        if self.reply:
            stream = core_of(self.reply)
            if recovering:
                stream = self._take_over(stream.ids, verdict["reply"], last_try)
            refused.append(self._end(stream, last_try))
            if verdict["response"]["outcome"] == "succeeded" and stream.ending == _assumed.FAILED:
                verdict["response"] = _assumed.prompt_response(self._id, _assumed.FAILED)
            with self._optional("runs/finish", even_transient=last_try):
                self._finish_run(stream.ending or _assumed.FAILED)
        if self.invocation.method == CLEAR and self.invocation.conversation_id:
            left_open = recovering or (self._seen_before and not self._boundary_token)
            with self._optional("ending the history boundary", even_transient=last_try):
                if self._boundary_open and self._boundary_token:
                    self._boundary("abort")
                elif self._boundary_open or left_open:
                    self._boundary("reconcile")
        if self._progress:
            self._progress.flush()
        refused.append(self._respond(verdict["response"]))
        return "; ".join(filter(None, refused)) or None

    # The reply

    def _reply(self, ids: tuple[str, str], row: Any) -> chat.Reply:
        scope = Scope(self._ticket, self._ticket.lost, self.retry, wary=True)
        return chat.Reply(chat.Client(self.services.transport, scope), *ids, row)

    def _read_reply(self, ids: tuple[str, str], last_try: bool = False) -> chat.Reply:
        row = None
        with self._optional("reading the reply", even_transient=last_try):
            row = self._persist(partial(read_row, core_of(self._chat), *ids))
        return self._reply(ids, row)

    def _take_over(self, ids: tuple[str, str], snapshot: JsonObject, last_try: bool) -> Stream:
        stream = core_of(self._read_reply(ids, last_try))
        stream.restore(snapshot)
        return stream

    def _end(self, stream: Stream, last_try: bool) -> str | None:
        try:
            stream.deliver(last_try=last_try)
        except BeeOSError as error:
            if not stream.ended:
                raise
            operation_log(self._id).warning("Cloud refused the reply's content: %s", error)
        cause = stream.left_open
        return f"reply {stream.ids[1]} is left open ({cause})" if cause else None

    # The run

    def _start_run(self, stop: threading.Event | None = None) -> None:
        self._maybe_registered = True
        start = partial(self._chat.start_run, _assumed.run_of(self.invocation))
        with self._optional("runs/start"):
            try:
                self.run, self._run_is_ours = self._bookkeep("runs/start", start, stop), True
            except ApiError as error:
                self._maybe_registered = may_pass(error)
                if error.status not in _assumed.RUN_FORBIDDEN:
                    raise
                operation_log(self._id).warning("Cloud does not let this prompt run: %s", error)
                code = _assumed.refusal_code(error)
                raise OperationError(code, "Cloud refused to start the run") from None

    def _finish_run(self, ending: _assumed.Ending) -> None:
        source: Any = "runtime" if self._run_is_ours else "recovery"
        if self.run is None and self._maybe_registered:
            with contextlib.suppress(OperationError):
                self._start_run()
        if self.run:
            state: Any = _assumed.run_state(ending)
            finish = partial(self._chat.finish_run, self.run, state, source=source)
            self._bookkeep("runs/finish", finish, None)

    def _bookkeep(self, step: str, call: Callable[[], _T], stop: threading.Event | None) -> _T:
        """Persist in a call that Cloud may lack, in which case something else answers for it.

        That is told from a proxy's bad moment by its going on while Cloud answers other calls.
        """
        has_route, misses = self.services.has_route, 0

        def attempt() -> _T:
            nonlocal misses
            try:
                answer = call()
                has_route[step] = True
                return answer
            except ForeignAnswer as error:
                status = error.answered
                if not (status < 300 or status in _assumed.NO_SUCH_ROUTE):
                    raise
            if needed := _MISSES_OF_A_MISSING_ROUTE[has_route.get(step)]:
                counted, misses = misses + 1, 0
                read_row(core_of(self._chat), *self._reply_ids)
                misses = counted
                if misses < needed:
                    raise ForeignAnswer(step, status)
                has_route[step] = False
            raise ApiError(f"{step}: {status}, and not in Cloud's words", status=status)

        return self._persist(attempt, stop)

    # The operation's own messages

    def _announce(self) -> bool:
        """Append `started`. True if Cloud shows the operation as finished."""
        payload = _assumed.started(self._http.clock.now())
        with self._optional(_assumed.STARTED, even_transient=True):
            try:
                return self._append(_assumed.STARTED, payload) == "reconciled"
            except ApiError as error:
                if error.status in (409, 410) and self._persist(self._finished):
                    return True
                raise
        return False

    def _send_progress(self, payload: JsonObject) -> bool:
        with contextlib.suppress(LeaseLost, Cancelled), self._optional(
            _assumed.PROGRESS, even_transient=True
        ):
            return self._append(_assumed.PROGRESS, payload) != "outcome_unknown"
        return False

    def _respond(self, response: JsonObject, *, whole: bool = True) -> str | None:
        if said := response.get("error"):  # an earlier release journalled any code at all
            response = _assumed.failure(self._id, said["code"], said["message"])

        def attempt() -> None:
            if self._seen_before and self._finished():
                return
            self._seen_before = True
            if self._append(_assumed.RESPONSE, response) == "outcome_unknown":
                raise NetworkError("the final response was not confirmed", transient=True)

        try:
            self._persist(attempt)
        except ApiError as error:
            if error.status == 413 and whole:
                message = "the result is larger than Cloud accepts"
                operation_log(self._id).error("%s (%s)", message, error)
                failure = _assumed.failure(self._id, "RUNTIME_EXECUTION_FAILED", message)
                return self._respond(failure, whole=False)
            if error.status not in _assumed.RESPONSE_REFUSED:
                raise
            return f"the final response is refused ({error})"
        return None

    def _append(self, type: str, payload: JsonObject) -> str:
        return self._delivery.append(self._id, type, payload, grant=self.grant)["outcome"]

    def _history(self) -> OperationHistory:
        try:
            return self._delivery.history(self._id)
        except ForeignAnswer as error:
            if error.answered == 404 and not error.is_page:  # the contract gives this no body
                return {"status": "not_found"}
            raise

    def _finished(self) -> bool:
        return is_finished(self._history().get("snapshot"))

    # A clear's history boundary

    def _clear_steps(self, *actions: BoundaryAction) -> None:
        for action in actions:
            try:
                token = self._boundary(action).get("boundaryToken")
            except ApiError as error:
                if may_pass(error):
                    raise
                operation_log(self._id).error("Cloud refused the clear: %s", error)
                raise OperationError(
                    "RUNTIME_EXECUTION_FAILED", "Cloud refused the clear"
                ) from None
            if action == "prepare" and isinstance(token, str):
                self._boundary_token = token

    def _boundary(self, action: BoundaryAction) -> JsonObject:
        body = _assumed.boundary_body(self.invocation, self._boundary_token)
        return self._persist(partial(self._chat.history_boundary, self._reply_ids[0], action, body))

    # What the steps share

    def _persist(self, step: Callable[[], _T], stop: threading.Event | None = None) -> _T:
        return core_of(self._chat).persist(step, self.retry, stop)

    @contextlib.contextmanager
    def _optional(self, step: str, *, even_transient: bool = False) -> Iterator[None]:
        """A step whose refusal must not cost the user the reply. Each kind is logged once."""
        try:
            yield
        except (LeaseLost, Cancelled, OperationError):
            raise
        except BeeOSError as error:
            if may_pass(error) and not even_transient:
                raise
            known = self.services.failed_steps
            level = logging.DEBUG if (step, error.status) in known else logging.WARNING
            known.add((step, error.status))
            operation_log(self._id).log(level, "going on although %s failed: %s", step, error)
