"""One use of a tool, shown in a reply."""

from __future__ import annotations

import contextlib
import uuid
from typing import Any

from ..errors import BeeOSError, LimitError
from ..wire._clip import clip_json, clip_text
from ..wire._json import MAX_DEPTH, decode, encode
from ._draft import Draft
from ._stream import Stream

MAX_SHOWN = 64 << 10  # bytes of one tool's arguments, or of its result
_MAX_NAME = 800  # bytes, which is 200 characters of any script
_DEPTH = MAX_DEPTH - 3  # they lie in a part, in the list of a patch


class Tool:
    """`reply.tool` makes these. In a `with` block, an exception marks the tool as failed.

    Arguments and results are copied at the call. What is large is clipped, and ever more so as
    the reply's parts fill up.
    """

    def __init__(self, stream: Stream, name: str, arguments: Any) -> None:
        self.id = f"tool-{uuid.uuid4().hex[:12]}"
        self._stream = stream
        self._use: Any = {
            "type": "tool_use",
            "id": self.id,
            "name": clip_text(str(name), _MAX_NAME),
        }
        self._use["state"] = "streaming"
        # The places of its two parts. A tool that finds the reply full is not shown at all.
        self._use_index: int | None = None
        self._result_index: int | None = None
        self.set_arguments(arguments)

    def set_name(self, name: str) -> None:
        """Replace the name, for an agent that describes a call only once it knows more."""
        self._use["name"] = str(name)[:200]
        self.set_arguments(None)

    def set_arguments(self, arguments: Any) -> None:
        """Replace the arguments, for a model that sends them after the name."""
        shown = _as_json(arguments)
        with self._stream.editing() as draft:
            if arguments is not None:
                self._use["arguments"] = _clipped(shown, draft)
            self._show_use(draft)

    def result(self, content: Any, *, is_error: bool = False) -> None:
        """Show the result, which is text or JSON, and mark the tool as done."""
        shown = _as_json(content)
        with self._stream.editing() as draft:
            self._use["state"] = "done"
            self._show_use(draft)
            part: Any = {"type": "tool_result", "tool_use_id": self.id}
            part["content"] = _clipped(shown, draft)
            if is_error:
                part["is_error"] = True
            if self._use_index is not None:
                with contextlib.suppress(LimitError):  # showing a tool never fails a reply
                    self._result_index = draft.put_part(part, self._result_index)

    def __enter__(self) -> Tool:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._result_index is not None:
            return
        with contextlib.suppress(BeeOSError):  # a reply that has ended has marked it already
            if kind:
                self.result("The tool failed.", is_error=True)  # its own words may hold secrets
            else:
                self._use["state"] = "done"
                self.set_arguments(None)

    def _show_use(self, draft: Draft) -> None:
        with contextlib.suppress(LimitError):  # showing a tool never fails a reply
            if self._use_index is not None or draft.parts.room:
                self._use_index = draft.put_part(self._use, self._use_index)
            else:
                draft.parts.leave_out_tool()


def _as_json(value: Any) -> Any:
    """A copy that later changes cannot reach. What has no form in JSON becomes its text."""
    with contextlib.suppress(BeeOSError):
        return decode(encode(value, _DEPTH), exact=True)
    from ._plain import plain

    try:
        return decode(encode(plain(value, _DEPTH)), exact=True)
    except Exception:  # a model's own serializer may raise anything
        return str(value)


def _clipped(value: Any, draft: Draft) -> Any:
    return clip_json(value, min(MAX_SHOWN, draft.parts.room // 8))
