"""One use of a tool, shown in a reply."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import enum
import itertools
import math
import uuid
from collections import deque
from collections.abc import Mapping, Set
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, Callable, ContextManager

from ..errors import BeeOSError, LimitError
from ..wire._json import MARK, MAX_DEPTH, clip_json, clip_text, decode, encode
from ._draft import Draft

MAX_SHOWN = 64 << 10  # bytes of one tool's arguments, or of its result
_MAX_NAME = 800  # bytes, which is 200 characters of any script
_DEPTH = MAX_DEPTH - 3  # they lie in a part, in the list of a patch


class Tool:
    """`reply.tool` makes these. In a `with` block, an exception marks the tool as failed.

    Arguments and results are copied at the call. What is large is clipped, and ever more so as
    the reply's parts fill up.
    """

    def __init__(
        self, editing: Callable[[], ContextManager[Draft]], name: str, arguments: Any
    ) -> None:
        self.id = f"tool-{uuid.uuid4().hex[:12]}"
        self._editing = editing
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
        self._use["name"] = clip_text(str(name), _MAX_NAME)
        self.set_arguments(None)

    def set_arguments(self, arguments: Any) -> None:
        """Replace the arguments, for a model that sends them after the name."""
        shown = _as_json(arguments)
        with self._editing() as draft:
            if arguments is not None:
                self._use["arguments"] = _clipped(shown, draft)
            self._show_use(draft)

    def result(self, content: Any, *, is_error: bool = False) -> None:
        """Show the result, which is text or JSON, and mark the tool as done."""
        shown = _as_json(content)
        with self._editing() as draft:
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


def _clipped(value: Any, draft: Draft) -> Any:
    return clip_json(value, min(MAX_SHOWN, draft.parts.room // 8))


def _as_json(value: Any) -> Any:
    """A copy that later changes cannot reach, and that ends soon after it is too large to show."""
    room = MAX_SHOWN  # each value takes from it no more than the bytes of its JSON

    def copy(value: Any, within: tuple[int, ...]) -> Any:
        """`within` has the ids of the objects that hold this one."""
        nonlocal room
        room -= 1
        if id(value) in within:
            return MARK
        within, value = (*within, id(value)), _opened(value)
        if not isinstance(value, (Mapping, Set, list, tuple, deque)):
            value = _scalar(value)
            room -= len(value) if isinstance(value, str) else 0
            return value
        if len(within) > _DEPTH:
            return MARK
        kept = itertools.takewhile(lambda _: room >= 0, value)
        if isinstance(value, Mapping):
            return {_key(copy(key, within)): copy(value[key], within) for key in kept}
        items = [copy(item, within) for item in kept]
        return sorted(items, key=str) if isinstance(value, Set) else items

    try:
        return decode(encode(copy(value, ())), exact=True)
    except Exception:  # a model's own serializer may raise anything
        return f"<{type(value).__name__}>"


def _opened(value: Any) -> Any:
    """What an enum, a model or a record holds. Models are known by their methods."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _opened(value.value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(kind, "model_dump"):  # pydantic 2
        return value.model_dump()
    if hasattr(kind, "__fields__") and hasattr(kind, "dict"):  # pydantic 1
        return value.dict()
    if dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__"):
        # A field is often kept out of the repr because it is a secret.
        fields = (
            dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else kind.__attrs_attrs__
        )
        return {field.name: getattr(value, field.name, None) for field in fields if field.repr}
    return value


def _scalar(value: Any) -> Any:
    """What has no form in JSON becomes its text."""
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (str, bytes, bytearray)):
        return str(value[: MAX_SHOWN + 1])
    is_number = (isinstance(value, float) and math.isfinite(value)) or (
        isinstance(value, Decimal) and value.is_finite()
    )
    return value if is_number or value is None or isinstance(value, int) else str(value)


def _key(key: Any) -> Any:
    return str(key) if isinstance(key, (Decimal, list, dict)) else key
