"""A file that came with a message."""

from __future__ import annotations

import io
import itertools
import os
import re
from functools import partial
from pathlib import Path
from typing import IO, Any, Dict
from urllib.parse import unquote, urlsplit

from .._net.caller import Caller
from .._paths import expand
from ..errors import LimitError, ProtocolError
from ..gateway._files import Files
from ..gateway._transfer import TIMEOUT, Progress, download, guess_type, stubbornly
from ..wire import _turns
from ..wire._types import JsonObject

MAX_READ = 32 << 20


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
        return _turns.file_type(self) or _turns.file_type(self._details()) or guess_type(self.name)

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
            return {"name": unquote(self._source.partition("?")[0].rpartition("/")[2])}
        self._resolved = self._resolved or Files(self._caller).resolve(self._source)
        return self._resolved

    def _download(self, file: IO[bytes], progress: Progress | None) -> None:
        if not self._is_url:
            fetch = partial(Files(self._caller).download, self._source, file, progress=progress)
            stubbornly(self._caller, fetch)
            return
        # A sender chose this URL, and plain http is how the machines around us are reached.
        gateway = self._caller.http.services["gateway"][0]
        if urlsplit(self._source).scheme == "http" and gateway.startswith("https"):
            raise ProtocolError("an attachment's URL must be https")
        fetch = partial(download, self._caller, self._source, file, progress, TIMEOUT)
        stubbornly(self._caller, fetch)


def create_file(folder: Path, name: str) -> tuple[Path, IO[bytes]]:
    """Open a new file in `folder`, under a safe form of `name` that no file has yet."""
    folder.mkdir(parents=True, exist_ok=True)
    last = re.split(r"[/\\]", name)[-1]
    stem, suffix = os.path.splitext(re.sub(r"[^\w .,()+=@-]", "_", last).strip(". -"))
    stem, suffix = stem.encode()[:180].decode(errors="ignore") or "attachment", suffix[:16]
    for number in itertools.count(1):
        path = folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}"
        try:
            return path, open(path, "xb")
        except FileExistsError:
            continue
    raise AssertionError
