"""What is appended to an operation: that it started, its progress, and its final response.

Any thread may add progress, which has its own queue and lock. The rest is called by one thread
at a time: the one that starts the operation, and then the one that reports it.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from .._net.caller import ForeignAnswer
from ..errors import ApiError, Cancelled, LeaseLost, LimitError, NetworkError
from ..wire import _assumed
from ..wire._answers import is_finished
from ..wire._types import JsonObject, OperationHistory
from ._link import Link
from ._progress import Progress


class Closed(NamedTuple):
    outcome: str
    refusal: str  # what Cloud would not take; empty if it took all


class Messages:
    def __init__(self, link: Link) -> None:
        self._link, self._id = link, link.invocation.operation_id
        self.progress = Progress(link.http.senders.at_once, self._send_progress)
        # Cloud may have a final response already, so its history is read before one is sent.
        self._may_be_answered = link.seen_before

    def history(self) -> OperationHistory:
        """One try."""
        try:
            return self._link.delivery.history(self._id)
        except ForeignAnswer as error:
            if error.answered == 404 and not error.is_page:  # the contract gives this no body
                return {"status": "not_found"}
            raise

    def announce(self) -> bool:
        """Append `started`. True if Cloud shows the operation as finished."""
        link, finished = self._link, False
        payload = _assumed.started(link.http.clock.now())
        with link.optional(_assumed.STARTED, even_temporary=True):
            try:
                finished = self._append(_assumed.STARTED, payload) == "reconciled"
            except ApiError as error:
                finished = error.status in (409, 410) and link.persist(self._is_finished)
                if not finished:
                    raise
        if finished:
            self._may_be_answered = True
        return finished

    def respond(self, response: JsonObject) -> Closed:
        """Append the final response, after all progress."""
        self.progress.flush()
        if said := response.get("error"):  # an earlier release journalled any code at all
            response = _assumed.failure(self._id, said["code"], said["message"])
        try:
            return self._respond(response)
        except ApiError as error:
            if error.status != 413:
                raise
            code = said["code"] if said else "RUNTIME_EXECUTION_FAILED"
            message = f"the {'message' if said else 'result'} is larger than Cloud accepts"
            self._link.log.error("%s (%s)", message, error)
            return self._respond(_assumed.failure(self._id, code, message))

    def _respond(self, response: JsonObject) -> Closed:
        def attempt() -> None:
            if self._may_be_answered and self._is_finished():
                return
            self._may_be_answered = True
            if self._append(_assumed.RESPONSE, response) == "outcome_unknown":
                raise NetworkError("the final response was not confirmed", transient=True)

        try:
            self._link.persist(attempt)
        except ApiError as error:
            if error.status not in _assumed.RESPONSE_REFUSED:
                raise
            return Closed(response["outcome"], f"the final response is refused ({error})")
        return Closed(response["outcome"], "")

    def _send_progress(self, payload: JsonObject) -> bool:
        optional = self._link.optional(_assumed.PROGRESS, even_temporary=True)
        with contextlib.suppress(LeaseLost, Cancelled), optional:
            return self._append(_assumed.PROGRESS, payload) != "outcome_unknown"
        return False

    def _append(self, type: str, payload: JsonObject) -> str:
        link = self._link
        return link.delivery.append(self._id, type, payload, grant=link.grant)["outcome"]

    def _is_finished(self) -> bool:
        try:
            return is_finished(self.history().get("snapshot"))
        except LimitError:  # too long to read, so Cloud's answer to the response must decide
            return False
