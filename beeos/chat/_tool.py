"""One use of a tool, shown in a reply."""

from __future__ import annotations

import contextlib
import uuid
from typing import Any

from ..errors import BeeOSError
from ..wire._json import encode
from ._stream import Stream

MAX_SHOWN = 64 << 10  # bytes of one tool's arguments, or of its result


class Tool:
    """`reply.tool` makes these. In a `with` block, an exception marks the tool as failed.

    What is large is clipped, and ever more so as the reply's parts fill up.
    """

    def __init__(self, stream: Stream, name: str, arguments: Any) -> None:
        self.id = f"tool-{uuid.uuid4().hex[:12]}"
        self._stream, self._has_result = stream, False
        self._use: Any = {"type": "tool_use", "id": self.id, "name": str(name)[:200]}
        self._use["state"] = "streaming"
        self._indexes: dict[str, int] = {}  # by the type of the part
        self.set_arguments(arguments)

    def set_arguments(self, arguments: Any) -> None:
        """Replace the arguments, for a model that sends them after the name."""
        if arguments is not None:
            self._use["arguments"] = self._clipped(arguments)
        self._show(self._use)

    def result(self, content: Any, *, is_error: bool = False) -> None:
        """Show the result, which is text or JSON, and mark the tool as done."""
        self._has_result, self._use["state"] = True, "done"
        self._show(self._use)
        part = {"type": "tool_result", "tool_use_id": self.id, "content": self._clipped(content)}
        self._show({**part, "is_error": True} if is_error else part)

    def __enter__(self) -> Tool:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._use["state"] = "done"
        with contextlib.suppress(BeeOSError):  # a reply that has ended has marked it already
            if kind and not self._has_result:
                self.result("The tool failed.", is_error=True)  # its own words may hold secrets
            elif not self._has_result:
                self._show(self._use)

    def _show(self, part: Any) -> None:
        with self._stream.editing() as draft:
            index = self._indexes.get(part["type"])
            if index is not None or draft.parts.room or (self._indexes and self._has_result):
                self._indexes[part["type"]] = draft.put_part(part, index)

    def _clipped(self, value: Any) -> Any:
        limit = min(MAX_SHOWN, self._stream.parts_room // 8)
        try:
            data = encode(value)
            if len(data) <= limit:
                return value
            text = value if isinstance(value, str) else data.decode()
        except BeeOSError:  # not JSON
            text = str(value)
        kept = text[:limit]
        while kept and len(encode(kept)) > limit:
            kept = kept[: len(kept) * 3 // 4]
        return kept if kept == text else f"{kept}… (clipped)"
