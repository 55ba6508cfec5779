"""The 29 runtime methods and the capabilities that they bring."""

from __future__ import annotations

import difflib
from typing import Iterable

from typing_extensions import get_args

from ..errors import ConfigError
from ._json import listed
from ._types import Capability, Method

PROMPT, CANCEL, CLEAR = "session/prompt", "session/cancel", "session/clear"
REQUEST = "agent_request"  # no runtime method, but what another agent's request is counted as
METHODS: tuple[str, ...] = get_args(Method)
_CAPABILITIES: tuple[str, ...] = get_args(Capability)
_FAMILIES = {"agent": "agents.lifecycle", "session": "conversation.control"}


def check_method(name: str) -> None:
    _check(name, METHODS, "runtime method")


def advertised(methods: Iterable[str], extra: Iterable[str]) -> tuple[list[str], list[str]]:
    """Methods and capabilities in a fixed order: a registration id is bound to its payload."""
    wanted, capabilities = set(listed(methods)), {"transport", *listed(extra)}
    for method in wanted:
        check_method(method)
        family = method.partition("/")[0]
        capabilities.add(_FAMILIES.get(family, family))
    for capability in capabilities:
        _check(capability, _CAPABILITIES, "capability")
    return sorted(wanted, key=METHODS.index), sorted(capabilities, key=_CAPABILITIES.index)


def _check(name: str, known: tuple[str, ...], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(str(name).lower(), known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(known)}"
        raise ConfigError(f"{name!r} is not a {what}; {hint}")
