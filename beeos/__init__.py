"""Connect blocking Python code to BeeOS Cloud. Start with `Harness`."""

from . import (
    backoff,
    canvas,
    chat,
    claims,
    delivery,
    errors,
    gateway,
    grants,
    journal,
    lease,
    process,
    realtime,
    terminal,
    wire,
)
from ._net.transport import Transport
from .errors import BeeOSError, OperationError
from .harness import Call, Harness, Prompt
from .harness._relay import send
from .keys import Key, keygen, load_key
from .wire._canonical import canonical_json

__version__ = "0.1.0"

__all__ = [
    "Harness", "Call", "Prompt", "Transport", "send",
    "BeeOSError", "OperationError",
    "Key", "keygen", "load_key", "canonical_json",
    "lease", "delivery", "chat", "terminal", "canvas", "gateway", "realtime",
    "claims", "grants", "journal", "backoff", "process", "errors", "wire",
]  # fmt: skip
