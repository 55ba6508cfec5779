"""A turn as the chat sees it: the agent's updates, and the files that it sends."""

from __future__ import annotations

import base64
import contextlib
import mimetypes
import threading
import time
from typing import IO, Any, Callable

from beeos import BeeOSError
from beeos.chat import Reply, Tool

from .._escapes import LATEST_OUTPUT, MARK
from ._connection import Request
from ._protocol import at, block_text, list_at, text_at
from ._tools import ToolCall

SHOWN = ("agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan")

_MAX_TOOLS = 1_000
OUTPUT_INTERVAL = 1.0  # seconds between two sights of what running tools have put out
_BOXES = {"completed": "[x]", "in_progress": "[~]"}


class Turn:
    """One prompt to the agent, which may span several replies.

    A worker follows it, and the threads of the runner's own tools send files to it. `_attaching`
    is held during an upload, so that no question ends the reply under it.
    """

    def __init__(self, request: Request, reply: Reply, open_message: Callable[[], Reply]) -> None:
        self.request, self._open_message = request, open_message
        self.reply: Reply | None = reply  # None while a question is open
        self.calls: dict[str, ToolCall] = {}
        self.is_blank = True  # the agent has shown nothing and asked nothing
        self.is_over = False
        self.allowed: set[str] = set()  # the ids of the calls that were asked about and allowed
        self.on_trial: dict[str, tuple[str, bytes]] = {}  # `always` for a call with no input yet
        self._attaching, self._claiming = threading.Lock(), threading.Lock()
        self._claimed: set[str] = set()

    @property
    def runs_a_tool(self) -> bool:
        return not all(call.is_over for call in list(self.calls.values()))

    def note(self, update: Any) -> None:
        """Take an update that no reply shows."""
        if name_of(update) and len(self.calls) < _MAX_TOOLS:
            self.calls.setdefault(name_of(update), ToolCall()).update(update)

    def claim(self, tool: str, arguments: Any, *, trusts_title: bool) -> bool:
        """Whether the agent has reported this call of our own tools here. A report counts once."""
        with self._claiming:
            for name, call in list(self.calls.items()):
                may_run = (self.reply or self.is_over or name in self.allowed) and not call.is_over
                given = call.arguments, at(call.arguments, "arguments")  # Codex wraps them
                fits = trusts_title if call.arguments is None else arguments in given
                is_named = _letters(tool) in _letters(call.title)
                if may_run and fits and is_named and name not in self._claimed:
                    self._claimed.add(name)
                    return True
        return False

    def attach(self, file: IO[bytes], name: str) -> None:
        with self._attaching:
            if self.is_over:
                raise BeeOSError("the turn has ended")
            if reply := self.reply:
                reply.attach(file, name=name)
                return
        with self._open_message() as message:  # another of its tools waits for an answer
            message.attach(file, name=name)

    def leave_reply(self) -> None:
        """Waits for a file that is on its way, which a Stop cuts short."""
        with self._attaching:
            self.reply = None


