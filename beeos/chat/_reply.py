"""A streaming message. Any thread may write; one patch is in flight at a time.

A sender thread takes whatever has gathered since its last patch. The ending is sent by the
thread that asks for it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import uuid
from typing import TYPE_CHECKING, Any, Iterator

from typing_extensions import get_args

from .._net.caller import ONCE, may_pass
from ..errors import ApiError, BeeOSError, ConfigError, LeaseLost, ProtocolError, ReplyClosed
from ..wire import _assumed
from ..wire._assumed import Ending
from ..wire._types import JsonObject, Message, MessagePatch, Part, Run, StopReason
from ._draft import MAX_PATCH, Draft

if TYPE_CHECKING:
    from ._client import Client

log = logging.getLogger("beeos.chat")

_MAX_UNSENT = 1 << 20  # past this many bytes, `write` waits for the network
_MAX_MISMATCHES = 5


class Reply:
    """As a context manager it completes on leaving, or fails if the block raised."""

    def __init__(
        self, client: Client, conversation_id: str, message_id: str, row: Message | None
    ) -> None:
        self.id = message_id
        self.conversation_id = conversation_id
        self._client = client
        self._run: Run | None = None  # to check a clear's proof against
        self._pid = os.getpid()
        self._ending_turn = threading.Lock()  # held while the ending is sent
        self._changed = threading.Condition(threading.Lock())  # guards all below
        self._draft = Draft(row)
        self._ending = _assumed.ending_of(row) if row else None  # decided, maybe not yet sent
        self._ended = self._ending is not None  # Cloud has an ending, ours or not
        self._error: BeeOSError | None = None  # why the sender gave up
        self._sending = self._muted = False
        self._mismatches = 0

    @property
    def text(self) -> str:
        with self._changed:
            return self._draft.body.decode()

    def write(self, text: str) -> None:
        """Add text. This waits for the network only while over 1 MiB is unsent."""
        with self._editing() as draft:
            draft.append(text)

    def set_body(self, text: str) -> None:
        """Replace all the text."""
        with self._editing() as draft:
            draft.replace(text)

    def add_part(self, part: Part) -> int:
        """Add a typed part, and return its index for `set_part`."""
        with self._editing() as draft:
            return draft.put_part(part, None)

    def set_part(self, index: int, part: Part) -> None:
        with self._editing() as draft:
            draft.put_part(part, index)

    def flush(self) -> None:
        """Wait until Cloud has all that was written."""
        self._check_process()
        with self._changed:
            self._changed.wait_for(lambda: not self._sending or self._error)
            if self._error:
                raise self._error

    def complete(self, stop_reason: StopReason = "end_turn") -> None:
        self._end("completed", stop_reason)

    def fail(self, stop_reason: StopReason = "error") -> None:
        self._end("failed", stop_reason)

    def cancel(self) -> None:
        self._end(*_assumed.CANCELLED)

    def refuse(self, text: str = "") -> None:
        """End as refused, after adding `text`."""
        self._end("refused", "refused", text)

    def __enter__(self) -> Reply:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.complete()
        else:
            with contextlib.suppress(BeeOSError):  # the block's own error says more
                self.fail()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise LeaseLost("a reply cannot be written from a forked process")

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Draft]:
        self._check_process()
        self._client._source().current()
        with self._changed:
            while self._draft.unsent > _MAX_UNSENT and self._sending and not self._ending:
                self._changed.wait()
            if self._error:
                raise self._error
            if self._ending:
                raise ReplyClosed(f"the reply has ended as {self._ending.state}")
            yield self._draft
            if self._draft.changed and not (self._sending or self._muted):
                self._sending = True
                self._client._senders.submit(self._stream)

    def _stream(self) -> None:
        try:
            while True:
                self._inherit()
                with self._changed:
                    self._changed.notify_all()
                    if self._ending or self._muted or not self._draft.changed:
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
        return self._client._row(self.conversation_id, self.id)

    def _send(self, patch: MessagePatch) -> None:
        if not patch:
            return
        try:
            self._client.patch(self.conversation_id, self.id, patch)
            if "body_append" in patch:
                self._mismatches = 0
        except BeeOSError as error:
            with self._changed:
                self._draft.resend(patch)
            refusal = _assumed.patch_refusal(error) if isinstance(error, ApiError) else None
            if refusal == "ended":
                self._ended = True
                raise ReplyClosed(f"Cloud has ended the reply ({error})") from None
            if refusal == "clearing":
                self._mute(error)
            elif refusal == "mismatch" and self._mismatches < _MAX_MISMATCHES:
                self._mismatches += 1
            else:
                raise

    def _mute(self, error: Any) -> None:
        self._muted = True
        epoch = self._client._source().current().runtime_epoch
        if not _assumed.clear_proof_fits(error.metadata, self._run, epoch):
            raise ProtocolError("a history clear is in progress, but its proof is for another run")
        log.info("reply %s stops streaming: its conversation is being cleared", self.id)

    def _end(self, state: str, stop_reason: str, text: str = "") -> None:
        if stop_reason not in get_args(StopReason):
            raise ConfigError(f"stop_reason must be one of: {', '.join(get_args(StopReason))}")
        self._check_process()
        self._seal(Ending(state, stop_reason), text)
        self._deliver()

    def _seal(self, ending: Ending, text: str = "") -> Ending:
        """Take no more writes. The first ending stands, and is returned."""
        with self._changed:
            if self._ending is None:
                self._draft.append(text)
                self._ending = ending
                self._changed.notify_all()
            return self._ending

    def _deliver(self) -> None:
        """Bring Cloud to the sealed ending. After a failure it can be called again."""
        with self._ending_turn:
            with self._changed:
                self._changed.wait_for(lambda: not self._sending)
            if self._ended:
                return
            refusal = self._send_rest()
            if refusal:  # it must not stay streaming: fail it with its text, or else bare
                self._ending, self._draft.parts_changed = _assumed.FAILED, False
                if self._send_rest():
                    self._send_ending({"state": "failed", "stop_reason": "error"})
            self._ended = True
            if refusal:
                raise refusal

    def _send_rest(self) -> BeeOSError | None:
        """Send what is unsent, and the ending. Gives the error if Cloud will never take them."""
        assert self._ending
        draft = self._draft
        try:
            self._inherit()
            while len(draft.body) > MAX_PATCH and draft.changed and not self._muted:
                self._send(draft.take_patch())
            self._send_ending(draft.take_ending(self._ending))
        except ReplyClosed:
            pass
        except (ApiError, ProtocolError) as error:
            if may_pass(error):
                raise
            return error
        return None

    def _send_ending(self, patch: MessagePatch) -> None:
        client, key = self._client, str(uuid.uuid4())
        once = client._under(client._leases, client._stop, ONCE)

        def attempt() -> None:
            try:
                once.patch(self.conversation_id, self.id, patch, idempotency_key=key)
            except BeeOSError as error:
                if isinstance(error, ApiError) and _assumed.patch_refusal(error) == "ended":
                    return
                if not (error.transient and _assumed.ending_of(self._read())):
                    raise

        try:
            client._persist(attempt)
        except BeeOSError:
            self._draft.resend(patch)
            raise

    def _snapshot(self) -> JsonObject:
        """What `_restore` needs to send this ending from another process."""
        with self._changed:
            draft = self._draft
            kept = None if draft.inherited is None else len(draft.inherited)
            content = {"body": draft.body.decode(), "parts": draft.parts, "keptParts": kept}
            return {"ending": self._ending, **(content if draft.body or draft.parts else {})}

    def _restore(self, saved: JsonObject) -> None:
        draft = self._draft
        if "body" in saved:
            draft.replace(saved["body"])
            if saved["parts"]:
                draft.inherited = (draft.inherited or [])[: saved["keptParts"]]
                draft.parts, draft.parts_changed = saved["parts"], True
        self._seal(Ending(*saved["ending"]))
