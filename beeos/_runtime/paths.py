"""Paths as people type them, and files that only their owner may open."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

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


def private_folder(folder: Path) -> None:
    """Make a folder, or close an existing one to other users.

    One such as /tmp, a home or a project serves others too, so its mode is left alone. It shows
    that by its sticky bit, or by the folders in it.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        if not (folder.stat().st_mode & stat.S_ISVTX or any(map(Path.is_dir, folder.iterdir()))):
            make_private(folder)


def private_file(path: Path) -> None:
    """Make an empty file, or close an existing one to other users without opening it."""
    if not path.exists():
        path.touch(mode=0o600)
    make_private(path)


def make_private(path: Path) -> None:
    with contextlib.suppress(OSError):  # it is not there, is not ours, or its disk has no modes
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & 0o077:
            path.chmod(mode & ~0o077)
