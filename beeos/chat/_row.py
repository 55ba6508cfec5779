"""Cloud's copy of one reply: reading it, and one try at patching it.

It has no lock. A reply's phase lets one thread at a time come here.
"""

from __future__ import annotations

from .._net.caller import Caller, ForeignAnswer
from .._net.scope import ONCE
from .._runtime.clock import steady
from ..errors import BeeOSError, ProtocolError
from ..wire import _answers, _assumed
from ..wire._clip import decode_clipped
from ..wire._json import MAX_DEPTH
from ..wire._routes import ROUTES, Route
from ..wire._types import Message, MessagePatch, Run

_GET = ROUTES["runtimeConversationMessageGet"]
_PATCH = ROUTES["runtimeConversationMessagePatch"]


def read_row(caller: Caller, conversation_id: str, message_id: str) -> Message:
    """One try at a row whose parts can be sent back without a digit changing."""
    answer = caller.request(_GET, conversation_id, message_id, retry=ONCE)
    try:
        return _answers.message(decode_clipped(answer.read(), MAX_DEPTH, exact=True))
    except ProtocolError:
        if caller.scope.detect_proxies:
            raise ForeignAnswer(_GET.operation, answer.status) from None
        raise


class Row:
    def __init__(self, caller: Caller, ids: tuple[str, str]) -> None:
        self._caller, self._ids = caller, ids
        self._route: Route | None = None  # of its patches, with the ids escaped once for all
        self.run: Run | None = None  # the one that a clear's proof must name
        self.retry_at = 0.0  # the end of Cloud's last Retry-After, on the steady clock

    def read(self) -> Message:
        return read_row(self._caller, *self._ids)

    def patch(self, patch: MessagePatch, headers: dict[str, str]) -> None:
        """Where the answer leaves it open whether the patch took effect, the row decides."""
        try:
            self._request(patch, headers)
        except BeeOSError as error:
            self.retry_at = steady() + (error.retry_after or 0)
            unconfirmed = isinstance(error, ForeignAnswer) and error.answered < 300
            lost_ending = "state" in patch and error.transient and not error.retry_after
            if not (unconfirmed or lost_ending):
                raise
            if not _assumed.has_taken_effect(patch, self.read()):
                raise

    def check_clear_proof(self, refusal: BeeOSError) -> None:
        proof, epoch = getattr(refusal, "metadata", None), self._caller.lease().runtime_epoch
        if not _assumed.clear_proof_fits(proof, self.run, epoch):
            raise ProtocolError("a history clear is in progress, but its proof is for another run")

    def _request(self, patch: MessagePatch, headers: dict[str, str]) -> None:
        self._route = self._route or _PATCH._replace(path=_PATCH.fill(*self._ids))
        answer = self._caller.request(self._route, body=patch, headers=headers, retry=ONCE)
        is_a_row = answer.status == 204 or b'"id"' in answer.read()
        if self._caller.scope.detect_proxies and not is_a_row:
            raise ForeignAnswer(_PATCH.operation, answer.status)
