"""Finding other agents' requests, and handing each to the dispatcher as if it were a delivery.

A request is only a row that the realtime socket brings. Cloud never brings it again, so this does
for requests what Cloud's queue does for prompts:

- One that is let go, because the lease was lost or its answer failed, is offered again.
- At a start, those that the journal holds unanswered are offered again.
- After a gap in the socket, each known channel is read from its marker onwards. That is a request
  before which none can have been missed.

The socket's thread only takes note of a row, and errands do the rest. Any thread may finish a
ticket. `_handing_over` is held from the journal's note until the dispatcher has the request.
`_lock` is taken inside it, guards the fields below it, and nothing is called under it.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from functools import partial
from typing import Callable, NamedTuple

from .. import chat
from .._net.caller import Pinned, Scope, is_temporary
from .._runtime.host import steady
from ..backoff import ONCE
from ..chat._client import Answerer
from ..delivery._intake import Ticket
from ..errors import BeeOSError, Cancelled, LeaseLost, ProtocolError, StateError
from ..lease._keeper import Keeper
from ..wire import _assumed, _turns
from ..wire._routes import REQUEST
from ..wire._types import Delivery, HistoryPage, Invocation, Message
from ._dispatch import Dispatcher
from ._report import RequestReport
from ._services import Handler, Services, log, operation_log
from ._stop import LOOKS_A_SECOND

MAX_HELD = 1_000
MAX_CHANNELS = 256  # those that are known are the ones that were used last
_TRY_EVERY = 2.0  # seconds
_MAX_REFUSALS = 3  # of one look at a channel
_PROMPT_COMES_WITHIN = 0.25  # seconds. A chat message is most often the row of a prompt.


class _Waiting(NamedTuple):
    request: Invocation
    heard_at: float  # on the socket, which would have brought its Stop since
    is_doubtful: bool  # it may still turn out to be a prompt's row


class _Marker(NamedTuple):
    request_id: str
    known_until: float  # no request that came before this moment was missed


class Requests:
    """With no `handler`, it takes none. `heard_since` is as for `Stops`."""

    def __init__(
        self,
        services: Services,
        keeper: Keeper,
        dispatcher: Dispatcher,
        handler: Handler | None,
        heard_since: Callable[[], float | None],
    ) -> None:
        self._services, self._keeper, self._dispatcher = services, keeper, dispatcher
        self._handler, self._closed = handler, services.closed
        self._chat = chat.Client(services.transport, Scope(keeper, self._closed, ONCE, True))
        self._heard_since = heard_since
        self._looked_since: float | None = None
        self._handing_over, self._lock = threading.Lock(), threading.Lock()
        self._waiting: dict[str, _Waiting] = {}  # for the dispatcher
        self._tickets: dict[str, Ticket] = {}  # of those that it has
        self._channels: dict[str, _Marker] = {}

    @property
    def are_on_their_way(self) -> bool:
        """Whether some are yet to reach the dispatcher."""
        return bool(self._waiting) or self._handing_over.locked()

    def recover(self) -> None:
        """Take up where the last process on this journal left off."""
        for entry in self._services.journal.requests(4 * MAX_CHANNELS) if self._handler else ():
            self._note_channel(entry.run["conversation_id"], entry.operation_id, -math.inf)
            if entry.state in ("received", "began", "finished"):
                self._hold(entry.run, -math.inf, is_new=False)

    def close(self) -> None:
        """Take no more. Those on their way are handed over, to get a failure or the next start."""
        with self._lock:
            self._closed.set()
            left = list(self._waiting.values())
        for waiting in left:
            with contextlib.suppress(LeaseLost):
                self._hand_over(waiting)

    def on_row(self, row: Message) -> None:
        if self._handler and _turns.is_request(row, self._services.settings.instance_id):
            self._hold(row, steady())

    def on_lease(self) -> None:
        with self._lock:
            tickets = list(self._tickets.values())
        for ticket in reversed(tickets):
            if ticket.lease != self._keeper.valid():
                ticket.lost.set()

    def on_socket_change(self) -> None:
        heard_since = self._heard_since()
        if heard_since not in (None, self._looked_since):  # so it is up, and may have missed some
            self._looked_since = heard_since
            with self._lock:
                channels = list(reversed(self._channels))
            for number, channel in enumerate(channels):
                self._plan_look(number / LOOKS_A_SECOND, channel)

    def _hold(self, row: Message, heard_at: float, *, is_new: bool = True) -> None:
        id, now = row["id"], self._services.http.clock.now()
        try:
            request = _assumed.request(row, now, self._services.settings.request_timeout)
        except ProtocolError as error:
            operation_log(id).error("the request is dropped: %s", error)
            return
        waiting = _Waiting(request, heard_at, is_new and _turns.may_be_a_prompt(row))
        with self._lock:
            if id in self._waiting or id in self._tickets or id in self._dispatcher.prompt_rows:
                return
            is_full = len(self._waiting) + len(self._tickets) >= MAX_HELD or self._closed.is_set()
            if not is_full:
                self._waiting[id] = waiting
        if is_full:
            operation_log(id).error("the request is dropped: no more are taken")
        else:
            self._plan_offer(_PROMPT_COMES_WITHIN if waiting.is_doubtful else 0, waiting)

    def _plan_offer(self, delay: float, waiting: _Waiting) -> None:
        """Only a doubtful one waits for Cloud, so the others share a lane, in order of arrival."""
        lane = "offer", waiting.is_doubtful and waiting.request["conversationId"]
        key = "offer of", waiting.request["operationId"]
        self._services.plan_errand(delay, key, lane, partial(self._offer, waiting))

    def _offer(self, waiting: _Waiting) -> None:
        request, id = waiting.request, waiting.request["operationId"]
        answerer = Answerer(self._chat, self._services.channels, _assumed.row_of(request))
        try:
            must_ask = waiting.is_doubtful and id not in self._dispatcher.prompt_rows
            if not must_ask or answerer.row_if_waiting():
                self._hand_over(waiting)
                return
        except Cancelled:
            return  # `close` sees to it
        except BeeOSError as error:
            # Even past its deadline it is owed a failure, but only a lease is waited for so long.
            has_time = self._services.http.clock.now() < request["deadline"]
            if isinstance(error, LeaseLost) or (is_temporary(error) and has_time):
                self._plan_offer(max(_TRY_EVERY, error.retry_after or 0), waiting)
                return
            operation_log(id).error("the request is dropped, as it cannot be read: %s", error)
        with self._lock:
            self._waiting.pop(id, None)

    def _hand_over(self, waiting: _Waiting) -> None:
        """Raises LeaseLost if it must wait on, by when the journal has it."""
        request, id = waiting.request, waiting.request["operationId"]
        with self._handing_over:
            if id not in self._waiting:
                return
            if id in self._dispatcher.prompt_rows:  # a delivery has shown what it is
                with self._lock:
                    self._waiting.pop(id, None)
                return
            try:
                self._services.journal.receive(id, REQUEST, _assumed.note_of(request))
            except StateError as error:
                self._services.fail(error)
            self._note_channel(request["conversationId"], id, waiting.heard_at)
            source = Pinned(self._keeper, self._keeper.current())
            item: Delivery = {"deliveryId": id, "redelivered": False, "idleMs": 0, "message": None}
            ticket = Ticket(item, source, partial(self._finish, request), waiting.heard_at)
            with self._lock:
                self._waiting.pop(id, None)
                self._tickets[id] = ticket
            if self._keeper.valid() != ticket.lease:  # lost before `on_lease` could see the ticket
                ticket.lost.set()
            self._dispatcher.dispatch(ticket, request, RequestReport, self._handler)

    def _finish(self, request: Invocation, ticket: Ticket, is_answered: bool) -> None:
        again = _Waiting(request, -math.inf, is_doubtful=False)
        with self._lock:
            del self._tickets[ticket.id]
            if not is_answered:
                self._waiting[ticket.id] = again
        if not is_answered:
            self._plan_offer(_TRY_EVERY, again)

    # The second look

    def _note_channel(self, channel: str, request_id: str, heard_at: float) -> None:
        """After a gap the marker stays where it is, until a look has moved it."""
        heard = _Marker(request_id, heard_at)
        with self._lock:
            marker, since = self._channels.pop(channel, heard), self._heard_since()
            has_missed_none = since is not None and since <= marker.known_until <= heard_at
            self._channels[channel] = heard if has_missed_none else marker
            if len(self._channels) > MAX_CHANNELS:
                del self._channels[next(iter(self._channels))]

    def _plan_look(self, delay: float, channel: str, refusals: int = 0) -> None:
        lane = "look", channel
        self._services.plan_errand(delay, lane, lane, partial(self._look, channel, refusals))

    def _look(self, channel: str, refusals: int) -> None:
        asked: dict[str, Message] = {}
        answered = set()

        def fetch(cursor: str | None) -> HistoryPage:
            page = self._chat.history_v2(channel, cursor=cursor, limit=100)
            for row in page["messages"]:
                if _turns.is_request(row, self._services.settings.instance_id):
                    asked[row["id"]] = {**row, "conversation_id": channel}
                elif row.get("type") in _turns.ANSWERS:
                    answered.add(str(row.get("reply_to")))
            return page

        marker = self._channels.get(channel)
        if marker is None:
            return
        known, began = marker.request_id, steady()
        try:
            self._services.channels.read(fetch, channel, known, 0, to_end=True)
        except BeeOSError as error:
            if not (is_temporary(error) or isinstance(error, (LeaseLost, Cancelled))):
                refusals += 1
            level = logging.DEBUG if refusals < _MAX_REFUSALS else logging.WARNING
            log.log(level, "channel %r cannot be read for missed requests: %s", channel, error)
            if refusals < _MAX_REFUSALS:
                a_round = len(self._channels) / LOOKS_A_SECOND
                self._plan_look(max(_TRY_EVERY, a_round, error.retry_after or 0), channel, refusals)
            return
        ids = sorted(asked, key=lambda id: int(asked[id].get("offset", 0)))
        for id in ids[ids.index(known) + 1 :] if known in asked else ids:
            if id not in answered:
                self._hold(asked[id], -math.inf)
        with self._lock:
            if channel in self._channels:
                self._channels[channel] = _Marker(ids[-1] if ids else known, began)
