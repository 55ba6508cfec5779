"""The one sentence with which Windows is refused what it lacks."""

from __future__ import annotations

import sys

from ..errors import ConfigError

POSIX_ONLY = (
    "the terminal, the relay and `send` need a POSIX system, so they do not work on Windows"
)


def require_posix() -> None:
    if sys.platform == "win32":
        raise ConfigError(POSIX_ONLY)
