"""The terminal's and the canvas's URLs and frames."""

from __future__ import annotations

import base64
import re
import uuid
from typing import Any, NamedTuple, cast
from urllib.parse import urlencode

from ..errors import BeeOSError, ConfigError, LimitError, ProtocolError
from ..keys import Key
from ._answers import Lease, present_fields
from ._json import as_object, decode, encode, json_text, present, utf8
from ._signing import b64
from ._types import TerminalFrame

CANVAS_PATH = "/ws/agent"
_TOO_BIG = 1009  # the close code for a message that is too large


def is_final_close(code: int | None) -> bool:
    """Whether the server means that we should not come back, or at least not soon.

    These are Centrifugo's codes. We assume that the terminal and the canvas use them too.
    """
    if code is None:
        return False
    return code == _TOO_BIG or 3500 <= code < 4000 or 4500 <= code < 5000


def terminal_url(bridge_url: str) -> str:
    url = bridge_url.strip().rstrip("/")
    if not url.lower().startswith(("ws://", "wss://")):
        raise ConfigError("the terminal bridge's URL must start with wss:// or ws://")
    return url + "/agent"


def terminal_auth(key: Key, lease: Lease, *, now: float, nonce: str) -> str:
    if int(lease.runtime_epoch) < 1:
        raise ProtocolError("the terminal needs a lease with a positive epoch")
    public_key = b64(key.public_key)
    authority = {
        "runtimeLeaseCredential": lease.credential,
        "handlerIdentity": lease.handler_identity,
        "runtimeEpoch": lease.runtime_epoch,
        "leaseId": lease.lease_id,
    }
    signed = "|".join(["terminal", public_key, str(int(now)), nonce, *authority.values()])
    frame = {
        "type": "agent_auth",
        "instance_id": lease.instance_id,
        "service": "terminal",
        "public_key": public_key,
        "timestamp": int(now),
        "nonce": nonce,
        "signature": b64(key.sign(signed.encode())),
    }
    return encode({**frame, **authority}).decode()


def is_auth_ok(frame: str | bytes) -> bool:
    try:
        return as_object(decode(frame)).get("type") == "auth_ok"
    except BeeOSError:
        return False


def canvas_url(relay_url: str, agent_id: str | None, token: str | None) -> str:
    scheme, _, rest = relay_url.strip().rstrip("/").rpartition("://")
    url = f"{'ws' if scheme.lower() in ('http', 'ws') else 'wss'}://{rest}"
    query = urlencode(present(agentId=agent_id, token=token))
    if not url.endswith(CANVAS_PATH):
        url += CANVAS_PATH
    return f"{url}?{query}" if query else url


def canvas_control(kind: str, canvas_id: str) -> str:
    return encode({"type": kind, "canvasId": canvas_id}).decode()


def canvas_frame(canvas_id: str, payload: bytes) -> bytes:
    try:
        name = canvas_id.encode()
    except UnicodeEncodeError:
        name = b""
    if not 1 <= len(name) <= 255:
        raise ConfigError("a canvas id is 1 to 255 bytes of UTF-8")
    if isinstance(payload, str):
        raise ConfigError("a canvas payload is bytes; encode the text first")
    return bytes([len(name)]) + name + payload


def parse_canvas_frame(frame: bytes) -> tuple[str, bytes]:
    if not frame or not 1 <= frame[0] < len(frame):
        raise ProtocolError("a canvas frame is shorter than its id")
    try:
        return frame[1 : frame[0] + 1].decode(), frame[frame[0] + 1 :]
    except UnicodeDecodeError:
        raise ProtocolError("a canvas frame's id is not UTF-8") from None


# The terminal's JSON frames. That the bridge relays them to a harness is assumed.


_MAX_FRAME, _MAX_INPUT, _MAX_ID = 1 << 20, 16_384, 256
_INBOUND = ("open", "resume", "input", "resize", "ping", "close")
# The fields that each needs, besides those that all have.
_OUTBOUND = {
    "terminal.opened": ("resumed",),
    "terminal.output": ("data", "encoding"),
    "terminal.exit": (),
    "terminal.error": ("code", "message"),
    "terminal.pong": (),
}
_NAMES_A_FRAME = re.compile(rb'"type"\s{0,9}:\s{0,9}"terminal\.')


class Frame(NamedTuple):
    kind: str  # what follows "terminal.", or "malformed"
    client_id: str = ""
    terminal_id: str = ""
    data: bytes = b""
    size: tuple[int, int] | None = None  # columns and rows
    last_seen: int = 0  # of a resume
    problem: str = ""


def parse_terminal_frame(message: bytes) -> Frame | None:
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
    if kind == "open" and fields.get("terminalId") in (None, ""):
        fields["terminalId"] = str(uuid.uuid4())
    ids = _id(fields.get("clientId")), _id(fields.get("terminalId"))
    try:
        return _checked(Frame(kind, *ids), fields)
    except ProtocolError as error:
        return Frame("malformed", *ids, problem=str(error))


def inbound_frame(message: bytes) -> TerminalFrame | bytes:
    """For a user: raw keystrokes, or the frame as it came, with what it may leave out filled in."""
    frame = parse_terminal_frame(message)
    if frame is None:
        return bytes(message)
    if frame.kind == "malformed":
        raise ProtocolError(f"a terminal frame is malformed: {frame.problem}")
    fields = present_fields(decode(message))
    fields.update(protocolVersion=1, terminalId=frame.terminal_id)
    fields.update(zip(("columns", "rows"), frame.size or ()))
    for name in fields.keys() & {"clientSequence", "lastServerSequence"}:
        fields[name] = str(fields[name])
    if frame.kind == "input":
        fields.setdefault("encoding", "utf8")
    return cast(TerminalFrame, fields)


def outbound_frame(frame: TerminalFrame) -> bytes:
    """A user's. The caller would drop one that lacks a field, and nobody would know."""
    fields = present_fields(frame)
    kind = str(fields.get("type"))
    if kind not in _OUTBOUND:
        raise ConfigError(f"a frame is a dict whose type is one of: {', '.join(_OUTBOUND)}")
    needed = "protocolVersion", "clientId", "terminalId", "sequence", *_OUTBOUND[kind]
    if missing := [name for name in needed if name not in fields]:
        raise ConfigError(f"a {kind} frame needs {', '.join(missing)}")
    data = _with_every_character({**fields, "sequence": str(fields["sequence"])})
    if len(data) > _MAX_FRAME:
        raise LimitError("a frame holds at most 1 MiB")
    return data


def terminal_frame(
    kind: str, client_id: str, terminal_id: str, sequence: int, **fields: Any
) -> str:
    head = {"type": f"terminal.{kind}", "protocolVersion": 1, "clientId": client_id}
    head.update(terminalId=terminal_id, sequence=str(sequence))
    return _with_every_character({**head, **present(**fields)}).decode()


def _with_every_character(frame: dict[str, Any]) -> bytes:
    """A terminal's data are relayed and not stored, and U+0000 is one of its control codes."""
    return utf8(json_text(frame))


def _checked(frame: Frame, fields: dict[str, Any]) -> Frame:
    if frame.kind not in _INBOUND:
        raise ProtocolError(f"type must be terminal. and one of {', '.join(_INBOUND)}")
    if str(fields.get("protocolVersion")) != "1":
        raise ProtocolError("protocolVersion must be 1")
    if not (frame.client_id and frame.terminal_id):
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
