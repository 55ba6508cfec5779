"""Temporary folders, on hosts that may have no place for one."""

from __future__ import annotations

import tempfile

from beeos.errors import ConfigError


def temporary_folder(command: str) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix=f"beeos-{command.strip('-')}-")
    except OSError as error:
        raise ConfigError(
            f"{command} needs a temporary folder; set TMPDIR to one that can be written ({error})"
        ) from None
