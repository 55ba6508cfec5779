"""Each target takes any bytes, and raises only if a parser breaks its word.

It gives a true value if the parser accepted the input.
"""

from __future__ import annotations

import json
from typing import Any, Callable
from unittest import mock

from beeos import BeeOSError, chat
from beeos.chat._history import History
from beeos.harness._relay import read_request
from beeos.wire import _answers, _frames
from beeos.wire._json import decode
from harness_runner._acp import _protocol
from harness_runner._acp._mirror import Mirror


def terminal(data: bytes) -> object:
    frame = _frames.parse_terminal_frame(data)
    if frame:
        assert len(frame.data) <= 16_384 and (frame.kind == "input" or not frame.data)
        answer = _frames.terminal_frame(
            "error", frame.client_id, frame.terminal_id, 1, why=frame.problem
        )
        assert json.loads(answer)["type"] == "terminal.error"
    return frame and frame.kind != "malformed"


def turns(data: bytes) -> object:
    try:
        page = _answers.history_page(decode(data))
        rows = History().read(lambda cursor: page, "c", "own", 20).last_turns()
    except BeeOSError:
        return None
    for turn in (chat.Turn(row, mock.sentinel.caller) for row in rows):
        assert turn.role in ("user", "assistant") and isinstance(turn.text, str)
        assert all(isinstance(each, dict) for each in (*turn.parts, *turn.attachments))
    return rows


class _Shown:
    """Stands for a reply and its tools, and takes only what they take."""

    text = ""

    def write(self, text: str) -> None:
        assert isinstance(text, str)

    think = write

    def tool(self, name: str, arguments: Any) -> _Shown:
        self.write(name)
        return self

    def result(self, *values: Any, **options: Any) -> None:
        assert values

    set_name = set_arguments = attach = result


def acp(data: bytes) -> object:
    whole, halved, middle = _protocol.Lines(400), _protocol.Lines(400), len(data) // 2
    messages = [message for message, _ in whole.feed(data)]
    again = [each for half in (data[:middle], data[middle:]) for each, _ in halved.feed(half)]
    assert repr(messages) == repr(again)  # however the pipe cuts it
    reply: Any = _Shown()
    mirror = Mirror(reply, {})
    for message in messages:
        params = message.get("params")
        answer = {"id": message.get("id"), "result": _protocol.permission(params, "reject_once")}
        assert _protocol.line_of(answer).count(b"\n") == 1
        _protocol.models_in(message.get("result"))
        mirror.show(_protocol.at(params, "update"))
    return messages


def relay(data: bytes) -> object:
    try:
        request = read_request(data)
    except BeeOSError:
        return None
    assert request["do"] == "status" or request["text"].encode(errors="replace")
    return request


def _update(kind: str, **fields: Any) -> Any:
    return {"method": "session/update", "params": {"update": {"sessionUpdate": kind, **fields}}}


_FRAME = {"protocolVersion": 1, "clientId": "c", "terminalId": "t", "clientSequence": "1"}
_TEXT = {"type": "text", "text": "a"}
_ROW = {"conversation_id": "c", "sender": "s", "body": "", "state": "", "history_generation": "0"}
_ROWS: list[Any] = [
    {
        "id": "1",
        "offset": "1",
        "type": "chat_message",
        "content": {"files": ["u"], "parts": [_TEXT]},
    },
    {"id": "2", "offset": 2, "type": "agent_reply", "reply_to": "1", "parts": [{"file_url": "u"}]},
    {"id": "own", "offset": "3", "type": "chat_message", "content": None},
]
_CHOICES = {"id": "m", "category": "model", "options": [{"options": [{"value": "v"}]}]}
_DIFF = {"type": "diff", "path": "p", "newText": "n"}

# Each target, with well-formed inputs to start from.
TARGETS: dict[str, tuple[Callable[[bytes], object], list[Any]]] = {
    "terminal": (
        terminal,
        [
            {"type": "terminal.open", **_FRAME, "columns": 80, "rows": 24},
            {"type": "terminal.input", **_FRAME, "data": "bHM=", "encoding": "base64"},
            {"type": "terminal.resume", **_FRAME, "lastServerSequence": "0"},
        ],
    ),
    "turns": (
        turns,
        [{"messages": [{**_ROW, **row} for row in _ROWS], "has_more": False, "next_cursor": "n"}],
    ),
    "acp": (
        acp,
        [
            {"id": 1, "result": {"configOptions": [_CHOICES]}},
            {
                "id": 0,
                "method": "m",
                "params": {"options": [{"kind": "reject_once", "optionId": "o"}]},
            },
            _update("agent_message_chunk", content={"data": "YQ==", "mimeType": "image/png"}),
            _update("agent_thought_chunk", content=_TEXT),
            _update(
                "tool_call", toolCallId="t", status="failed", content=[_DIFF, {"content": _TEXT}]
            ),
        ],
    ),
    "relay": (
        relay,
        [{"do": "send", "conversation": "c", "text": "t", "id": "i"}, {"do": "status"}],
    ),
}
