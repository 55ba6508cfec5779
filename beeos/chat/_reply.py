"""The public face of a streaming message."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from typing_extensions import get_args

from .._net.caller import HttpClient
from .._runtime.face import Face, core_of
from ..errors import BeeOSError, ConfigError
from ..wire import _assumed
from ..wire._types import FilePart, Message, Part, StopReason
from ._stream import Stream

if TYPE_CHECKING:
    from ..gateway._transfer import Source
    from ._tool import Tool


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
        self._core.write(text)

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

    def think(self, text: str) -> None:
        """Add to the thinking part, which is done once other output starts or the reply ends."""
        with self._core.editing() as draft:
            draft.think(text or "")

    def tool(self, name: str, arguments: Any = None) -> Tool:
        """Show a tool in use: `with reply.tool(name, arguments) as tool: tool.result(x)`."""
        from ._tool import Tool

        return Tool(self._core, name, arguments)

    def attach(
        self, source: Source, *, name: str | None = None, mime_type: str | None = None
    ) -> int:
        """Upload a path, bytes or an open file, which waits for Cloud, and add it as a part."""
        from ..gateway._files import Files

        size = 0

        def count(done: int, total: int | None) -> None:
            nonlocal size
            size = done

        with self._core.editing():  # refuse now what could not be added afterwards
            files = Files(self._core.caller_while_open())
        sent = files.upload(source, file_name=name, mime_type=mime_type, progress=count)
        part: FilePart = {"type": "file", "url": sent["uri"], "mime_type": sent["mimeType"]}
        return self.add_part({**part, "name": sent["fileName"], "size": size})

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
