"""Finding other agents' requests, and handing each to the dispatcher as if it were a delivery.

A request is only a row that the realtime socket brings. Cloud never brings it again, so this does
for requests what Cloud's queue does for prompts:

- One that is let go, because the lease was lost or its answer failed, is offered again.
- At a start, those that the journal holds unanswered are offered again.
- After a gap in the socket, each known channel is read from its last known request onwards.

The socket's thread only takes note of a row, and a reporter does the rest, one channel at a time.
Any thread may finish a ticket. The lock guards the fields below it, and nothing is called under it.
"""

from __future__ import annotations

import math
import threading
from functools import partial

from .. import chat
from .._net.caller import Pinned, Scope, is_temporary
from .._runtime.host import steady
from ..backoff import ONCE
from ..chat._client import Answerer
from ..delivery._intake import Ticket
from ..errors import BeeOSError, Cancelled, LeaseLost, ProtocolError
from ..lease._keeper import Keeper
from ..wire import _assumed, _turns
from ..wire._assumed import Invocation
from ..wire._types import Delivery, HistoryPage, Message
from ._dispatch import Dispatcher
from ._services import Handler, Services, log, operation_log
from ._stop import LOOKS_A_SECOND

MAX_HELD = 1_000
MAX_CHANNELS = 256  # those that are known are the ones that were used last
_TRY_EVERY = 2.0  # seconds
_PROMPT_COMES_WITHIN = 0.25  # seconds. A chat message is most often the row of a prompt.


