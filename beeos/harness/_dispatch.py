"""Deciding what becomes of each delivery. It runs on the reader, so it never waits."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from functools import partial
from typing import Callable, Mapping

from .. import chat
from .._face import core_of
from .._net.scope import PERSISTENT, Scope
from .._threads import call_each
from ..delivery._intake import Ticket
from ..errors import BeeOSError, GrantError, OperationError, ProtocolError, StateError
from ..grants import Verifier
from ..wire import _assumed
from ..wire._assumed import Invocation
from ..wire._jwt import key_id
from ..wire._methods import CANCEL
from ..wire._redact import redact
from ..wire._types import Message
from ._call import Call
from ._operation import Operation
from ._roster import Roster
from ._services import Handler, Services, log, operation_log
from ._state import Event

_EARLY_CANCELS = 1_024


class Dispatcher:
    """`grants` is the setting: "verify", "require" or "off"."""

    def __init__(
        self, services: Services, roster: Roster, handlers: Mapping[str, Handler], grants: str
    ) -> None:
        self._services, self._roster, self._handlers = services, roster, handlers
        self._grants = grants
        self._verifier = Verifier(services.transport, strict=grants == "require")
        self._lock = threading.Lock()  # guards the queue
        self._awaiting_keys: deque[tuple[str, Callable[[], None]]] = deque()  # each with its kid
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
        except StateError as error:
            self._services.fail(error)
            ticket.release()
            return
        if entry and entry.state == "settled":
            ticket.ack()
            return
        operation = self._roster.add(ticket, invocation, entry)
        handler = self._handlers.get(invocation.method)
        may_repeat = handler and handler.idempotent and not operation.last_try
        if entry and entry.state != "received" and not (entry.state == "began" and may_repeat):
            # A verdict in the journal beats this one.
            operation.interrupt(_assumed.unknown(operation.id), recovering=True)
        elif refusal := self._refusal(invocation, handler):
            _refuse(operation, refusal)
        else:
            self._route_by_grant(operation, handler)

    def intercept(self, message: Message) -> bool:
        """Act on a realtime message if it is a cancel."""
        if message.get("type") != "chat_cancel":
            return False
        target = _assumed.chat_cancel_target(message)
        if target:
            self._cancel(None, target)
        return True

    def _refusal(self, invocation: Invocation, handler: Handler | None) -> OperationError | None:
        method, deadline = invocation.method, invocation.deadline
        if method and handler is None and method != CANCEL:
            return OperationError("METHOD_NOT_SUPPORTED", f"no handler for {method[:80]!r}")
        late = deadline is not None and deadline <= core_of(self._services.transport).clock.now()
        if late and not invocation.fault:
            message = "the deadline passed before the operation began"
            return OperationError("COMMAND_EXPIRED", message)
        return invocation.fault

    def _route_by_grant(self, operation: Operation, handler: Handler | None) -> None:
        """Admit it now, unless its grant's key must be fetched or others of that key still wait."""
        grant = operation.ticket.delivery.get("executionGrant") if self._grants != "off" else None
        kid = key_id(grant) if grant else None
        if kid is not None:
            cached = core_of(self._verifier.grant_keys).cached(kid)
            if operation.invocation.method == CANCEL and self._grants == "verify":
                grant = grant if cached else None  # this mode takes one with no grant at all
            else:
                with self._lock:
                    if not cached or any(kid == each for each, _ in self._awaiting_keys):
                        admit = partial(self._admit, operation, handler, grant)
                        self._awaiting_keys.append((kid, admit))
                        if len(self._awaiting_keys) == 1:
                            self._services.background.submit(self._admit_awaiting)
                        return
        self._admit(operation, handler, grant)

    def _admit_awaiting(self) -> None:
        while True:
            call_each([self._awaiting_keys[0][1]])
            with self._lock:
                self._awaiting_keys.popleft()
                if not self._awaiting_keys:
                    return

    def _admit(self, operation: Operation, handler: Handler | None, grant: str | None) -> None:
        ticket, invocation = operation.ticket, operation.invocation
        if ticket.lost.is_set():
            return
        try:
            if grant:
                self._verifier.verify_grant(grant, ticket.delivery["message"], ticket.lease)
            elif self._grants == "require":
                raise GrantError("it is missing, and this harness requires one")
        except GrantError as error:
            if error.transient:
                operation_log(operation.id).warning(
                    "left until its grant can be checked: %s", error
                )
                operation.release(Event.POSTPONE)
            else:
                _refuse(operation, OperationError("INVALID_EXECUTION_GRANT", f"bad grant: {error}"))
            return
        except Exception:
            operation.release(Event.POSTPONE)  # or it would hold its conversation for ever
            raise
        if invocation.method == CANCEL:
            target = _assumed.cancel_target(invocation.params)
            found = self._cancel(invocation.conversation_id, target)
            if handler is None:
                operation.interrupt(_assumed.success(_assumed.result_of(CANCEL, None, found)))
            else:
                handler = handler._replace(function=partial(_after_cancel, handler.function, found))
        elif self._cancelled_early(invocation):
            _stop(operation)
        if handler:
            self._roster.run(operation, handler)

    def _cancel(self, conversation_id: str | None, target: str | None) -> bool:
        """Cancel the prompt that `target` names, or else the conversation's running one."""
        if target:
            self._cancelled[conversation_id, target] = None
            if len(self._cancelled) > _EARLY_CANCELS:
                self._cancelled.popitem(last=False)
        for operation in self._roster.operations():
            prompt = operation.invocation
            here = prompt.reply_id and conversation_id in (
                None,
                *_assumed.conversation_names(prompt),
            )
            if here and (not target or target in _assumed.prompt_ids(prompt)):
                return _stop(operation)
        return False

    def _cancelled_early(self, prompt: Invocation) -> bool:
        if not (self._cancelled and prompt.reply_id):
            return False
        names = [name for name in _assumed.prompt_ids(prompt) if isinstance(name, str)]
        places = (None, *_assumed.conversation_names(prompt))
        return any((place, name) in self._cancelled for place in places for name in names)

    def _set_aside(self, ticket: Ticket, error: ProtocolError) -> None:
        log.error("delivery %r cannot be answered; the journal keeps it: %s", ticket.id, error)
        message = ticket.delivery["message"]
        note = f"{error}: {redact(message)!r}"
        self._services.journal.set_aside(f"delivery:{ticket.id}", "", "abandoned", note)
        self._roster.count("abandoned")
        if ids := _assumed.reply_named_by(message):
            self._services.background.submit(partial(self._fail_reply, ticket, ids))
        else:
            ticket.ack()

    def _fail_reply(self, ticket: Ticket, ids: tuple[str, str]) -> None:
        scope = Scope(ticket, ticket.lost, PERSISTENT, wary=True)
        try:
            chat.Reply(chat.Client(self._services.transport, scope), *ids, None).fail()
        except BeeOSError as error:
            log.error("reply %r is left open: %s", ids[1], error)
        ticket.ack()


def _refuse(operation: Operation, error: OperationError) -> None:
    operation_log(operation.id).warning("%s: %s", error.code, error)
    operation.fail(str(error.code), str(error))


def _after_cancel(function: Callable[[Call], object], found: bool, call: Call) -> object:
    return _assumed.result_of(CANCEL, function(call), found)


def _stop(operation: Operation) -> bool:
    return operation.fail("OPERATION_CANCELLED", "the prompt was cancelled")
