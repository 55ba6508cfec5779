"""Connect blocking Python code to BeeOS Cloud. Start with `Harness`.

The parts are layers, and imports point down only:

    harness     joins the clients, and says how one prompt is run
    lease, delivery, chat, gateway, realtime, terminal, canvas, claims, grants, journal
    _net        has the one HTTP path and the one WebSocket loop
    _runtime    has threads, the scheduler and the host, and knows nothing of Cloud
    wire        has the types, routes, signing and codecs, with no I/O

What each `__all__` names is public. Each name loads when it is first used, so a vendored copy may
leave out the parts that it does not need. A harness loads all that are there when it starts, and
nothing later. An import inside a function is for such a part, or waits until gevent has patched.
"""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from .errors import BeeOSError, ConfigError, OperationError

if TYPE_CHECKING:  # this never runs, but editors, mypy and PyInstaller read it
    from . import backoff, canvas, chat, claims, delivery, errors, gateway, grants  # noqa: I001
    from . import journal, lease, process, realtime, terminal, wire
    from ._net.http import Transport
    from ._runtime.host import replace_file
    from .harness import Call, Harness, Prompt, Request
    from .harness._relay import send
    from .keys import Key, keygen, load_key
    from .wire._json import canonical_json, parse_time

__version__ = "0.3.0"

__all__ = [
    "Harness", "Call", "Prompt", "Request", "Transport", "send",
    "BeeOSError", "OperationError",
    "Key", "keygen", "load_key", "canonical_json", "parse_time", "replace_file",
    "lease", "delivery", "chat", "terminal", "canvas", "gateway", "realtime",
    "claims", "grants", "journal", "backoff", "process", "errors", "wire",
]  # fmt: skip

# The module that defines each name. Every other name is a module itself.
_HOMES = {
    **dict.fromkeys(("Harness", "Call", "Prompt", "Request"), ".harness"),
    **dict.fromkeys(("Key", "keygen", "load_key"), ".keys"),
    **dict.fromkeys(("canonical_json", "parse_time"), ".wire._json"),
    "Transport": "._net.http",
    "send": ".harness._relay",
    "replace_file": "._runtime.host",
}
_PARTS = {*__all__, "harness", "keys"} - {*_HOMES, "BeeOSError", "OperationError"}


class _PartLeftOut(ConfigError, ModuleNotFoundError):
    """A vendored copy was asked for a part that it does not hold."""


def _is_present(part: str) -> bool:
    return part in globals() or importlib.util.find_spec(f".{part}", __name__) is not None


def _load(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name not in _PARTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _is_present(name):
        raise _PartLeftOut(f"this copy of the SDK lacks its {name} part, {__name__}.{name}")
    return importlib.import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *filter(_is_present, _PARTS)})


if not TYPE_CHECKING:  # or a type checker would take any misspelt name for one of these
    __getattr__ = _load
