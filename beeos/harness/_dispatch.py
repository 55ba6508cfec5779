"""Deciding what becomes of each delivery: to run it, refuse it, or report it from the journal.

The reader calls `receive`, so nothing here waits for Cloud. A delivery whose grant needs keys that
are not cached is admitted later, by the thread of `_grant_keys`. There is no lock here.
"""

from __future__ import annotations

import logging
import threading
from functools import partial
from typing import Callable, Container, Mapping, NamedTuple

from .. import backoff, chat
from .._net.caller import Scope
from .._runtime import core_of
from .._runtime.host import steady
from .._runtime.threads import Pool
from ..backoff import PERSISTENT
from ..delivery._intake import Ticket
from ..errors import BeeOSError, GrantError, OperationError, ProtocolError, StateError
from ..grants import KeyCache, Verifier
from ..wire import _assumed
from ..wire._assumed import Invocation
from ..wire._grants import key_id
from ..wire._redact import redact
from ..wire._routes import CANCEL
from ..wire._types import Message
from ._call import Call, Prompt
from ._operation import Event, Operation, Phase
from ._roster import Roster
from ._services import Handler, Services, log, operation_log
from ._stop import Cancels, MissedStops

_NO_KEYS = "This could not be run, because the keys to check it are out of reach. Try again later."


class Dispatcher:
    """`grants` is the setting: "verify", "require" or "off"."""

    def __init__(
        self,
        services: Services,
        roster: Roster,
        handlers: Mapping[str, Handler],
        offered_models: Container[str] | None,
        grants: str,
        heard_since: Callable[[], float | None],
    ) -> None:
        self._services, self._roster, self._handlers = services, roster, handlers
        self._offered_models = offered_models
        self._grants, self._cancels = grants, Cancels(roster)
        self.missed_stops = MissedStops(services, roster, self._cancels, heard_since)
        self._verifier = Verifier(services.transport, strict=grants == "require")
        self.on_prompt: Callable[[str], object] = lambda row_id: None  # told of each prompt's row
        self.grant_keys = GrantKeys(core_of(self._verifier.grant_keys), services.background)

    def receive(self, ticket: Ticket) -> None:
        try:
            try:
                invocation = _assumed.invocation(ticket.delivery["message"])
            except ProtocolError as error:
                self._set_aside(ticket, error)
                return
            if invocation.reply_id:
                self.on_prompt(invocation.row_id)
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
        may_run_from = ("received", "began") if may_repeat else ("received",)
        if entry and entry.state not in may_run_from:
            # It was cut short, unless the journal has a verdict, which then beats this one.
            operation.interrupt(_assumed.unknown(operation.id), recovering=True)
        elif refusal := self._refusal(invocation, handler):
            _refuse(operation, refusal)
        else:
            if handler and not self._is_on_offer(_assumed.model_asked_for(invocation)):
                handler = handler._replace(function=_refuse_model)
            self._route_by_grant(operation, handler)

    def intercept(self, message: Message) -> bool:
        """Act on a realtime message if it is a cancel."""
        if message.get("type") != "chat_cancel":
            self.missed_stops.on_row(message)
            return False
        target = _assumed.chat_cancel_target(message)
        if target:
            self._cancels.cancel(None, target)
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

    def _is_on_offer(self, model: str | None) -> bool:
        return model is None or self._offered_models is None or model in self._offered_models

    def _route_by_grant(self, operation: Operation, handler: Handler | None) -> None:
        grant = operation.ticket.delivery.get("executionGrant") if self._grants != "off" else None
        kid = key_id(grant) if grant else None
        if kid is None:
            self._admit(operation, handler, grant, is_last_try=True)
        elif operation.invocation.method == CANCEL and self._grants == "verify":
            # A cancel must not wait, and this mode would take it with no grant at all.
            grant = grant if self.grant_keys.has(kid) else None
            self._admit(operation, handler, grant, is_last_try=True)
        else:
            self.grant_keys.admit_when_there(kid, partial(self._admit, operation, handler, grant))

    def _admit(
        self, operation: Operation, handler: Handler | None, grant: str | None, is_last_try: bool
    ) -> bool:
        """False if it must wait for its grant's key."""
        ticket, invocation = operation.ticket, operation.invocation
        if operation.phase is not Phase.WAITING:
            return True
        try:
            if grant:
                self._verifier.verify_grant(grant, ticket.delivery["message"], ticket.lease)
            elif self._grants == "require":
                raise GrantError("it is missing, and this harness requires one")
        except GrantError as error:
            if not error.transient:
                _refuse(operation, OperationError("INVALID_EXECUTION_GRANT", f"bad grant: {error}"))
            elif is_last_try:
                operation_log(operation.id).error("its grant cannot be checked: %s", error)
                operation.explain(_NO_KEYS)
                operation.fail("RUNTIME_EXECUTION_FAILED", "the keys for grants are out of reach")
            return is_last_try or not error.transient
        except Exception:
            operation.release(Event.POSTPONE)  # or it would hold its conversation for ever
            raise
        if invocation.method == CANCEL:
            target = _assumed.cancel_target(invocation.params)
            found = self._cancels.cancel(invocation.conversation_id, target)
            if handler is None:
                operation.interrupt(_assumed.success(_assumed.result_of(CANCEL, None, found)))
            else:
                handler = handler._replace(took_effect=found)
        else:
            self._cancels.apply_to(operation)
            self.missed_stops.on_arrival(operation)
        if handler:
            self._roster.run(operation, partial(operation.work, handler, self.missed_stops.look))
        return True

    def _set_aside(self, ticket: Ticket, error: ProtocolError) -> None:
        log.error("delivery %r cannot be answered; the journal keeps it: %s", ticket.id, error)
        message = ticket.delivery["message"]
        note = f"{error}: {redact(message)!r}"
        self._services.journal.set_aside(f"delivery:{ticket.id}", "", "abandoned", note)
        self._roster.count("abandoned")
        if ids := _assumed.reply_named_by(message):
            self._services.workers.report(ids[0], partial(self._fail_reply, ticket, ids))
        else:
            ticket.ack()

    def _fail_reply(self, ticket: Ticket, ids: tuple[str, str]) -> None:
        scope = Scope(ticket, ticket.lost, PERSISTENT, detect_proxies=True)
        try:
            chat.Reply(chat.Client(self._services.transport, scope), *ids, None).fail()
        except BeeOSError as error:
            log.error("reply %r is left open: %s", ids[1], error)
        ticket.ack()


