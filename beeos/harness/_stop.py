"""Finding the prompt that a cancel means, even one that has not been delivered yet.

A cancel can outrun its prompt, over the realtime socket or past a redelivery, so the newest are
remembered. The reader, the realtime socket and background threads come here. The lock guards
what is remembered, and nothing else is called while it is held.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict
from functools import partial
from typing import Callable

from .._runtime.host import steady
from ..errors import Cancelled, LeaseLost
from ..wire import _assumed
from ..wire._types import HistoryPage, Message
from ._operation import UNDECIDED, Operation
from ._roster import Roster
from ._services import Services

_REMEMBERED = 1_024


class Cancels:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._lock = threading.Lock()
        # When each came, by its conversation (None for any) and the message that it names.
        self._remembered: OrderedDict[tuple[str | None, str], float] = OrderedDict()
        self.remembered_since = steady()  # none that came later has been forgotten

    def cancel(self, conversation_id: str | None, target: str | None) -> bool:
        """Cancel the prompt that `target` names, or else the conversation's running one."""
        if target:
            with self._lock:
                self._remembered[conversation_id, target] = steady()
                if len(self._remembered) > _REMEMBERED:
                    _, came_at = self._remembered.popitem(last=False)
                    self.remembered_since = max(self.remembered_since, came_at)
        return self.cancel_held(conversation_id, target)

    def cancel_held(self, conversation_id: str | None, target: str | None) -> bool:
        """As `cancel`, but it is not remembered for a prompt that comes later."""
        for operation in self._roster.operations():
            prompt = operation.invocation
            if not prompt.reply_id or conversation_id not in _conversations(operation):
                continue
            if not target or target in _assumed.prompt_ids(prompt):
                return _stop(operation)
        return False

    def apply_to(self, operation: Operation) -> None:
        """Cancel a prompt that has just come, if its cancel came first."""
        if not (self._remembered and operation.invocation.reply_id):
            return
        ids = [each for each in _assumed.prompt_ids(operation.invocation) if isinstance(each, str)]
        names = [(place, each) for place in _conversations(operation) for each in ids]
        with self._lock:
            is_cancelled = any(name in self._remembered for name in names)
        if is_cancelled:
            _stop(operation)


def _conversations(operation: Operation) -> list[str | None]:
    """The ways in which a cancel may name this prompt's conversation."""
    return [None, *_assumed.conversation_names(operation.invocation)]


def _stop(operation: Operation) -> bool:
    return operation.fail("OPERATION_CANCELLED", "the prompt was cancelled")


# Finding the Stops that the realtime socket may have missed.
#
# A Stop is a `chat_cancel` row in its conversation. The socket only brings the news quickly, and it
# loses what comes while it is down. So for each prompt we keep a moment up to which no Stop can
# have gone unnoticed. While the socket has heard everything since that moment, the prompt is
# covered and costs no request. Such a moment comes from one of three things:
#
# - Cloud's queue was empty then and no delivery is on its way back to it, so the prompt came later.
# - The socket brought the prompt's own row then, and a Stop comes after that.
# - The conversation's rows were read from then on.
#
# For a prompt that is not covered, the rows are read just before its handler. They are also read
# every two seconds until it is covered or decided, and at once when the socket is back.
#
# Workers, reporters, the reader, the timer and the socket's thread come here. The lock guards the
# fields below it, and only the scheduler's is taken inside it.


LOOK_EVERY = 2.0  # seconds
_LOOKS_A_SECOND = 50  # for all conversations together, so that a crowd is looked at less often
_PAUSES_BEFORE_A_REFUSAL_COUNTS = (0, 0.1, 0.4)  # a prompt runs unchecked only after three
_REMEMBERED_ROWS = 2_048
_STEP = "looking for a Stop"


