"""One operation's link to Cloud: its clients, and how patiently their calls are tried.

Every call is bound to the delivery's ticket, so all of them stop with its lease. Nothing here
changes once it is made, and any thread may use it.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import Callable, Iterator, TypeVar

from .. import chat, delivery
from .._net.caller import ForeignAnswer, is_temporary
from .._net.scope import ONCE, Scope, persistent_for
from .._runtime.face import core_of
from ..chat._row import read_row
from ..delivery._intake import Ticket
from ..errors import ApiError, BeeOSError, Cancelled, LeaseLost, OperationError
from ..wire import _assumed
from ..wire._assumed import Invocation
from ._services import Services, operation_log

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