def _refuse(operation: Operation, error: OperationError) -> None:
    operation_log(operation.id).warning("%s: %s", error.code, error)
    operation.fail(str(error.code), str(error))


def _refuse_model(call: Call) -> None:
    """Runs in the handler's place, since a chat user sees only what the reply says."""
    if isinstance(call, Prompt):
        call.reply.write("That model is not on offer. Please choose another.")
    raise OperationError("INVALID_INVOCATION", "that model is not on offer")


# Getting the keys that grants are checked with, and holding the deliveries that wait for them.
#
# One background thread fetches: at the start, for as long as there are no keys, and whenever a
# delivery needs one that is not cached. The reader adds deliveries. `_changed` guards those and the
# two flags below it, and is never held during a fetch or a check.


MAX_WAIT = 30.0  # seconds for which a delivery waits for its key
_TRY_EVERY = 0.5

# Is told whether this is the last try, and says whether the delivery's fate is decided.
Admit = Callable[[bool], bool]


class _Waiting(NamedTuple):
    kid: str
    admit: Admit
    until: float


class GrantKeys:
    def __init__(self, cache: KeyCache, background: Pool) -> None:
        self._cache, self._background = cache, background
        self.are_missing = False  # the last fetch failed
        self._changed = threading.Condition()
        self._waiting: list[_Waiting] = []
        self._is_running = self._is_closed = False

    def start(self) -> None:
        with self._changed:
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                self._background.submit(self._run)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def has(self, kid: str) -> bool:
        return self._cache.cached(kid) is not None

    def admit_when_there(self, kid: str, admit: Admit) -> None:
        """At once if the key is cached, unless earlier deliveries of that key still wait."""
        with self._changed:
            must_wait = not self.has(kid) or any(each.kid == kid for each in self._waiting)
        if must_wait or not admit(False):
            with self._changed:
                self._waiting.append(_Waiting(kid, admit, steady() + MAX_WAIT))
                self.start()

    def _run(self) -> None:
        delays = backoff.RECONNECT.delays()
        while not self._is_closed:
            self._fetch()
            tried = self._waiting.copy()
            decided = [each for each in tried if _try(each)]
            with self._changed:
                has_newcomers = len(self._waiting) > len(tried)
                self._waiting = [each for each in self._waiting if each not in decided]
                if not (self._waiting or self.are_missing):
                    self._is_running = False
                    return
                if not (has_newcomers or self._is_closed):
                    self._changed.wait(_TRY_EVERY if self._waiting else next(delays))

    def _fetch(self) -> None:
        try:
            self._cache.current()
        except GrantError as error:
            is_news = not (self.are_missing or self._is_closed)
            said = "not ready, as no grant can be checked (--grants off skips that check): %s"
            log.log(logging.ERROR if is_news else logging.DEBUG, said, error)
            self.are_missing = True
        else:
            if self.are_missing:
                log.info("the keys for grants are there now")
            self.are_missing = False


def _try(waiting: _Waiting) -> bool:
    try:
        return waiting.admit(steady() >= waiting.until)
    except Exception:  # the others must not wait behind it
        log.exception("a delivery could not be admitted")
        return True
