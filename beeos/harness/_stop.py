"""How a prompt or a request is stopped, however the news of its Stop travels.

A Stop comes on the realtime socket as a `chat_cancel` row, or as a `session/cancel` delivery.
Either can outrun the work that it names, so the newest are remembered.

The row is also stored in its conversation. The socket only brings it quickly, and loses what comes
while it is down. So for each prompt we keep a moment up to which no Stop can have gone unnoticed.
While the socket has heard everything since that moment, the prompt is covered and costs no request.
Such a moment comes from one of three things:

- Cloud's queue was empty then and no delivery is on its way back to it, so the prompt came later.
- The socket brought the prompt's own row then, and a Stop comes after that.
- The conversation's rows were read from then on.

A request is watched in the same way. For work that is not covered, the rows are read just before
its handler. They are also read every two seconds until it is covered or decided, and at once when
the socket is back.

Workers, errands, the reader, the timer and the socket's thread come here. The lock guards the
fields below it, and only the timers' is taken inside it.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict
from functools import partial
from typing import Callable, Protocol

from .._runtime.host import steady
from ..errors import Cancelled, LeaseLost
from ..wire import _assumed
from ..wire._types import HistoryPage, Message
from ._report import Report
from ._services import Services

LOOK_EVERY = 2.0  # seconds
LOOKS_A_SECOND = 50  # for all conversations together, so that a crowd is looked at less often
_PAUSES_BEFORE_A_REFUSAL_COUNTS = (0, 0.1, 0.4)  # a prompt runs unchecked only after three
_REMEMBERED_STOPS, _REMEMBERED_ROWS = 1_024, 2_048
_STEP = "looking for a Stop"


class Stoppable(Protocol):
    report: Report

    @property
    def is_undecided(self) -> bool: ...

    def fail(self, code: str, message: str) -> bool: ...


class Stops:
    """`heard_since()` says since when the socket has missed nothing; None while it is down."""

    def __init__(self, services: Services, heard_since: Callable[[], float | None]) -> None:
        self._services, self._heard_since = services, heard_since
        self.is_refused = False  # Cloud would not show the rows when they were last needed
        self._lock = threading.Lock()
        # In order of arrival, each with the moment up to which none of its Stops went unnoticed.
        self._watched: dict[Stoppable, float] = {}
        # When each Stop came, by its conversation (None for any) and the message that it names.
        self._remembered: OrderedDict[tuple[str | None, str], float] = OrderedDict()
        self._remembered_since = steady()  # none that came later has been forgotten
        self._heard_rows: OrderedDict[str, float] = OrderedDict()  # when each prompt's row came
        self._looking: set[str] = set()  # conversations that an errand is reading
        self._round_at = math.inf

    def watch(self, work: Stoppable) -> None:
        """Until `forget`. It is cancelled now if its Stop came first."""
        report = work.report
        if not (report.reply or report.is_request):
            return
        with self._lock:
            if work.is_undecided:
                self._watched[work] = (
                    -math.inf if report.seen_before else report.ticket.queued_after
                )
            is_stopped = any(name in self._remembered for name in report.cancel_names)
        if is_stopped:
            _stop(work)
        elif not self._is_covered(work):
            self._plan_round(LOOK_EVERY)

    def forget(self, work: Stoppable) -> None:
        with self._lock:
            self._watched.pop(work, None)

    # Stops that are heard

    def cancel(self, conversation_id: str | None, target: str | None) -> bool:
        """Cancel the work that `target` names, or else the conversation's running prompt."""
        if target:
            with self._lock:
                self._remembered[conversation_id, target] = steady()
                if len(self._remembered) > _REMEMBERED_STOPS:
                    _, came_at = self._remembered.popitem(last=False)
                    self._remembered_since = max(self._remembered_since, came_at)
        return self._cancel_watched(conversation_id, target)

    def on_row(self, row: Message) -> bool:
        """On the socket's thread. True for a Stop, which no listener is shown."""
        if target := _assumed.chat_cancel_target(row):
            self.cancel(None, target)
        elif row.get("type") == "chat_message":
            with self._lock:
                self._heard_rows[row["id"]] = steady()
                if len(self._heard_rows) > _REMEMBERED_ROWS:
                    self._heard_rows.popitem(last=False)
        return row.get("type") == "chat_cancel"

    def _cancel_watched(self, conversation_id: str | None, target: str | None) -> bool:
        for work in self._all():
            if (conversation_id, target or None) in work.report.cancel_names:
                return _stop(work)
        return False

    # Stops that may have been missed

    def look(self, work: Stoppable, stop: threading.Event) -> None:
        """Cancel the work if its Stop was missed. Raises if Cloud stays out of reach."""
        if self._is_covered(work):
            return
        for pause in _PAUSES_BEFORE_A_REFUSAL_COUNTS:
            if stop.wait(pause):
                return
            with work.report.optional(_STEP):
                work.report.persist_unless_missing(_STEP, partial(self._read_rows, work), stop)
                return
        self.is_refused = True

    def on_socket_change(self) -> None:
        """A socket that has just dropped is given time to come back and replay."""
        self._plan_round(LOOK_EVERY if self._heard_since() is None else 0)

    def _is_covered(self, work: Stoppable) -> bool:
        known_until, heard_since = self._watched.get(work), self._heard_since()
        if known_until is None or not work.is_undecided:
            return True  # there is nothing to stop
        if heard_since is None:
            return False
        row_came_at = self._heard_rows.get(work.report.row_id, -math.inf)
        return max(known_until, row_came_at) >= max(heard_since, self._remembered_since)

    def _read_rows(self, work: Stoppable) -> None:
        """Read from a prompt's row to the end, which may cover its neighbours too."""
        report, began, read = work.report, steady(), {work}
        conversation_id = _conversation_of(work)
        neighbours = {
            each.report.row_id: each
            for each in self._all()
            if _conversation_of(each) == conversation_id
        }

        def fetch(cursor: str | None) -> HistoryPage:
            page = report.page(cursor)
            for row in page["messages"]:
                if row["id"] in neighbours:
                    read.add(neighbours[row["id"]])
                elif target := _assumed.chat_cancel_target(row):
                    self._cancel_watched(conversation_id, target)
            return page

        services = self._services
        history = services.channels if report.is_request else services.conversations
        history.read(fetch, conversation_id, report.row_id, 0, to_end=True)
        self.is_refused = False
        with self._lock:
            for each in read & self._watched.keys():
                self._watched[each] = max(self._watched[each], began)

    def _plan_round(self, delay: float) -> None:
        with self._lock:
            if steady() + delay < self._round_at:
                self._round_at = steady() + delay
                self._services.timers.set(self, self._round_at, self._round)

    def _round(self) -> None:
        """There are rounds for as long as anything is not covered."""
        with self._lock:
            self._round_at = math.inf
        oldest: dict[str, Stoppable] = {}
        for work in self._all():
            if not self._is_covered(work):
                oldest.setdefault(_conversation_of(work), work)
        if oldest:
            self._plan_round(max(LOOK_EVERY, len(oldest) / LOOKS_A_SECOND))
        with self._lock:
            due = [each for each in oldest if each not in self._looking]
            self._looking.update(due)
        for number, conversation_id in enumerate(due):
            lane, look = (_STEP, conversation_id), partial(self._look_once, oldest[conversation_id])
            self._services.plan_errand(number / LOOKS_A_SECOND, lane, lane, look)

    def _look_once(self, work: Stoppable) -> None:
        """The next round is another try."""
        optional = work.report.optional(_STEP, even_temporary=True)
        try:
            with contextlib.suppress(LeaseLost, Cancelled), optional:
                if not self._is_covered(work):
                    self._read_rows(work)
        finally:
            with self._lock:
                self._looking.remove(_conversation_of(work))

    def _all(self) -> list[Stoppable]:
        with self._lock:
            return list(self._watched)


def _conversation_of(work: Stoppable) -> str:
    return str(work.report.conversation_id)


def _stop(work: Stoppable) -> bool:
    kind = "request" if work.report.is_request else "prompt"
    return work.fail("OPERATION_CANCELLED", f"the {kind} was cancelled")
