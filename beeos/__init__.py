"""Connect blocking Python code to BeeOS Cloud. Start with `Harness`.

Each name loads when it is first used, so a program pays only for the parts that it needs.
"""

from typing import TYPE_CHECKING

from ._runtime.lazy import on_first_use
from .errors import BeeOSError, OperationError

__version__ = "0.2.0"

__all__ = [
    "Harness", "Call", "Prompt", "Transport", "send",
    "BeeOSError", "OperationError",
    "Key", "keygen", "load_key", "canonical_json",
    "lease", "delivery", "chat", "terminal", "canvas", "gateway", "realtime",
    "claims", "grants", "journal", "backoff", "process", "errors", "wire",
]  # fmt: skip

if TYPE_CHECKING:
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
    from .harness import Call, Harness, Prompt
    from .harness._relay import send
    from .keys import Key, keygen, load_key
    from .wire._canonical import canonical_json
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "Harness": ".harness",
            "Call": ".harness",
            "Prompt": ".harness",
            "Transport": "._net.transport",
            "send": ".harness._relay",
            "Key": ".keys",
            "keygen": ".keys",
            "load_key": ".keys",
            "canonical_json": ".wire._canonical",
        },
        submodules=[*__all__, "harness", "keys"],
    )
