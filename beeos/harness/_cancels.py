"""Finding the prompt that a cancel means, even one that has not been delivered yet.

A cancel can outrun its prompt, over the realtime socket or past a redelivery, so the newest are
remembered. The reader, the realtime socket and background threads come here. The lock guards
what is remembered, and nothing else is called while it is held.
"""

from __future__ import annotations

import threading
from collections import OrderedDict

from .._runtime.clock import steady
from ..wire import _assumed
from ._operation import Operation
from ._roster import Roster

_REMEMBERED = 1_024


class Cancels:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._lock = threading.Lock()
        # When each came, by its conversation (None for any) and the message that it names.
        self._remembered: OrderedDict[tuple[str | None, str], float] = OrderedDict()
        self.remembered_since = steady()  # none that came later has been forgotten

    def cancel(self, conversation_id: str | None, target: str | None) -> bool:
        """Cancel the prompt that `target` names, or else the conversation's running one."""
        if target:
            with self._lock:
                self._remembered[conversation_id, target] = steady()
                if len(self._remembered) > _REMEMBERED:
                    _, came_at = self._remembered.popitem(last=False)
                    self.remembered_since = max(self.remembered_since, came_at)
        return self.cancel_held(conversation_id, target)

    def cancel_held(self, conversation_id: str | None, target: str | None) -> bool:
        """As `cancel`, but it is not remembered for a prompt that comes later."""
        for operation in self._roster.operations():
            prompt = operation.invocation
            if not prompt.reply_id or conversation_id not in _conversations(operation):
                continue
            if not target or target in _assumed.prompt_ids(prompt):
                return _stop(operation)
        return False

    def apply_to(self, operation: Operation) -> None:
        """Cancel a prompt that has just come, if its cancel came first."""
        if not (self._remembered and operation.invocation.reply_id):
            return
        ids = [each for each in _assumed.prompt_ids(operation.invocation) if isinstance(each, str)]
        names = [(place, each) for place in _conversations(operation) for each in ids]
        with self._lock:
            is_cancelled = any(name in self._remembered for name in names)
        if is_cancelled:
            _stop(operation)


def _conversations(operation: Operation) -> list[str | None]:
    """The ways in which a cancel may name this prompt's conversation."""
    return [None, *_assumed.conversation_names(operation.invocation)]


def _stop(operation: Operation) -> bool:
    return operation.fail("OPERATION_CANCELLED", "the prompt was cancelled")
