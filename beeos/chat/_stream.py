"""The sending side of a reply. Any thread may write; one patch is in flight at a time.

A sender thread takes whatever has gathered since its last patch. The ending is sent by the
thread that asks for it.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
from typing import Iterator

from .. import backoff
from .._net.caller import Caller, ForeignAnswer, idempotency, may_pass
from .._net.clock import steady
from .._net.scope import ONCE, PERSISTENT
from .._threads import Stop
from ..errors import ApiError, BeeOSError, Cancelled, LeaseLost, ProtocolError, ReplyClosed
from ..wire import _answers, _assumed
from ..wire._assumed import Ending
from ..wire._json import decode
from ..wire._routes import ROUTES
from ..wire._types import JsonObject, Message, MessagePatch, Run
from ._draft import Draft

log = logging.getLogger("beeos.chat")

_MAX_UNSENT = 1 << 20  # past this many bytes, `write` waits for the network
_MAX_MISMATCHES = 5
_PATCH = ROUTES["runtimeConversationMessagePatch"]
_ENDLESS = backoff.BackoffPolicy(math.inf, 50, 5_000, 2, budget_ms=2**62)


def read_row(caller: Caller, conversation_id: str, message_id: str) -> Message:
    """One try at a row whose parts can be sent back without a digit changing."""
    route = ROUTES["runtimeConversationMessageGet"]
    answer = caller.request(route, conversation_id, message_id, retry=ONCE)
    try:
        return _answers.message(decode(answer.read(), exact=True))
    except ProtocolError:
        if caller.scope.wary:
            raise ForeignAnswer(route.operation, answer.status) from None
        raise


class Stream:
    """`row` is the message as Cloud holds it, or None for one that is known to have no text."""

    def __init__(self, caller: Caller, ids: tuple[str, str], row: Message | None) -> None:
        self._caller, self.ids = caller, ids  # of the conversation and the message
        self._run: Run | None = None
        self._pid = os.getpid()
        self._delivering = threading.Lock()  # held while the ending is sent
        self._sealed = Stop()  # ends the sender's retries, so that the ending can take over
        self._changed = threading.Condition(threading.Lock())  # guards all below
        self._draft = Draft(row)
        self.ending = _assumed.ending_of(row) if row else None  # decided, maybe not yet sent
        self.ended = self.ending is not None  # Cloud has an ending, ours or not, or will take none
        self.left_open: BeeOSError | None = None  # why it will take none
        self._error: BeeOSError | None = None  # why the sender gave up
        self._sending = self._muted = False
        self._flushing = self._mismatches = 0
        self._retry_at = 0.0  # the end of Cloud's last Retry-After

    @property
    def text(self) -> str:
        with self._changed:
            return self._draft.body.decode()

    @property
    def shows_nothing(self) -> bool:
        return self._draft.shows_nothing

    @property
    def parts_room(self) -> int:
        return self._draft.parts.room

    def caller_while_open(self) -> Caller:
        """For calls that serve this reply, and end when it does."""
        return Caller(self._caller.http, self._caller.scope._replace(stop=self._sealed))

    def belongs_to(self, run: Run) -> None:
        """Name the run that a clear's proof is checked against."""
        self._run = run

    @contextlib.contextmanager
    def editing(self) -> Iterator[Draft]:
        self._check_process()
        self._caller.lease()
        with self._changed:
            while self._draft.unsent > _MAX_UNSENT and self._sending and not self.ending:
                self._changed.wait()
            if self._error:
                raise self._error
            if self.ending:
                raise ReplyClosed(f"the reply has ended as {self.ending.state}")
            yield self._draft
            if self._sending:
                self._changed.notify_all()  # it may be waiting for the parts to be due
            elif self._draft.changed and not self._muted:
                self._sending = True
                self._caller.http.senders.submit(self._keep_sending)

    def add_last(self, text: str) -> None:
        """Add text that can travel with the ending."""
        with self._changed:
            if self.ending is None:
                self._draft.append(text)

    def flush(self) -> None:
        self._check_process()
        with self._changed:
            self._flushing += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._sending)
            finally:
                self._flushing -= 1
            if self._error:
                raise self._error

    def seal(self, ending: Ending) -> None:
        """Take no more writes. The first ending stands."""
        self._check_process()
        with self._changed:
            if self.ending is None:
                self.ending = ending
                self._draft.finish()
            self._changed.notify_all()
        self._sealed.set()

    def deliver(self, *, last_try: bool = False) -> None:
        """Bring Cloud to the sealed ending, or else to a failure with as much as it takes.

        It raises the first refusal. After a failure that may pass, it can be called again.
        """
        with self._delivering:
            with self._changed:
                self._changed.wait_for(lambda: not self._sending)
            if self.ended:
                return
            self._honour_retry_after()
            refusal = self._send_rest(last_try)
            for drop in (self._draft.parts.revert, self._draft.drop_all) if refusal else ():
                self.ending = _assumed.FAILED
                drop()
                self.left_open = self._send_rest(last_try)
                if not self.left_open:
                    break
            self.ended = True
            if refusal:
                raise refusal

    def snapshot(self) -> JsonObject:
        """What `restore` needs to send this ending from another process."""
        with self._changed:
            return {"ending": self.ending, **self._draft.snapshot()}

    def restore(self, saved: JsonObject) -> None:
        self._draft.restore(saved)
        self.seal(Ending(*saved["ending"]))

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise LeaseLost("a reply cannot be written from a forked process")

    def _keep_sending(self) -> None:
        stop, failure = self._caller.scope.stop or self._caller.http.closing, None
        stop.watchers.add(self._sealed.set)
        policy = _ENDLESS if self._caller.scope.wary else PERSISTENT
        try:
            while patch := self._next_patch(policy):
                self._send(patch, policy, self._sealed)
            return
        except Exception as error:
            failure = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
        finally:
            stop.watchers.discard(self._sealed.set)
        with self._changed:
            handed_over = isinstance(failure, Cancelled) and self.ending
            self._error, self._sending = None if handed_over else failure, False
            self._changed.notify_all()

    def _next_patch(self, policy: backoff.BackoffPolicy) -> MessagePatch | None:
        """Wait until there is one. With None, the sender's work is over."""
        while True:
            self._inherit(policy, self._sealed)
            with self._changed:
                self._changed.notify_all()
                if self.ending or self._muted or not self._draft.changed:
                    self._sending = False
                    return None
                if patch := self._draft.take_patch(math.inf if self._flushing else steady()):
                    return patch
                if self._draft.parts.inherited is not None:
                    self._changed.wait(self._draft.parts.due - steady())

    def _inherit(self, policy: backoff.BackoffPolicy | None, stop: threading.Event | None) -> None:
        """Parts are replaced whole, so those that are there must be read before ours go out."""
        if self._draft.parts.changed and self._draft.parts.inherited is None:
            row = self._caller.persist(lambda: read_row(self._caller, *self.ids), policy, stop)
            with self._changed:
                self._draft.parts.inherit(row.get("parts", []))
                if self.ending:
                    self._draft.finish()

    def _honour_retry_after(self) -> None:
        scope, wait = self._caller.scope, self._retry_at - steady()
        if 0 < wait <= ((scope.retry or PERSISTENT).budget_ms or 0) / 1000:
            (scope.stop or self._caller.http.closing).wait(wait)

    def _send_rest(self, last_try: bool) -> BeeOSError | None:
        """Send what is unsent, and the ending. Gives the error if Cloud will never take them."""
        assert self.ending
        try:
            self._inherit(None, None)
            while True:
                patch = self._draft.take_ending(self.ending, whole=self._muted)
                if self._send(patch, None, None) and "state" in patch:
                    return None
        except ReplyClosed:
            return None
        except (LeaseLost, Cancelled):
            raise
        except BeeOSError as error:
            if may_pass(error) and (error.status == 429 or not last_try):
                raise
            return error

    def _send(
        self,
        patch: MessagePatch,
        policy: backoff.BackoffPolicy | None,
        stop: threading.Event | None,
    ) -> bool:
        """False if Cloud refused the patch in a way that the next one mends."""
        headers = idempotency()
        try:
            self._caller.persist(lambda: self._attempt(patch, headers), policy, stop)
        except BeeOSError as error:
            refusal = _assumed.patch_refusal(error) if isinstance(error, ApiError) else None
            with self._changed:
                self._draft.resend(patch, had_no_effect=refusal == "too large")
                if refusal == "too large" and self._draft.send_less(patch):
                    return False
            if refusal in ("ended", "closed"):
                self.ended, self.left_open = True, error if refusal == "closed" else None
                raise ReplyClosed(f"Cloud has ended the reply ({error})") from None
            if refusal == "clearing" and not self._muted:
                self._mute(getattr(error, "metadata", None))
            elif refusal == "mismatch" and self._mismatches < _MAX_MISMATCHES:
                self._mismatches += 1
            else:
                raise
            return False
        if "body_append" in patch:
            self._mismatches = 0
        if "parts" in patch:
            self._draft.parts.confirm(patch["parts"])
        return True

    def _attempt(self, patch: MessagePatch, headers: dict[str, str]) -> None:
        """Where the answer leaves it open whether the patch took effect, the row decides."""
        caller = self._caller
        try:
            answer = caller.request(_PATCH, *self.ids, body=patch, headers=headers, retry=ONCE)
            if caller.scope.wary and answer.status != 204 and b'"id"' not in answer.read():
                raise ForeignAnswer(_PATCH.operation, answer.status)
        except BeeOSError as error:
            self._retry_at = steady() + (error.retry_after or 0)
            unconfirmed = isinstance(error, ForeignAnswer) and error.answered < 300
            lost_ending = "state" in patch and error.transient and not error.retry_after
            if not (unconfirmed or lost_ending):
                raise
            if not _assumed.has_taken_effect(patch, read_row(caller, *self.ids)):
                raise

    def _mute(self, proof: object) -> None:
        self._muted = True
        if not _assumed.clear_proof_fits(proof, self._run, self._caller.lease().runtime_epoch):
            raise ProtocolError("a history clear is in progress, but its proof is for another run")
        log.info("reply %s stops streaming: its conversation is being cleared", self.ids[1])
