"""Paths as people type them."""

from __future__ import annotations

import os

from .errors import ConfigError


def expand(path: str | os.PathLike[str]) -> str:
    """Replace a leading `~`. One that names no home would become a folder called `~`."""
    text = os.path.expanduser(os.fsdecode(path))
    # Office's lock files, such as ~$a.docx, start with one too.
    if text.startswith("~") and (text == "~" or os.path.dirname(text)):
        raise ConfigError(f"{text} starts with a home folder that is not known; give a full path")
    return text
