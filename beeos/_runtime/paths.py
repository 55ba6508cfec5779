"""Paths as people type them."""

from __future__ import annotations

import os

from ..errors import ConfigError


def expand(path: str | os.PathLike[str]) -> str:
    """Replace a leading `~`. One that names no home would become a folder called `~`."""
    typed = os.fsdecode(path)
    is_file_name = "." in typed and not os.path.dirname(typed)  # as Office's ~$a.docx is
    if is_file_name and os.name == "nt":
        return typed  # Windows would make up a home for a user of that name
    text = os.path.expanduser(typed)
    if text.startswith("~") and not is_file_name:
        raise ConfigError(f"{text} starts with a home folder that is not known; give a full path")
    return text