class Mirror:
    """Shows updates in one reply, for one thread. `calls` is what the turn knows of its tools."""

    def __init__(self, reply: Reply, calls: dict[str, ToolCall]) -> None:
        self._reply, self._calls = reply, calls
        self._tools: dict[str, Tool] = {}  # those that this reply shows
        self._plan: Tool | None = None
        self._message_id = ""
        self._is_after_tool = self._has_left_out_tools = False
        self._last_text = ""
        self._behind: set[str] = set()  # the tools whose latest output is not shown yet
        self._output_due = time.monotonic()

    def show(self, update: Any) -> None:
        kind, content = at(update, "sessionUpdate"), at(update, "content")
        if kind == "agent_message_chunk":
            self._say(content, text_at(update, "messageId"))
        elif kind == "agent_thought_chunk":
            self._reply.think(block_text(content))
        elif kind in ("tool_call", "tool_call_update"):
            self.use(update)
        elif kind == "plan":
            self._plan = self._plan or self._reply.tool("Plan")
            self._plan.result("\n".join(map(_checklist_line, list_at(update, "entries"))))

    def use(self, update: Any) -> ToolCall:
        """Take an update of a tool call, and give all that is known of that call."""
        name = name_of(update)
        call = self._calls.get(name) or ToolCall()
        call.update(update)
        if name in self._calls or len(self._calls) < _MAX_TOOLS:
            self._calls[name] = call
            if call.tail and not call.is_over and name in self._tools:
                self._behind.add(name)
            else:
                self._show_call(name)
            for item in list_at(update, "content"):
                self._attach(at(item, "content"), call.images)
        elif not self._has_left_out_tools:
            self._has_left_out_tools = True
            self._reply.tool(MARK).result("Further tools are not shown.")
        return call

    def propose(self, update: Any) -> ToolCall:
        """As `use`, for the tool call of a permission request, which may leave arguments out."""
        if earlier := self._calls.get(name_of(update)):
            if isinstance(update, dict) and not earlier.is_over:
                update = {**update, "rawInput": earlier.revised(update).arguments}
            earlier.reopen()
        return self.use(update)

    def allow(self, update: Any) -> None:
        """Not every agent says that the tool then runs. Raises if the reply is cancelled."""
        self._reply.write("")
        self.use({"toolCallId": name_of(update), "status": "in_progress"})

    def refuse(self, update: Any, verdict: str) -> None:
        name = name_of(update)
        if name in self._calls:
            self._calls[name].verdict = verdict
            self._show_call(name)

    def go_on(self) -> None:
        """In the reply to an answer, show the tools that are running."""
        for name, call in self._calls.items():
            if call.status == "in_progress" and not call.is_over:
                self._show_call(name)

    def catch_up(self) -> float | None:
        """Show the latest output if that is due. Gives the seconds until it is, if any waits."""
        if self._behind and time.monotonic() >= self._output_due:
            self._output_due = time.monotonic() + OUTPUT_INTERVAL
            for name in list(self._behind):
                self._show_call(name)
        return self._output_due - time.monotonic() if self._behind else None

    def leave_unfinished(self, note: str, *, is_error: bool) -> None:
        """A tool with no result would look as if it had worked."""
        for name, tool in self._tools.items():
            if not self._calls[name].is_over:
                self._show_call(name)
                tool.result(note, is_error=is_error)

    def _say(self, block: Any, message_id: str) -> None:
        text = block_text(block)
        if self._attach(block, set()) or not text:
            return
        is_new = message_id and self._message_id and message_id != self._message_id
        ends_a_sentence = self._is_after_tool and self._last_text.endswith((".", ":"))
        if self._last_text and (is_new or (ends_a_sentence and text[0].strip())):
            self._reply.write("\n\n")
        self._reply.write(text)
        self._message_id = message_id or self._message_id
        self._last_text, self._is_after_tool = text, False

    def _show_call(self, name: str) -> None:
        call, tool = self._calls[name], self._tools.get(name)
        self._behind.discard(name)
        if tool is None:
            tool = self._tools[name] = self._reply.tool(call.title or "tool", _arguments(call))
            self._is_after_tool = True
        else:
            tool.set_name(call.title or "tool")
            arguments = _arguments(call)  # None would leave its output there
            tool.set_arguments({} if arguments is None and call.tail else arguments)
        if call.is_over:
            tool.result(call.result, is_error=bool(call.verdict) or call.status == "failed")

    def _attach(self, block: Any, attached: set[int]) -> bool:
        """Attach a block that holds a file's bytes, once. False for any other block."""
        data = text_at(block, "data") or text_at(block, "resource", "blob")
        if data and hash(data) not in attached:
            attached.add(hash(data))
            kind = text_at(block, "mimeType") or text_at(block, "resource", "mimeType")
            name = f"{kind.partition('/')[0] or 'file'}{mimetypes.guess_extension(kind) or ''}"
            with contextlib.suppress(ValueError):  # not base64
                self._reply.attach(base64.b64decode(data), name=name, mime_type=kind or None)
        return bool(data)


def name_of(update: Any) -> str:
    return text_at(update, "toolCallId")[:200]


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _arguments(call: ToolCall) -> Any:
    """Output so far stands among them, because a tool that has a result counts as finished."""
    if call.is_over or not call.tail:
        return call.arguments
    given = call.arguments or {}
    return {LATEST_OUTPUT: call.latest, **(given if isinstance(given, dict) else {"input": given})}


def _checklist_line(entry: Any) -> str:
    return f"- {_BOXES.get(text_at(entry, 'status'), '[ ]')} {text_at(entry, 'content')}"
