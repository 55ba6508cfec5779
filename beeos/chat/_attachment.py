"""A file that came with a message."""

from __future__ import annotations

import io
import os
import re
import sys
import unicodedata
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Dict
from urllib.parse import unquote, urlsplit

from .._net.caller import Caller
from .._runtime.paths import expand
from ..errors import LimitError, ProtocolError
from ..wire import _turns
from ..wire._types import JsonObject

if TYPE_CHECKING:
    from ..gateway._transfer import Progress

MAX_READ = 32 << 20
# On Windows these name a device, in any folder and with any suffix.
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_MAX_PATH = 250  # Windows takes 259 characters, and a number may be added
_SHORTEST_STEM = 8  # is kept however deep the folder lies


class Attachment(Dict[str, Any]):
    """The dict that Cloud sent, with ways to get at its file. They may wait for Cloud."""

    def __init__(self, fields: JsonObject, caller: Caller) -> None:
        super().__init__(fields)
        self._caller, self._source = caller, _turns.file_source(fields)
        self._is_url = self._source.lower().startswith(("https://", "http://"))
        self._resolved: Any = None

    @property
    def name(self) -> str:
        """The file's name, as its sender gave it. Use `save` rather than make a path of it."""
        return _turns.file_name(self) or _turns.file_name(self._details()) or "attachment"

    @property
    def mime_type(self) -> str:
        """Such as "image/png"."""
        stated = _turns.file_type(self) or _turns.file_type(self._details())
        if stated:
            return stated
        from ..gateway._transfer import guess_type

        return guess_type(self.name)

    def read(self) -> bytes:
        """The file's bytes. Past 32 MiB this raises LimitError: use `save`."""

        def check(done: int, total: int | None) -> None:
            if max(done, total or 0) > MAX_READ:
                raise LimitError(f"read() takes at most {MAX_READ >> 20} MiB; use save()")

        buffer = io.BytesIO()
        self._download(buffer, check)
        return buffer.getvalue()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Stream it into `folder`, under a safe form of its name that no file has yet."""
        path, file = create_file(Path(expand(folder)), self.name)
        try:
            with file:
                self._download(file, None)
        except BaseException:
            path.unlink()
            raise
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy or a pickle is the plain dict

    def _details(self) -> Any:
        if self._is_url:
            without_query = self._source.partition("?")[0]
            return {"name": unquote(without_query.rpartition("/")[2])}
        from ..gateway._files import Files

        self._resolved = self._resolved or Files(self._caller).resolve(self._source)
        return self._resolved

    def _download(self, file: IO[bytes], progress: Progress | None) -> None:
        from ..gateway._files import Files
        from ..gateway._transfer import TIMEOUT, Expected, download_url

        if not self._is_url:
            Files(self._caller).download(self._source, file, progress=progress)
            return
        # A sender chose this URL, and plain http is how the machines around us are reached.
        gateway = self._caller.http.services["gateway"][0]
        if urlsplit(self._source).scheme == "http" and gateway.startswith("https"):
            raise ProtocolError("an attachment's URL must be https")
        size = self.get("size")
        expected = Expected(size if isinstance(size, int) else None, self.mime_type)
        download_url(self._caller, self._source, file, progress, TIMEOUT, expected)


def create_file(folder: Path, name: str) -> tuple[Path, IO[bytes]]:
    """Open a new file in `folder`, under a safe form of `name` that no file has yet."""
    folder.mkdir(parents=True, exist_ok=True)
    stem, suffix = _safe_name(name)
    if sys.platform == "win32":
        stem, suffix = _windows_name(folder, stem, suffix)
    path, number = folder / f"{stem}{suffix}", 1
    while True:
        try:
            return path, open(path, "xb")
        except (FileExistsError, PermissionError):  # Windows gives the second for a folder
            if not os.path.lexists(path):
                raise
            number += 1
            path = folder / f"{stem}-{number}{suffix}"


def _safe_name(name: str) -> tuple[str, str]:
    """A stem and a suffix that name no other folder, hidden file or command-line option."""
    last_part = re.split(r"[/\\]", name)[-1]
    plain = "".join(each if _is_safe(each) else "_" for each in last_part).strip(". -")
    stem, suffix = os.path.splitext(plain)
    short_stem = stem.encode()[:180].decode(errors="ignore")  # file systems count bytes
    return short_stem or "attachment", suffix[:16]


def _windows_name(folder: Path, stem: str, suffix: str) -> tuple[str, str]:
    """One that fits a path, names no device, and has no dot or space at its end to be dropped."""
    rest_of_path = os.path.abspath(folder / suffix).encode("utf-16-le", "replace")
    room = max(2 * _MAX_PATH - len(rest_of_path), 2 * _SHORTEST_STEM)  # in bytes of UTF-16
    stem = stem.encode("utf-16-le")[:room].decode("utf-16-le", "ignore").rstrip(". ")
    if _DEVICE.match(stem):
        stem = f"_{stem}"
    return stem, suffix.rstrip(". ")


def _is_safe(character: str) -> bool:
    """Letters, marks and numbers, and the two joiners that Persian and Indic spelling needs."""
    return unicodedata.category(character)[0] in "LMN" or character in " .,()+=@-\u200c\u200d"