class MissedStops:
    """`heard_since()` says since when the socket has missed nothing; None while it is down."""

    def __init__(
        self,
        services: Services,
        roster: Roster,
        cancels: Cancels,
        heard_since: Callable[[], float | None],
    ) -> None:
        self._services, self._roster, self._cancels = services, roster, cancels
        self._heard_since = heard_since
        self.is_refused = False  # Cloud would not show the rows when they were last needed
        self._lock = threading.Lock()
        self._heard_rows: OrderedDict[str, float] = OrderedDict()  # when each prompt's row came
        self._looking: set[str] = set()  # conversations that a reporter is reading
        self._round_at = math.inf

    def on_row(self, row: Message) -> None:
        if row.get("type") == "chat_message":
            with self._lock:
                self._heard_rows[row["id"]] = steady()
                if len(self._heard_rows) > _REMEMBERED_ROWS:
                    self._heard_rows.popitem(last=False)

    def on_socket_change(self) -> None:
        """A socket that has just dropped is given time to come back and replay."""
        self._plan_round(LOOK_EVERY if self._heard_since() is None else 0)

    def on_arrival(self, operation: Operation) -> None:
        if not self._is_covered(operation):
            self._plan_round(LOOK_EVERY)

    def look(self, operation: Operation, stop: threading.Event) -> None:
        """Cancel a prompt if its Stop was missed. Raises if Cloud stays out of reach."""
        if self._is_covered(operation):
            return
        link, read = operation.link, partial(self._read_rows, operation)
        for pause in _PAUSES_BEFORE_A_REFUSAL_COUNTS:
            if stop.wait(pause):
                return
            with link.optional(_STEP):
                link.persist_unless_missing(_STEP, read, stop)
                return
        self.is_refused = True

    def _is_covered(self, operation: Operation) -> bool:
        if not operation.invocation.reply_id or operation.phase not in UNDECIDED:
            return True  # there is nothing to stop
        heard_since = self._heard_since()
        if heard_since is None:
            return False
        row_came_at = self._heard_rows.get(operation.invocation.row_id, -math.inf)
        known_until = max(operation.stops_known_until, row_came_at)
        return known_until >= max(heard_since, self._cancels.remembered_since)

    def _read_rows(self, operation: Operation) -> None:
        """Read from a prompt's row to the end, which may cover its neighbours too."""
        conversation_id, began = str(operation.invocation.conversation_id), steady()
        neighbours = {
            each.invocation.row_id: each
            for each in self._roster.operations()
            if each.invocation.reply_id and each.invocation.conversation_id == conversation_id
        }
        read = {operation}

        def fetch(cursor: str | None) -> HistoryPage:
            page = operation.link.chat.history(conversation_id, cursor=cursor, limit=100)
            for row in page["messages"]:
                if row["id"] in neighbours:
                    read.add(neighbours[row["id"]])
                elif target := _assumed.chat_cancel_target(row):
                    self._cancels.cancel_held(conversation_id, target)
            return page

        self._services.history.read_to_the_end(fetch, conversation_id, operation.invocation.row_id)
        self.is_refused = False
        for each in read:
            each.stops_known_until = max(each.stops_known_until, began)

    # Rounds, for as long as any prompt is not covered

    def _plan_round(self, delay: float) -> None:
        with self._lock:
            if steady() + delay < self._round_at:
                self._round_at = steady() + delay
                self._services.workers.scheduler.set_timer(self, self._round_at, self._round)

    def _round(self) -> None:
        with self._lock:
            self._round_at = math.inf
        oldest: dict[str, Operation] = {}
        for operation in self._roster.operations():
            if not self._is_covered(operation):
                oldest.setdefault(str(operation.invocation.conversation_id), operation)
        if oldest:
            self._plan_round(max(LOOK_EVERY, len(oldest) / _LOOKS_A_SECOND))
        with self._lock:
            due = [each for each in oldest if each not in self._looking]
            self._looking.update(due)
        workers = self._services.workers
        for number, conversation_id in enumerate(due):
            lane = _STEP, conversation_id
            look = partial(self._look_in_round, conversation_id, oldest[conversation_id])
            moment = steady() + number / _LOOKS_A_SECOND
            workers.scheduler.set_timer(lane, moment, partial(workers.report, lane, look))

    def _look_in_round(self, conversation_id: str, operation: Operation) -> None:
        """One try, since the next round is another."""
        optional = operation.link.optional(_STEP, even_temporary=True)
        try:
            with contextlib.suppress(LeaseLost, Cancelled), optional:
                if not self._is_covered(operation):
                    self._read_rows(operation)
        finally:
            with self._lock:
                self._looking.remove(conversation_id)
