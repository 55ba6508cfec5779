"""The protocol's messages, with no I/O. Whatever an agent sends is read without raising."""

from __future__ import annotations

import json
import re
from typing import Any, Dict, Iterator, NamedTuple

from .._escapes import MARK

Json = Dict[str, Any]

VERSION = 1
HELLO = {
    "protocolVersion": VERSION,
    "clientCapabilities": {
        "fs": {"readTextFile": False, "writeTextFile": False},
        "terminal": False,
    },
}
LOGIN_NEEDED = -32000
NO_SUCH_METHOD = {"error": {"code": -32601, "message": "Method not found"}}
PERMISSION = "session/request_permission"
MAX_LINE = 16 << 20

_HEAD = re.compile(
    rb'\s*\{(?=.{0,80}?"id" *: *(\d{1,18}|"[\w-]{0,64}"))(?=.{0,80}?"(method|result|error)" *:)'
)
_UPDATE = re.compile(rb'(?=.*?"session/update").*?"sessionId" *: *"([ !#-~]+)"')


def at(value: Any, *names: str) -> Any:
    """What lies at this path of objects, or None."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def text_at(value: Any, *names: str) -> str:
    found = at(value, *names)
    return found if isinstance(found, str) else ""


def list_at(value: Any, *names: str) -> list[Any]:
    found = at(value, *names)
    return found if isinstance(found, list) else []


def line_of(message: Json) -> bytes:
    text = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace") + b"\n"


class Lines:
    """Bytes in; each message out with its line. Lines that are no message are skipped."""

    def __init__(self, limit: int = MAX_LINE) -> None:
        self._limit, self._line, self._skipping = limit, bytearray(), False

    def feed(self, data: bytes) -> Iterator[tuple[Json, bytearray]]:
        pieces = data.split(b"\n")
        for number, piece in enumerate(pieces, 1):
            is_whole = number < len(pieces)
            if not self._skipping:
                self._line += piece
                self._skipping = len(self._line) > self._limit
                if self._skipping or is_whole:
                    line, self._line = self._line, bytearray()
                    message = _stand_in(line) if self._skipping else message_in(line)
                    if message:
                        yield message, line
                    elif self._skipping and (mark := _mark_in_place_of(line)):
                        yield mark, bytearray(line_of(mark))
            self._skipping &= not is_whole


def message_in(line: bytearray) -> Json | None:
    try:
        message = json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return _stand_in(line)
    is_message = isinstance(message, dict) and message.keys() & {"method", "result", "error"}
    return message if is_message and isinstance(message.get("id", 0), (int, str)) else None


def _mark_in_place_of(line: bytearray) -> Json | None:
    """For an update that is too long, text that shows its session's user the gap."""
    session = _UPDATE.match(line[:256])
    if not session:
        return None
    content = {"type": "text", "text": f"\n{MARK}\n"}
    update = {"sessionUpdate": "agent_message_chunk", "content": content}
    params = {"sessionId": session[1].decode(), "update": update}
    return {"method": "session/update", "params": params}


def _stand_in(line: bytearray) -> Json | None:
    """For a request or an answer that cannot be read, since one side would wait for ever."""
    head = _HEAD.match(line[:256])
    if not head:
        return None
    name = head[1].decode()
    number = int(name) if name.isdigit() else name.strip('"')
    if head[2] == b"method":
        return {"id": number, "method": "(unreadable)"}
    return {"id": number, "error": {"message": "its answer is too long or malformed"}}


def permission(params: Any, kind: str | None) -> Json:
    """The answer that picks the option of this kind. Ids and order differ between agents."""
    for option in list_at(params, "options") if kind else ():
        if at(option, "kind") == kind and isinstance(at(option, "optionId"), str):
            return {"outcome": {"outcome": "selected", "optionId": option["optionId"]}}
    return {"outcome": {"outcome": "cancelled"}}


class Models(NamedTuple):
    """A session's choice of model."""

    option_id: str | None  # None if the agent lists them in `models`, the protocol's older way
    current: str
    names: dict[str, str]  # by id

    def request_for(self, session_id: str, model: str) -> tuple[str, Json]:
        """The method and parameters that choose a model."""
        if self.option_id is None:
            return "session/set_model", {"sessionId": session_id, "modelId": model}
        return _set_option(session_id, self.option_id, model)


def models_in(result: Any) -> Models | None:
    for option in list_at(result, "configOptions"):
        if at(option, "category") == "model":
            names = _names(_choices(option), "value")
            return Models(text_at(option, "id"), text_at(option, "currentValue"), names)
    names = _names(list_at(result, "models", "availableModels"), "modelId")
    return Models(None, text_at(result, "models", "currentModelId"), names) if names else None


class Mode(NamedTuple):
    id: str
    name: str
    option_id: str | None  # of the config option that chooses it, if one does

    def request_for(self, session_id: str) -> tuple[str, Json]:
        """The method and parameters that choose this mode."""
        if self.option_id is None:
            return "session/set_mode", {"sessionId": session_id, "modeId": self.id}
        return _set_option(session_id, self.option_id, self.id)


def modes_in(result: Any) -> list[Mode]:
    """The protocol has two ways to list them."""
    listed = list_at(result, "modes", "availableModes")
    modes = [Mode(text_at(each, "id"), text_at(each, "name"), None) for each in listed]
    for option in list_at(result, "configOptions"):
        for each in _choices(option) if at(option, "category") == "mode" else ():
            modes.append(Mode(text_at(each, "value"), text_at(each, "name"), text_at(option, "id")))
    return modes


def _set_option(session_id: str, option_id: str, value: str) -> tuple[str, Json]:
    choice = {"sessionId": session_id, "configId": option_id, "value": value}
    return "session/set_config_option", choice


def _choices(option: Any) -> list[Any]:
    """A config option lists its choices, or groups of them."""
    listed = list_at(option, "options")
    return [one for each in listed for one in list_at(each, "options") or [each]]


def _names(choices: list[Any], key: str) -> dict[str, str]:
    named = ((text_at(each, key), text_at(each, "name")) for each in choices)
    return {value: name or value for value, name in named if value}


def block_text(block: Any) -> str:
    """What can be shown of a content block as text."""
    if at(block, "type") == "resource_link":
        return f"[{text_at(block, 'name')}]({text_at(block, 'uri')})"
    return text_at(block, "text") or text_at(block, "resource", "text")
