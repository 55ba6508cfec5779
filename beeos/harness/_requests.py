"""Other agents' requests as work: each runs on a worker, side by side, and is drained at a stop.

A request is only a row on the realtime socket. It has no delivery and is not journalled, so what
this process does not answer, nobody does.

The socket's thread and the timer add requests, workers and reporters end them, and the thread that
stops the harness cuts them short. The lock guards those that are held and the counts, and nothing
is called while it is held. Whoever takes a request out of those held gives its one answer.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, NamedTuple

from .. import chat
from .._net.caller import LeaseSource, Scope, bound_to_handler
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.scheduler import Slot
from .._runtime.threads import WatchedEvent
from ..backoff import PERSISTENT
from ..errors import ApiError, BeeOSError, Cancelled, OperationError
from ..lease._keeper import Keeper
from ..wire import _assumed, _turns
from ..wire._answers import Lease
from ..wire._routes import REQUEST
from ..wire._types import CancelReason, Message
from ._services import Services, Timeline, operation_log

MAX_HELD = 1_000
_PROMPT_COMES_WITHIN = 0.25  # seconds. A chat message is most often the row of a prompt.
_LEASE_COMES_WITHIN = 30.0


@dataclass(eq=False)
class _Held:
    row: Message
    slot: Slot
    timeline: Timeline
    cancelled: WatchedEvent = field(default_factory=WatchedEvent)
    request: chat.Request | None = None  # while its handler runs


class _NextLease:
    """No other process would take a request up, so it goes on under the next lease."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def current(self) -> Lease:
        return self._keeper.wait(_LEASE_COMES_WITHIN)


class _Cancellable(NamedTuple):
    leases: LeaseSource
    cancelled: WatchedEvent

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled("the request is cancelled")

    def current(self) -> Lease:
        self.check()
        return self.leases.current()


