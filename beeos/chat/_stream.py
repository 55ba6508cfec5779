"""The sending side of a reply. Any thread may write; one patch is in flight at a time.

A sender thread takes whatever has gathered since its last patch. The ending is sent by the
thread that asks for it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from typing import Any, Iterator

from .._net.caller import Caller, idempotency, may_pass
from .._net.scope import ONCE
from ..errors import ApiError, BeeOSError, LeaseLost, ProtocolError, ReplyClosed
from ..wire import _answers, _assumed
from ..wire._assumed import Ending
from ..wire._json import decode
from ..wire._routes import ROUTES
from ..wire._types import JsonObject, Message, MessagePatch, Run
from ._draft import MAX_PATCH, Draft

log = logging.getLogger("beeos.chat")

_MAX_UNSENT = 1 << 20  # past this many bytes, `write` waits for the network
_MAX_MISMATCHES = 5
_PATCH = ROUTES["runtimeConversationMessagePatch"]


def read_row(caller: Caller, conversation_id: str, message_id: str) -> Message:
    """A row whose parts can be sent back without a digit changing."""
    answer = caller.request(ROUTES["runtimeConversationMessageGet"], conversation_id, message_id)
    return _answers.message(decode(answer.read(), exact=True))


class Stream:
    """`row` is the message as Cloud holds it, or None for one that is known to have no text."""

    def __init__(self, caller: Caller, ids: tuple[str, str], row: Message | None) -> None:
        self._caller, self.ids = caller, ids  # of the conversation and the message
        self._run: Run | None = None
        self._pid = os.getpid()
        self._delivering = threading.Lock()  # held while the ending is sent
        self._changed = threading.Condition(threading.Lock())  # guards all below
        self._draft = Draft(row)
        self.ending = _assumed.ending_of(row) if row else None  # decided, maybe not yet sent
        self.ended = self.ending is not None  # Cloud has an ending, ours or not
        self._error: BeeOSError | None = None  # why the sender gave up
        self._sending = self._muted = False
        self._mismatches = 0

    @property
    def text(self) -> str:
        with self._changed:
            return self._draft.body.decode()

    @property
    def empty(self) -> bool:
        return not (self._draft.body or self._draft.parts)

    def belongs_to(self, run: Run) -> None:
        """Name the run that a clear's proof is checked against."""
        self._run = run

    def add_last(self, text: str) -> None:
        """Add text that can travel with the ending."""
        with self._changed:
            if self.ending is None:
                self._draft.append(text)

    def flush(self) -> None:
        self._check_process()
        with self._changed:
            self._changed.wait_for(lambda: not self._sending or self._error)
            if self._error:
                raise self._error

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise LeaseLost("a reply cannot be written from a forked process")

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
            if self._draft.changed and not (self._sending or self._muted):
                self._sending = True
                self._caller.http.senders.submit(self._stream)

    def _stream(self) -> None:
        try:
            while True:
                self._inherit()
                with self._changed:
                    self._changed.notify_all()
                    if self.ending or self._muted or not self._draft.changed:
                        self._sending = False
                        return
                    patch = self._draft.take_patch()
                self._send(patch)
        except Exception as error:
            with self._changed:
                self._error = error if isinstance(error, BeeOSError) else BeeOSError(repr(error))
                self._sending = False
                self._changed.notify_all()

    def _inherit(self) -> None:
        """Parts are replaced whole, so those that are there must be read before ours go out."""
        if self._draft.parts_changed and self._draft.inherited is None:
            self._draft.inherited = list(self._read().get("parts", []))

    def _read(self) -> Message:
        return read_row(self._caller, *self.ids)

    def _send(self, patch: MessagePatch) -> None:
        if not patch:
            return
        try:
            self._caller.request(_PATCH, *self.ids, body=patch, headers=idempotency())
            if "body_append" in patch:
                self._mismatches = 0
        except BeeOSError as error:
            with self._changed:
                self._draft.resend(patch)
            refusal = _assumed.patch_refusal(error) if isinstance(error, ApiError) else None
            if refusal == "ended":
                self.ended = True
                raise ReplyClosed(f"Cloud has ended the reply ({error})") from None
            if refusal == "clearing":
                self._mute(error)
            elif refusal == "mismatch" and self._mismatches < _MAX_MISMATCHES:
                self._mismatches += 1
            else:
                raise

    def _mute(self, error: Any) -> None:
        self._muted = True
        epoch = self._caller.lease().runtime_epoch
        if not _assumed.clear_proof_fits(error.metadata, self._run, epoch):
            raise ProtocolError("a history clear is in progress, but its proof is for another run")
        log.info("reply %s stops streaming: its conversation is being cleared", self.ids[1])

    def seal(self, ending: Ending) -> Ending:
        """Take no more writes. The first ending stands, and is returned."""
        self._check_process()
        with self._changed:
            if self.ending is None:
                self.ending = ending
                self._changed.notify_all()
            return self.ending

    def deliver(self) -> None:
        """Bring Cloud to the sealed ending. After a failure it can be called again."""
        with self._delivering:
            with self._changed:
                self._changed.wait_for(lambda: not self._sending)
            if self.ended:
                return
            refusal = self._send_rest()
            if refusal:  # it must not stay streaming: fail it with its text, or else bare
                self.ending, self._draft.parts_changed = _assumed.FAILED, False
                if self._send_rest():
                    self._send_ending({"state": "failed", "stop_reason": "error"})
            self.ended = True
            if refusal:
                raise refusal

    def _send_rest(self) -> BeeOSError | None:
        """Send what is unsent, and the ending. Gives the error if Cloud will never take them."""
        assert self.ending
        draft = self._draft
        try:
            self._inherit()
            while len(draft.body) > MAX_PATCH and draft.changed and not self._muted:
                self._send(draft.take_patch())
            self._send_ending(draft.take_ending(self.ending))
        except ReplyClosed:
            pass
        except (ApiError, ProtocolError) as error:
            if may_pass(error):
                raise
            return error
        return None

    def _send_ending(self, patch: MessagePatch) -> None:
        headers = idempotency()

        def attempt() -> None:
            try:
                self._caller.request(_PATCH, *self.ids, body=patch, headers=headers, retry=ONCE)
            except BeeOSError as error:
                if isinstance(error, ApiError) and _assumed.patch_refusal(error) == "ended":
                    return
                if not (error.transient and _assumed.ending_of(self._read())):
                    raise

        try:
            self._caller.persist(attempt)
        except BeeOSError:
            self._draft.resend(patch)
            raise

    def snapshot(self) -> JsonObject:
        """What `restore` needs to send this ending from another process."""
        with self._changed:
            draft = self._draft
            kept = None if draft.inherited is None else len(draft.inherited)
            content = {"body": draft.body.decode(), "parts": draft.parts, "keptParts": kept}
            return {"ending": self.ending, **(content if draft.body or draft.parts else {})}

    def restore(self, saved: JsonObject) -> None:
        draft = self._draft
        if "body" in saved:
            draft.replace(saved["body"])
            if saved["parts"]:
                draft.inherited = (draft.inherited or [])[: saved["keptParts"]]
                draft.parts, draft.parts_changed = saved["parts"], True
        self.seal(Ending(*saved["ending"]))
