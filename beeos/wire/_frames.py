"""The terminal's and the canvas's URLs and frames."""

from __future__ import annotations

from urllib.parse import urlencode

from ..errors import BeeOSError, ConfigError, ProtocolError
from ..keys import Key
from ._json import as_object, decode, encode, present
from ._lease import Lease
from ._signing import b64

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