class Requests:
    """With no `handler`, it takes none."""

    def __init__(
        self, services: Services, keeper: Keeper, dispatcher: Dispatcher, handler: Handler | None
    ) -> None:
        self._services, self._keeper, self._dispatcher = services, keeper, dispatcher
        self._handler, self._closed = handler, services.closed
        self._chat = chat.Client(services.transport, Scope(keeper, self._closed, ONCE, True))
        self._looked_since: float | None = None
        self._lock = threading.Lock()
        self._held: dict[str, Ticket | None] = {}  # until answered; None while it has no ticket
        self._channels: dict[str, str] = {}  # each with a request after which one may be missed

    @property
    def are_on_their_way(self) -> bool:
        """Whether some are yet to reach the dispatcher."""
        with self._lock:
            return None in self._held.values()

    def recover(self) -> None:
        """Take up where the last process on this journal left off."""
        for entry in self._services.journal.requests(4 * MAX_CHANNELS) if self._handler else ():
            self._note_channel(entry.run["conversation_id"], entry.operation_id)
            if entry.state in ("received", "began", "finished"):
                self._hold(entry.run, -math.inf)

    def on_row(self, row: Message) -> None:
        if self._handler and _turns.is_request(row, self._services.settings.instance_id):
            self._hold(row, steady())

    def on_lease(self) -> None:
        with self._lock:
            tickets = [ticket for ticket in self._held.values() if ticket]
        for ticket in reversed(tickets):
            if ticket.lease != self._keeper.valid():
                ticket.lost.set()

    def on_socket_change(self, heard_since: float | None) -> None:
        if heard_since not in (None, self._looked_since):  # so it is up, and may have missed some
            self._looked_since = heard_since
            with self._lock:
                channels = list(reversed(self._channels))
            for number, channel in enumerate(channels):
                self._plan_look(number / LOOKS_A_SECOND, channel)

    def _hold(self, row: Message, heard_at: float) -> None:
        services = self._services
        try:
            request = _assumed.request(
                row, services.http.clock.now(), services.settings.request_timeout
            )
        except ProtocolError as error:
            operation_log(row["id"]).error("the request is dropped: %s", error)
            return
        with self._lock:
            if row["id"] in self._held or row["id"] in self._dispatcher.prompt_rows:
                return
            has_room = len(self._held) < MAX_HELD and not self._closed.is_set()
            if has_room:
                self._held[row["id"]] = None
        if has_room:
            delay = _PROMPT_COMES_WITHIN if _turns.may_be_a_prompt(row) else 0
            self._plan_offer(delay, request, heard_at)
        else:
            operation_log(row["id"]).error("the request is dropped: no more are taken")

    def _plan_offer(self, delay: float, request: Invocation, heard_at: float) -> None:
        offer = partial(self._offer, request, heard_at)
        lane = "requests", request.conversation_id
        self._services.report_in(delay, ("offer", request.operation_id), lane, offer)

    def _offer(self, request: Invocation, heard_at: float) -> None:
        id, row = request.operation_id, request.row
        try:
            is_ours = not self._closed.is_set() and self._is_request(row)
            lease = self._keeper.current() if is_ours else None
        except BeeOSError as error:
            # Even past its deadline it is owed a failure, but only a lease is waited for so long.
            has_time = self._services.http.clock.now() < (request.deadline or 0)
            if isinstance(error, (LeaseLost, Cancelled)) or (is_temporary(error) and has_time):
                self._plan_offer(max(_TRY_EVERY, error.retry_after or 0), request, heard_at)
                return
            operation_log(id).error("the request is dropped, as it cannot be read: %s", error)
            lease = None
        if lease is None:
            self._forget(id)
            return
        delivery: Delivery = {"deliveryId": id, "redelivered": False, "idleMs": 0, "message": row}
        finish = partial(self._finish, request)
        ticket = Ticket(delivery, Pinned(self._keeper, lease), finish, heard_at)
        with self._lock:
            self._held[id] = ticket
        self._note_channel(str(request.conversation_id), id)
        if self._keeper.valid() != lease:  # lost before `on_lease` could see the ticket
            ticket.lost.set()
        self._dispatcher.dispatch(ticket, request, self._handler)

    def _is_request(self, row: Message) -> bool:
        """A row may look like a prompt's. A delivery that names it saves asking Cloud."""
        prompts = self._dispatcher.prompt_rows
        if not _turns.may_be_a_prompt(row):
            return True
        answerer = Answerer(self._chat, self._services.channels, row)
        is_waiting = row["id"] not in prompts and answerer.row_if_waiting() is not None
        return is_waiting and row["id"] not in prompts  # its delivery may have come meanwhile

    def _finish(self, request: Invocation, ticket: Ticket, is_answered: bool) -> None:
        if is_answered:
            self._forget(ticket.id)
        else:
            self._plan_offer(_TRY_EVERY, request, -math.inf)

    def _forget(self, id: str) -> None:
        with self._lock:
            self._held.pop(id, None)

    # The second look

    def _note_channel(self, channel: str, request_id: str) -> None:
        """Only a look moves a channel on, since one may be missed before the next is heard."""
        with self._lock:
            self._channels[channel] = self._channels.pop(channel, request_id)
            if len(self._channels) > MAX_CHANNELS:
                del self._channels[next(iter(self._channels))]

    def _plan_look(self, delay: float, channel: str) -> None:
        lane = "requests", channel
        self._services.report_in(delay, lane, lane, partial(self._look, channel))

    def _look(self, channel: str) -> None:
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

        known = self._channels.get(channel)
        if known is None:
            return
        try:
            self._services.channels.read(fetch, channel, known, 0, to_end=True)
        except BeeOSError as error:
            log.debug("channel %r cannot be read for missed requests: %s", channel, error)
            if is_temporary(error) or isinstance(error, LeaseLost):
                self._plan_look(max(_TRY_EVERY, error.retry_after or 0), channel)
            return
        ids = sorted(asked, key=lambda id: int(asked[id].get("offset", 0)))
        for id in ids[ids.index(known) + 1 :] if known in asked else ids:
            if id not in answered:
                self._hold(asked[id], -math.inf)
        with self._lock:
            if ids and channel in self._channels:
                self._channels[channel] = ids[-1]
