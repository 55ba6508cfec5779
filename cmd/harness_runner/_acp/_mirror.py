"""Showing a turn's updates in the reply."""

from __future__ import annotations

import base64
import contextlib
import mimetypes
from dataclasses import dataclass
from typing import Any

from beeos.chat import Reply, Tool

from ._protocol import at, block_text, list_at, text_at, tool_text

_MAX_TOOLS = 1_000
_MAX_RESULT = 70_000  # characters, which is more than a reply shows of one result


@dataclass
class _Use:
    tool: Tool
    status: str = "pending"
    result: str = ""


class Mirror:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._uses: dict[str, _Use] = {}
        self._after_tool = False

    def show(self, update: Any) -> None:
        kind, content = at(update, "sessionUpdate"), at(update, "content")
        if kind == "agent_message_chunk":
            self._say(content)
        elif kind == "agent_thought_chunk":
            self._reply.think(block_text(content))
        elif kind in ("tool_call", "tool_call_update"):
            self._use(update)

    def _say(self, block: Any) -> None:
        data = text_at(block, "data") or text_at(block, "resource", "blob")
        if data:
            kind = text_at(block, "mimeType") or text_at(block, "resource", "mimeType")
            name = f"{kind.partition('/')[0] or 'file'}{mimetypes.guess_extension(kind) or ''}"
            with contextlib.suppress(ValueError):  # not base64
                self._reply.attach(base64.b64decode(data), name=name, mime_type=kind or None)
        elif text := block_text(block):
            if self._after_tool and text[0].strip() and self._reply.text.endswith((".", ":")):
                self._reply.write("\n\n")  # or two sentences would run together
            self._after_tool = False
            self._reply.write(text)

    def _use(self, update: Any) -> None:
        """Each update holds only what has changed."""
        name, arguments = text_at(update, "toolCallId")[:200], at(update, "rawInput")
        use = self._uses.get(name)
        if use is None:
            if len(self._uses) >= _MAX_TOOLS:
                return
            title = text_at(update, "title") or text_at(update, "kind") or "tool"
            use = self._uses[name] = _Use(self._reply.tool(title, arguments))
            self._after_tool = True
        elif arguments is not None:
            use.tool.set_arguments(arguments)
        use.status = text_at(update, "status")[:20] or use.status
        use.result = tool_text(list_at(update, "content"))[:_MAX_RESULT] or use.result
        if use.status in ("completed", "failed"):
            result = use.result or at(update, "rawOutput") or ""
            use.tool.result(result, is_error=use.status == "failed")