class Requests:
    def __init__(self, services: Services, keeper: Keeper, function: Callable[[Any], Any]) -> None:
        self._services, self._function = services, function
        self._workers, self._scheduler = services.workers, services.workers.scheduler
        self._leases: LeaseSource = _NextLease(keeper)
        self._instance_id = keeper.registrar.instance_id
        self._stopped = WatchedEvent()  # ends the retries of the last failures
        self._lock = threading.Lock()
        self._held: dict[str, _Held] = {}
        self._answering: set[_Held] = set()
        self._prompts: deque[str] = deque(maxlen=256)  # the rows of those delivered last
        self._is_closed = False
        self.outcomes: Counter[str] = Counter()

    @property
    def unfinished(self) -> int:
        return len(self._held) + len(self._answering)

    @property
    def running(self) -> int:
        return sum(held.request is not None for held in self._held.copy().values())

    def held(self) -> list[tuple[Timeline, str, threading.Thread | None]]:
        """Each with its phase and its worker."""
        with self._lock:
            waiting, answering = list(self._held.values()), list(self._answering)
        phases = [(each, "running" if each.request else "waiting") for each in waiting]
        phases += [(each, "reporting") for each in answering]
        return [(each.timeline, phase, each.slot.worker) for each, phase in phases]

    def on_row(self, row: Message) -> bool:
        """On the socket's thread. The row is left for the listeners too."""
        if target := _assumed.chat_cancel_target(row):
            self._cut_short(target, "user", "the request was cancelled")
        elif row.get("type") in _turns.REQUESTS and row.get("sender") != self._instance_id:
            self._add(row)
        return False

    def on_prompt(self, row_id: str) -> None:
        """A delivery shows that this row is a prompt's, which saves asking Cloud."""
        with self._lock:
            self._prompts.append(row_id)
        self._drop(row_id)

    def cut_all_short(self) -> None:
        with self._lock:
            self._is_closed, ids = True, list(self._held)
        for id in ids:
            operation_log(id).warning("cut short by the stop")
            self._cut_short(id, "shutdown", "the agent has stopped")

    def close(self) -> None:
        """End the retries of answers that Cloud still has not taken."""
        self._stopped.set()
        for held in self._answering.copy():
            held.cancelled.set()

    def _add(self, row: Message) -> None:
        timeline = Timeline(row["id"], REQUEST, _turns.conversation_of(row))
        held = _Held(row, self._scheduler.enter(("request", row["id"]), row["id"]), timeline)
        with self._lock:
            is_a_prompt = row["id"] in self._prompts
            has_room = not self._is_closed and len(self._held) < MAX_HELD
            is_taken = (
                has_room and not is_a_prompt and self._held.setdefault(row["id"], held) is held
            )
        if not is_taken:
            if not has_room:
                operation_log(row["id"]).error("the request is dropped: no more are taken")
            self._scheduler.leave(held.slot)
            return
        start = partial(self._scheduler.run, held.slot, partial(self._work, held))
        if _turns.may_be_a_prompt(row):
            self._scheduler.set_timer(
                ("request", row["id"]), steady() + _PROMPT_COMES_WITHIN, start
            )
        else:
            start()

    def _work(self, held: _Held) -> None:
        log = operation_log(held.row["id"])
        try:
            with self._workers.waiting_for_cloud(held.slot):
                request = self._chat(held.cancelled).request(held.row)
        except Exception as error:
            if not held.cancelled.is_set():
                log.error("it cannot be told whether this is a request to answer: %s", error)
            request = None
        if request is None:
            self._drop(held.row["id"])
        elif self._scheduler.is_aside(held.slot):
            self._scheduler.run(held.slot, partial(self._handle, held, request))
        else:
            self._handle(held, request)

    def _handle(self, held: _Held, request: chat.Request) -> None:
        log, text, failure = operation_log(request.id), "", None
        if held.cancelled.is_set():
            return
        held.request, held.timeline.began_at = request, steady()
        try:
            text = self._call(held, request)
        except OperationError as error:
            failure = str(error)
        except BaseException as error:  # sys.exit() in a handler fails only its request
            if not (held.cancelled.is_set() and isinstance(error, Cancelled)):
                log.exception("the request handler failed")
            failure = "the handler failed"  # its own words may hold secrets
        held.request = None
        if self._claim(request.id):
            with self._workers.waiting_for_cloud(held.slot):
                self._answer(held, partial(_send_answer, request, text, failure))

    def _call(self, held: _Held, request: chat.Request) -> str:
        pieces: list[str] = []
        invoker, cancellable = self._services.invoker, _Cancellable(self._leases, held.cancelled)

        def gather(piece: Any) -> None:
            cancellable.check()
            if not isinstance(piece, (dict, type(None))):  # an answer has no typed parts
                pieces.append(piece)

        http = core_of(self._services.transport)
        step_aside = partial(self._scheduler.step_aside, held.slot)
        bound = bound_to_handler(http, self._leases, cancellable, step_aside)
        with bound, invoker.wrapped(request, cancellable.check):
            gather(invoker.stream(self._function, request, held.cancelled, gather))
        return "".join(pieces)

    def _cut_short(self, id: str, reason: CancelReason, failure: str) -> None:
        held = self._claim(id)
        if held:
            if request := held.request:
                request.cancel_reason = reason
            self._let_go(held)
            send = partial(self._send_failure, held.row, failure)
            self._workers.report(held.slot.lane, partial(self._answer, held, send))

    def _claim(self, id: str) -> _Held | None:
        with self._lock:
            held = self._held.pop(id, None)
            if held:
                self._answering.add(held)
            return held

    def _send_failure(self, row: Message, failure: str) -> str:
        request = self._chat(self._stopped).request(row)  # the handler's own refuses to work by now
        if request:
            request.fail(failure)
        return "cancelled"

    def _answer(self, held: _Held, send: Callable[[], str]) -> None:
        """`send()` gives the outcome."""
        outcome = "abandoned"
        try:
            outcome = send()
        except BeeOSError as error:
            operation_log(held.row["id"]).error("the request is left unanswered: %s", error)
        finally:
            self._scheduler.leave(held.slot)
            with self._lock:
                self._answering.remove(held)
                self.outcomes[outcome] += 1
            self._services.timings.record(held.timeline, outcome)

    def _drop(self, id: str) -> None:
        """The row has turned out to be no request that is ours to answer."""
        with self._lock:
            held = self._held.pop(id, None)
        if held:
            self._let_go(held)

    def _let_go(self, held: _Held) -> None:
        held.cancelled.set()
        self._scheduler.clear_timer(("request", held.row["id"]))
        self._scheduler.leave(held.slot)

    def _chat(self, stop: WatchedEvent) -> chat.Client:
        scope = Scope(self._leases, stop, PERSISTENT, detect_proxies=True)
        return chat.Client(self._services.transport, scope)


def _send_answer(request: chat.Request, text: str, failure: str | None) -> str:
    """Gives the outcome. Nothing is sent if the handler has answered by itself."""
    if failure is None:
        try:
            request.answer(text)
        except ApiError as error:
            if error.status != 413:
                raise
            failure = "the answer is larger than Cloud accepts"
            operation_log(request.id).error(failure)
    if failure is not None:
        request.fail(failure)
    return "failed" if failure is not None or request.has_failed else "succeeded"
