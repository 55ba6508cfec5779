"""Paths as people type them."""

from __future__ import annotations

import os

from .errors import ConfigError


def expand(path: str | os.PathLike[str]) -> str:
    """Replace a leading `~`. One that names no home would become a folder called `~`."""
    text = os.path.expanduser(os.fsdecode(path))
    is_a_files_name = "." in text and not os.path.dirname(text)  # as Office's ~$a.docx is
    if text.startswith("~") and not is_a_files_name:
        raise ConfigError(f"{text} starts with a home folder that is not known; give a full path")
    return text
