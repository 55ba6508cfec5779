"""The terminal's JSON frames. That the bridge relays them to a harness is assumed."""

from __future__ import annotations

import base64
import re
from typing import Any, NamedTuple

from ..errors import BeeOSError, ProtocolError
from ._json import as_object, decode, encode, present, utf8

_MAX_FRAME, _MAX_INPUT, _MAX_ID = 1 << 20, 16_384, 256
_INBOUND = ("open", "resume", "input", "resize", "ping", "close")
_NAMES_A_FRAME = re.compile(rb'"type"\s{0,9}:\s{0,9}"terminal\.')


class Frame(NamedTuple):
    kind: str  # what follows "terminal.", or "malformed"
    client_id: str = ""
    terminal_id: str = ""
    data: bytes = b""
    size: tuple[int, int] | None = None  # columns and rows
    last_seen: int = 0  # of a resume
    problem: str = ""


def read(message: bytes) -> Frame | None:
    """Read a message as a frame, or give None if it is raw keystrokes.

    A broken frame is given as "malformed", so that it is never typed into the shell.
    """
    if not message.lstrip().startswith(b"{"):
        return None
    try:
        if len(message) > _MAX_FRAME:
            raise ProtocolError("a frame holds at most 1 MiB")
        fields = as_object(decode(message))
    except BeeOSError as error:
        problem = str(error).replace("the answer", "the frame")
        return Frame("malformed", problem=problem) if _NAMES_A_FRAME.search(message) else None
    family, dot, kind = str(fields.get("type")).partition(".")
    if (family, dot) != ("terminal", "."):
        return None
    ids = _id(fields.get("clientId")), _id(fields.get("terminalId"))
    try:
        return _checked(Frame(kind, *ids), fields)
    except ProtocolError as error:
        return Frame("malformed", *ids, problem=str(error))


def write(kind: str, client_id: str, terminal_id: str, sequence: int, **fields: Any) -> str:
    head = {"type": f"terminal.{kind}", "protocolVersion": 1, "clientId": client_id}
    head.update(terminalId=terminal_id, sequence=str(sequence))
    return encode({**head, **present(**fields)}).decode()


def _checked(frame: Frame, fields: dict[str, Any]) -> Frame:
    if frame.kind not in _INBOUND:
        raise ProtocolError(f"type must be terminal. and one of {', '.join(_INBOUND)}")
    if str(fields.get("protocolVersion")) != "1":
        raise ProtocolError("protocolVersion must be 1")
    unnamed_open = frame.kind == "open" and fields.get("terminalId") in (None, "")
    if not (frame.client_id and (frame.terminal_id or unnamed_open)):
        raise ProtocolError(f"clientId and terminalId must be text of 1 to {_MAX_ID} characters")
    _sequence(fields, "clientSequence")
    if frame.kind == "input":
        return frame._replace(data=_input(fields))
    if frame.kind == "resume":
        return frame._replace(last_seen=_sequence(fields, "lastServerSequence"))
    if frame.kind in ("open", "resize"):
        given = {"columns": 80, "rows": 24, **present(**fields)} if frame.kind == "open" else fields
        size: Any = given.get("columns"), given.get("rows")
        if not all(type(count) is int and 1 <= count <= 1_000 for count in size):
            raise ProtocolError("columns and rows must be whole numbers from 1 to 1000")
        return frame._replace(size=size)
    return frame


def _id(value: Any) -> str:
    return value if isinstance(value, str) and len(value) <= _MAX_ID else ""


def _sequence(fields: dict[str, Any], name: str) -> int:
    text = str(fields.get(name))
    if not re.fullmatch("[0-9]{1,20}", text) or int(text) >= 2**64:
        raise ProtocolError(f"{name} must be a decimal string within 64 bits")
    return int(text)


def _input(fields: dict[str, Any]) -> bytes:
    text, encoding = fields.get("data"), fields.get("encoding", "utf8")
    if not isinstance(text, str) or encoding not in ("utf8", "base64"):
        raise ProtocolError("data must be text, and encoding utf8 or base64")
    try:
        data = utf8(text) if encoding == "utf8" else base64.b64decode(text, validate=True)
    except ValueError:
        raise ProtocolError("data is not base64") from None
    if len(data) > _MAX_INPUT:
        raise ProtocolError(f"data holds at most {_MAX_INPUT} bytes")
    return data
