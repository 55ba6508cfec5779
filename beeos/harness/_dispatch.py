"""Deciding, on the reader, what becomes of each delivery. No user code runs here."""

from __future__ import annotations

import math
from collections import OrderedDict
from typing import Callable, Mapping

from .._net.clock import steady
from ..delivery._intake import Ticket
from ..errors import GrantError, OperationError, ProtocolError, StateError
from ..journal import Entry
from ..wire import _assumed
from ..wire._assumed import Invocation
from ..wire._methods import CANCEL
from ..wire._redact import redact
from ..wire._types import Message
from ._roster import Roster
from ._run import MAX_TRIES, Run
from ._services import Handler, Services, log, operation_log

_EARLY_CANCELS = 1_024


class Dispatcher:
    def __init__(
        self,
        services: Services,
        roster: Roster,
        handlers: Mapping[str, Handler],
        check_grant: Callable[[Ticket], None],
    ) -> None:
        self._services, self._roster = services, roster
        self._handlers, self._check_grant = handlers, check_grant
        # A cancel can outrun its prompt: over the realtime socket, or past a redelivery.
        self._cancelled: OrderedDict[tuple[str | None, str], None] = OrderedDict()

    def receive(self, ticket: Ticket) -> None:
        try:
            try:
                invocation = _assumed.invocation(ticket.delivery["message"])
            except ProtocolError as error:
                self._set_aside(ticket, error)
                return
            if self._roster.attach(invocation.operation_id, ticket):
                return
            entry = self._services.journal.find(invocation.operation_id)
            if entry and entry.state == "settled":
                ticket.ack()
            else:
                self._dispatch(ticket, invocation, entry)
        except StateError as error:
            self._services.fail(error)
            ticket.release()

    def intercept(self, message: Message) -> bool:
        """Act on a realtime message if it is a cancel."""
        if message.get("type") != "chat_cancel":
            return False
        target = _assumed.chat_cancel_target(message)
        if target:
            self._cancel(None, target)
        return True

    def _cancel(self, conversation_id: str | None, target: str | None) -> bool:
        """Cancel the prompt that `target` names, or else the conversation's running one."""
        if target:
            self._cancelled[conversation_id, target] = None
            if len(self._cancelled) > _EARLY_CANCELS:
                self._cancelled.popitem(last=False)
        for run in self._roster.runs():
            prompt = run.invocation
            here = prompt.reply_id and conversation_id in (None, prompt.conversation_id)
            if here and (not target or target in _assumed.prompt_ids(prompt)):
                return _stop(run)
        return False

    def _dispatch(self, ticket: Ticket, invocation: Invocation, entry: Entry | None) -> None:
        handler = self._handlers.get(invocation.method)
        run = Run(self._services, ticket, invocation, entry, self._roster.remove)
        began = entry is not None and entry.state != "received"
        may_repeat = handler and handler.idempotent and run.tries + 1 < MAX_TRIES
        if entry and began and not (entry.state == "began" and may_repeat):
            self._roster.add(run, None)
            run.end(run.report.unknown(), recovering=True)  # a verdict in the journal beats this
            return
        try:
            self._admit(run, handler)
        except OperationError as error:
            operation_log(invocation.operation_id).warning("%s: %s", error.code, error)
            self._roster.add(run, None)
            run.fail(str(error.code), str(error))
            return
        except GrantError as error:
            operation_log(invocation.operation_id).warning(
                "left until its grant can be checked: %s", error
            )
            self._roster.add(run, None)
            run.let_go()
            return
        if invocation.method == CANCEL:
            found = self._cancel(
                invocation.conversation_id, _assumed.cancel_target(invocation.params)
            )
            self._roster.add(run, handler)
            if handler is None:
                run.end(_assumed.success({"cancelled": found}))
        elif self._cancelled_early(invocation):
            self._roster.add(run, None)
            _stop(run)
        else:
            self._roster.add(run, handler)
            if self._cancelled_early(invocation):  # a realtime cancel came in between
                _stop(run)

    def _admit(self, run: Run, handler: Handler | None) -> None:
        """Raises OperationError to refuse, and GrantError to leave the delivery for later."""
        invocation = run.invocation
        if invocation.method and handler is None and invocation.method != CANCEL:
            raise OperationError(
                "METHOD_NOT_SUPPORTED", f"no handler for {invocation.method[:80]!r}"
            )
        if invocation.fault:
            raise invocation.fault
        if invocation.deadline is not None:
            run.deadline = self._services.clock.to_steady(invocation.deadline)
        if (run.deadline or math.inf) <= steady():
            raise OperationError(
                "COMMAND_EXPIRED", "the deadline passed before the operation began"
            )
        try:
            self._check_grant(run.tickets[0])
        except GrantError as error:
            if error.transient:
                raise
            raise OperationError("INVALID_EXECUTION_GRANT", f"bad grant: {error}") from None

    def _cancelled_early(self, prompt: Invocation) -> bool:
        if not (self._cancelled and prompt.reply_id):
            return False
        names = [name for name in _assumed.prompt_ids(prompt) if isinstance(name, str)]
        places = (prompt.conversation_id, None)
        return any((place, name) in self._cancelled for place in places for name in names)

    def _set_aside(self, ticket: Ticket, error: ProtocolError) -> None:
        log.error("delivery %r cannot be answered; the journal keeps it: %s", ticket.id, error)
        note = f"{error}: {redact(ticket.delivery['message'])!r}"
        self._services.journal.set_aside(f"delivery:{ticket.id}", "", "abandoned", note)
        self._roster.count("abandoned")
        ticket.ack()


def _stop(run: Run) -> bool:
    return run.fail("OPERATION_CANCELLED", "the prompt was cancelled")
