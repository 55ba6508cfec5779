"""The public face of a streaming message."""

from __future__ import annotations

import contextlib

from typing_extensions import get_args

from .._face import Face, core_of
from .._net.caller import HttpClient
from ..errors import BeeOSError, ConfigError
from ..wire import _assumed
from ..wire._types import Message, Part, StopReason
from ._stream import Stream


class Reply(Face[Stream]):
    """A message that is being written. Any thread may write to it.

    Writing raises ReplyClosed once it has ended, and LeaseLost once its lease has. As a context
    manager it completes on leaving, or fails if the block raised.
    """

    def __init__(
        self, client: HttpClient, conversation_id: str, message_id: str, row: Message | None
    ) -> None:
        self.id = message_id
        self.conversation_id = conversation_id
        self._core = Stream(core_of(client), (conversation_id, message_id), row)

    @property
    def text(self) -> str:
        """All the text so far, sent or not."""
        return self._core.text

    def write(self, text: str) -> None:
        """Add text. This waits for the network only while over 1 MiB is unsent."""
        with self._core.editing() as draft:
            draft.append(text)

    def set_body(self, text: str) -> None:
        """Replace all the text."""
        with self._core.editing() as draft:
            draft.replace(text)

    def add_part(self, part: Part) -> int:
        """Add a typed part, and return its index for `set_part`."""
        with self._core.editing() as draft:
            return draft.put_part(part, None)

    def set_part(self, index: int, part: Part) -> None:
        """Replace the part that `add_part` gave this index."""
        with self._core.editing() as draft:
            draft.put_part(part, index)

    def flush(self) -> None:
        """Wait until Cloud has all that was written."""
        self._core.flush()

    def complete(self, stop_reason: StopReason = "end_turn") -> None:
        """End the reply, and wait until Cloud has all of it. The first ending stands."""
        self._end("completed", stop_reason)

    def fail(self, stop_reason: StopReason = "error") -> None:
        """End as failed, keeping the text, and wait until Cloud has that."""
        self._end("failed", stop_reason)

    def cancel(self) -> None:
        """End as stopped by the user, keeping the text, and wait until Cloud has that."""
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

    def _end(self, state: str, stop_reason: str, text: str = "") -> None:
        if stop_reason not in get_args(StopReason):
            raise ConfigError(f"stop_reason must be one of: {', '.join(get_args(StopReason))}")
        self._core.add_last(text)
        self._core.seal(_assumed.Ending(state, stop_reason))
        self._core.deliver()
