"""One operation in this process: its handler, and the race to decide how it ends.

A worker runs the handler. A cancel or a deadline may decide first, from any thread; a control
thread then settles, and whatever the handler still does is ignored. The journal has the last
word, so two runs of one operation can never report different verdicts.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, Callable, Generator

from .. import chat, lease
from .._threads import Job
from ..delivery._intake import Ticket
from ..errors import BeeOSError, Cancelled, LeaseLost, OperationError, ReplyClosed, StateError
from ..journal import Entry
from ..wire import _assumed
from ..wire._assumed import Ending, Invocation
from ..wire._json import decode_batch, encode
from ..wire._methods import CANCEL, CLEAR
from ..wire._types import JsonObject
from ._call import Call, Prompt
from ._report import Report
from ._services import Handler, Services, operation_log

MAX_TRIES = 8


class Run:
    """`on_done(run, outcome)` is called once; with None if the delivery must come back."""

    def __init__(
        self,
        services: Services,
        ticket: Ticket,
        invocation: Invocation,
        entry: Entry | None,
        on_done: Callable[[Run, str | None], None],
    ) -> None:
        self.services, self.invocation = services, invocation
        self.tickets = [ticket]  # the first is ours to write under; the rest are duplicates
        self.report = Report(services, ticket, invocation, entry and entry.run, entry is not None)
        self.tries = entry.tries if entry else 0
        self.cancelled, self.done = threading.Event(), threading.Event()
        self.deadline: float | None = None  # on the steady clock
        self.job: Job | None = None
        ordered = invocation.method.startswith("session/") and invocation.method != CANCEL
        self.lane = invocation.conversation_id if ordered else None
        self.taken = self.in_handler = False
        self.unstarted = True  # its handler is still to run, here or at its next delivery
        self._id, self._on_done = invocation.operation_id, on_done
        self._log = operation_log(self._id)
        self._telling = threading.Lock()  # held while Cloud is told of a start or an end
        # Never released: whoever takes one first has decided, or has called `on_done`.
        self._decision, self._farewell = threading.Lock(), threading.Lock()

    @property
    def decided(self) -> bool:
        return self._decision.locked()

    def current(self) -> lease.Lease:
        """The lease for the handler's own writes."""
        held = self.tickets[0].current()
        if self.cancelled.is_set():
            raise Cancelled("the operation is cancelled")
        return held

    def work(self, handler: Handler | None) -> None:
        """A worker's job. It keeps the lane until Cloud knows the end, whoever tells it."""
        self.taken = True
        if handler:
            self._guarded(self._work, handler)
        self.done.wait()

    def end(self, response: JsonObject, *, recovering: bool = False) -> bool:
        """Decide the outcome without the handler. False if it is already decided."""
        if not self._decision.acquire(blocking=False):
            return False
        self.unstarted = False
        self._block_handler(_assumed.ending_for(response))
        self.services.control.submit(partial(self._guarded, self._settle, response, recovering))
        return True

    def fail(self, code: str, message: str) -> bool:
        return self.end(_assumed.failure(self._id, code, message))

    def let_go(self) -> None:
        """Leave the operation to its next delivery."""
        if self._decision.acquire(blocking=False):
            self._block_handler(_assumed.FAILED)
        self._leave(None)

    def _block_handler(self, ending: Ending) -> None:
        if self.report.reply:
            self.report.reply._seal(ending)
        self.services.chat._transport._interrupt(self.cancelled)

    def _work(self, handler: Handler) -> None:
        with self._telling:
            if self.decided:
                return
            self.tickets[0].current()
            try:
                response = self.report.check_earlier_work(handler.idempotent) or self.report.open()
            except OperationError as error:
                response = self._failure(error)
            if self.decided:
                return
            recovering = response is None and not self.services.journal.begin(
                self._id, self.invocation.method, self.report.run, again=handler.idempotent
            )
        self.unstarted = False
        if recovering:
            response = self.report.unknown()
        response = response or self._handle(handler)
        self.tickets[0].current()  # without its lease the handler may have been cut short
        if self._decision.acquire(blocking=False):
            self._settle(response, recovering)

    def _handle(self, handler: Handler) -> JsonObject:
        reply, clearing = self.report.reply, self.invocation.method == CLEAR
        try:
            self.current()
            if reply:
                return self._answer(handler, reply)
            if clearing:
                with self._telling:
                    self.current()
                    self.report.before_clear()
            with self._inside_handler():
                result = handler.function(Call(self))
            # Copied through JSON inside its envelope: what cannot be sent fails here, not later.
            envelope = decode_batch(encode({"payload": _assumed.success(result)}), exact=True)
            if clearing:
                with self._telling:
                    self.current()
                    self.report.after_clear()
            response: JsonObject = envelope["payload"]
            return response
        except OperationError as error:
            return self._failure(error)
        except BaseException as error:  # sys.exit() in a handler fails only its operation
            if not (self.cancelled.is_set() or isinstance(error, LeaseLost)):
                self._log.exception("the %s handler failed", self.invocation.method)
            return _assumed.failure(self._id, "RUNTIME_EXECUTION_FAILED", "the handler failed")

    def _answer(self, handler: Handler, reply: chat.Reply) -> JsonObject:
        ending, text = Ending("completed", "end_turn"), ""
        if reply.text:  # from an earlier run of this idempotent handler
            reply.set_body("")
        try:
            with self._inside_handler():
                result = handler.function(Prompt(self, reply))
                if isinstance(result, str):
                    text = result
                elif result is not None:
                    _stream(result, reply)
                elif not (reply._ending or reply._draft.body or reply._draft.parts):
                    self._log.warning("the reply is empty: the handler returned and wrote nothing")
        except ReplyClosed:
            if not (reply._ending or reply._ended):
                raise
            ending = _assumed.CANCELLED
        return _assumed.prompt_response(self._id, reply._seal(ending, text))

    @contextlib.contextmanager
    def _inside_handler(self) -> Any:
        self.in_handler, self.services.thread_lease.run = True, self
        try:
            self.current()
            yield
        finally:
            self.in_handler, self.services.thread_lease.run = False, None

    def _failure(self, error: OperationError) -> JsonObject:
        return _assumed.failure(self._id, str(error.code), str(error))

    def _settle(self, response: JsonObject, recovering: bool) -> None:
        journal, method = self.services.journal, self.invocation.method
        with self._telling:
            verdict: JsonObject = {"response": response}
            if self.report.reply:
                self.report.reply._seal(_assumed.ending_for(response))
                verdict["reply"] = self.report.reply._snapshot()
            standing = self._record(journal.finish, method, self.report.run, verdict) or verdict
            refusal = self.report.close(
                standing,
                recovering=recovering or standing is not verdict,
                last_try=self.tries + 1 >= MAX_TRIES,
            )
        outcome = standing["response"]["outcome"]
        if refusal:
            self._log.error("Cloud refused the final response; the journal keeps it: %s", refusal)
            self._record(journal.set_aside, method, "refused", str(refusal))
        else:
            self._log.debug("%s ended as %s", method, outcome)
            self._record(journal.settle)
        self._leave(outcome)

    def _record(self, write: Callable[..., Any], *args: Any) -> Any:
        """A failing disk stops new work, but Cloud still hears of what was done."""
        try:
            return write(self._id, *args)
        except StateError as error:
            if not self.done.is_set():
                self.services.fail(error)
            return None

    def _guarded(self, step: Callable[..., None], *args: Any) -> None:
        try:
            step(*args)
        except (LeaseLost, Cancelled):
            self.let_go()
        except StateError as error:
            self.services.fail(error)
            self.let_go()
        except Exception as error:
            method, trace = self.invocation.method, not isinstance(error, BeeOSError)
            throttled = getattr(error, "status", None) == 429  # Cloud's "later" is no failed try
            if throttled or self.tries + 1 < MAX_TRIES:
                self._log.warning("left for its next delivery: %s", error, exc_info=trace)
                if not throttled:
                    self._record(self.services.journal.count_try, method)
                self.let_go()
            elif not self.fail("RUNTIME_EXECUTION_FAILED", "the operation could not be started"):
                self._log.error(
                    "given up after %d tries; the journal keeps it: %s", MAX_TRIES, error
                )
                self._record(self.services.journal.set_aside, method, "abandoned", str(error))
                self._leave("abandoned")

    def _leave(self, outcome: str | None) -> None:
        if self._farewell.acquire(blocking=False):
            self._on_done(self, outcome)
            self.done.set()


def _stream(result: Any, reply: chat.Reply) -> None:
    if isinstance(result, (bytes, dict)) or not isinstance(result, Iterable):
        raise TypeError(
            f"a prompt handler returns str or yields pieces, not {type(result).__name__}"
        )
    with contextlib.closing(_pieces(result)) as pieces:
        for piece in pieces:
            if isinstance(piece, dict):
                reply.add_part(piece)  # type: ignore[arg-type]
            else:
                reply.write("" if piece is None else piece)


def _pieces(result: Any) -> Generator[Any, None, None]:
    """What a handler yields, and then the text that it returns."""
    try:
        last = yield from result
    finally:
        getattr(result, "close", lambda: None)()  # a stream's own clean-up runs now
    if isinstance(last, str):
        yield last
