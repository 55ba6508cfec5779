"""In which order Cloud is told about one operation.

Before the handler come the run or the history boundary, and `started`. After it come the replies'
endings, the end of the run or the boundary, and last the final response.

The operation's phase lets one thread at a time come here, so there is no lock. There are two
exceptions: whoever cancels the handler seals `reply` and gives the reason,
and a handler's threads append to `streams`.
"""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

from .._runtime.face import core_of
from ..chat._stream import Stream
from ..errors import BeeOSError, OperationError
from ..wire import _assumed
from ..wire._answers import is_finished
from ..wire._methods import CLEAR
from ..wire._types import CancelReason, JsonObject
from ._link import Link
from ._messages import Closed, Messages
from ._replies import end_reply, open_reply, read_reply, take_over
from ._run import RunRecord

if TYPE_CHECKING:
    from ._clear import Boundary


class Report:
    def __init__(self, link: Link, run: RunRecord) -> None:
        invocation = link.invocation
        self.link, self.run_record, self._id = link, run, invocation.operation_id
        self.messages = Messages(link)
        self._boundary: Boundary | None = None
        if invocation.method == CLEAR and invocation.conversation_id:
            from . import _clear

            self._boundary = _clear.Boundary(link)
        self.reply = open_reply(link, invocation.reply_ids) if invocation.reply_id else None
        self.cancel_reason: CancelReason | None = None  # set once, just before `cancelled`
        self.streams: list[Stream] = []  # those that the handler opened itself

    # Before the handler

    def check_earlier_work(self, idempotent: bool) -> JsonObject | None:
        """A response, if Cloud shows that an earlier process ran this and it must not run again."""
        if not self.link.seen_before:
            return None
        history = self.link.persist(self.messages.history)
        if history["status"] == "expired":
            raise OperationError("COMMAND_EXPIRED", "Cloud no longer keeps this operation")
        if is_finished(history.get("snapshot")):
            return _assumed.unknown(self._id)  # never sent, since `respond` reads the history too
        if self.reply:
            self.reply = read_reply(self.link, self.link.invocation.reply_ids)
            ending = core_of(self.reply).ending
            if ending and ending.state != "failed":
                return _assumed.prompt_response(self._id, ending)
            if ending or (self.reply.text and not idempotent):
                return _assumed.unknown(self._id)
        return None

    def open(self, cancelled: threading.Event) -> JsonObject | None:
        """Announce the work. Gives a response if the operation turns out to be over."""
        if self.reply:
            is_over = self._announce_and_start_run(core_of(self.reply), cancelled)
        else:
            is_over = self.messages.announce()
        if is_over:
            return _assumed.unknown(self._id)
        if self._boundary:
            self._boundary.open()
        return None

    def _announce_and_start_run(self, stream: Stream, cancelled: threading.Event) -> bool:
        """Neither needs the other's answer, so they share one round trip."""
        announced = self.link.http.senders.at_once.begin(self.messages.announce)
        try:
            self.run_record.start(cancelled)
        except BaseException:
            with contextlib.suppress(BeeOSError):  # `started` must not follow the response
                announced()
            raise
        if self.run_record.run:
            stream.belongs_to(self.run_record.run)
        return announced()

    # After it

    def verdict(self, response: JsonObject) -> JsonObject:
        """All that is needed to report this outcome, from this process or the next."""
        succeeded = response["outcome"] == "succeeded"
        if self._boundary and succeeded and response["result"] != {"cleared": False}:
            try:
                self._boundary.commit()
            except OperationError as error:
                response = _assumed.failure(self._id, str(error.code), str(error))
        if self.reply is None:
            return {"response": response}
        stream = core_of(self.reply)
        stream.seal(_assumed.ending_for(response))
        return {"response": response, "reply": stream.snapshot()}

    def close(self, verdict: JsonObject, *, recovering: bool, last_try: bool) -> Closed:
        """Tell Cloud a verdict. It is `recovering` if an earlier delivery began the work."""
        response = verdict["response"]
        succeeded = response["outcome"] == "succeeded"
        refusals = [] if succeeded else self._end_handlers_streams(_assumed.ending_for(response))
        if self.reply:
            stream = core_of(self.reply)
            if recovering:
                stream = take_over(self.link, stream.ids, verdict["reply"], last_try=last_try)
            refusals.append(end_reply(self.link, stream, last_try=last_try))
            if succeeded and stream.ending == _assumed.FAILED:  # Cloud refused its content
                response = _assumed.prompt_response(self._id, _assumed.FAILED)
            self.run_record.finish(stream.ending or _assumed.FAILED, last_try=last_try)
        if self._boundary:
            self._boundary.close(recovering=recovering, last_try=last_try)
        closed = self.messages.respond(response)
        refusal = "; ".join(filter(None, [*refusals, closed.refusal]))
        return Closed("abandoned" if refusal else closed.outcome, refusal)

    def _end_handlers_streams(self, ending: _assumed.Ending) -> list[str | None]:
        refusals = []
        for stream in self.streams.copy():
            stream.seal(ending)
            if not stream.ended:  # the handler's own client refuses to work by now
                ours = take_over(self.link, stream.ids, stream.snapshot(), last_try=True)
                refusals.append(end_reply(self.link, ours, last_try=True))
        return refusals
