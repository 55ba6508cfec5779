"""What a conversation holds: turns, their files, and other agents' requests."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
import threading
import unicodedata
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Callable, Dict, Iterable, Iterator

from .._net.caller import Caller, ForeignAnswer, is_temporary
from .._net.http import Transport
from .._runtime.host import expand
from ..backoff import persistent_for
from ..errors import ApiError, BeeOSError, LimitError, ProtocolError
from ..wire import _turns
from ..wire._assumed import NO_SUCH_ROUTE
from ..wire._json import as_object, storable, utf8
from ..wire._routes import REQUEST
from ..wire._turns import Link
from ..wire._types import CancelReason, JsonObject, Message

if TYPE_CHECKING:
    from ..gateway import Client as GatewayClient
    from ..gateway._transfer import Progress

log = logging.getLogger("beeos.chat")

MAX_READ = 32 << 20
# On Windows these name a device, in any folder and with any suffix.
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_MAX_PATH = 250  # Windows takes 259 characters, and a number may be added
_SHORTEST_STEM = 8  # is kept however deep the folder lies


class Attachment(Dict[str, Any]):
    """The dict that Cloud sent, with ways to get at its file. They may wait for Cloud."""

    def __init__(
        self, fields: JsonObject, caller: Caller, operation: tuple[str, str | None] | None = None
    ) -> None:
        """`operation` is the id and the grant of the prompt that it came with."""
        super().__init__(fields)
        self._caller, self._operation = caller, operation
        self._source, self._url = _turns.file_source(fields), _turns.file_url(fields)
        self._link: Link | None = None  # the latest
        if self._url:
            size = fields.get("size") if isinstance(fields.get("size"), int) else None
            self._link = Link(self._url, _turns.file_name(fields), _turns.file_type(fields), size)

    @property
    def name(self) -> str:
        """The file's name, as its sender gave it. Use `save` rather than make a path of it."""
        return _turns.file_name(self) or self._details().name or "attachment"

    @property
    def mime_type(self) -> str:
        """Such as "image/png"."""
        stated = _turns.file_type(self) or self._details().mime_type
        if stated:
            return stated
        from ..gateway._transfer import guess_type

        return guess_type(self.name)

    def read(self, limit: int = MAX_READ) -> bytes:
        """The file's bytes. Past `limit`, which is 32 MiB, this raises LimitError: use `save`."""

        def check(done: int, total: int | None) -> None:
            if max(done, total or 0) > limit:
                raise LimitError(f"read() takes at most {limit:,} bytes; use save()")

        check(0, self._link.size if self._link else None)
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

    def _details(self) -> Link:
        if self._link:
            return self._link
        from ..gateway._transfer import transfer

        return transfer(self._caller, self._locate)

    def _locate(self) -> Link:
        from ..gateway._files import locate

        if not (self._url and self._link):
            self._link = locate(self._caller, self._source, self._operation)
        return self._link

    def _download(self, file: IO[bytes], progress: Progress | None) -> None:
        from ..gateway._transfer import download

        # A sender chose this URL, and plain http is how the machines around us are reached.
        gateway = self._caller.http.services["gateway"][0]
        if self._url.lower().startswith("http:") and gateway.startswith("https"):
            raise ProtocolError("an attachment's URL must be https")
        download(self._caller, self._locate, file, progress)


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


class Turn:
    """What the user or the agent said. `role` is "user" or "assistant".

    `sender` is who wrote it, or None where Cloud does not tell.
    """

    def __init__(self, row: Message, caller: Caller) -> None:
        self.role: str = _turns.role(row) or "user"
        self.sender: str | None = _turns.sender(row)
        self.text: str = _turns.text(row)
        self.parts: list[JsonObject] = _turns.parts(row)
        self.attachments = [Attachment(file, caller) for file in _turns.files(row)]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.role} {self.text[:40]!r}>"


# A conversation in the form that chat models take.


MAX_SHOWN_FILE, MAX_SHOWN_FILES = 32 << 10, 128 << 10  # bytes of one attachment, and of a prompt's
_NOT_TEXT = re.compile("image/(?!svg)|audio/|application/(pdf|zip)", re.IGNORECASE)
_EMPTY = "[empty message]"
_NOTHING_EARLIER = "[no earlier message is shown]"


def messages(earlier: Iterable[Turn], text: str, files: list[str]) -> list[dict[str, str]]:
    """The earlier turns and then a prompt. Strict models want the user first, and roles in turn."""
    # Cloud is not asked about earlier files, or one that is gone would slow every later prompt.
    said = [
        (turn.role, _content([_label(_turns.file_name(f)) for f in turn.attachments], turn.text))
        for turn in earlier
    ]
    said.append(("user", _content(files, text) or _EMPTY))
    found: list[dict[str, str]] = []
    for role, content in said:
        if not content:
            continue
        if found and found[-1]["role"] == role:
            found[-1]["content"] += f"\n\n{content}"
        else:
            found.append({"role": role, "content": content})
    if found[0]["role"] != "user":
        found.insert(0, {"role": "user", "content": _NOTHING_EARLIER})
    return found


def shown(attachments: Iterable[Attachment]) -> Iterator[str]:
    """Each file's name, with its text if there is room for that."""
    room = MAX_SHOWN_FILES
    for file in attachments:
        name, text = _turns.file_name(file), None
        try:
            name = file.name
            text = _text_of(file, min(room, MAX_SHOWN_FILE))
        except (BeeOSError, ModuleNotFoundError) as error:  # a copy may lack `gateway`
            log.warning("an attachment is only named to the model, as it cannot be read: %s", error)
        if text is None:
            yield _label(name)
        else:
            room -= len(text.encode())
            yield f"{_label(name)}\n{text}\n{_label(name, 'end of')}"


def _text_of(file: Attachment, limit: int) -> str | None:
    """A file's type says too little: source code and logs often have none."""
    if _NOT_TEXT.match(file.mime_type):
        return None
    try:
        text = file.read(limit).decode("utf-8-sig")
    except (LimitError, UnicodeDecodeError):
        return None
    return None if "\0" in text else text


def _label(name: str, what: str = "attached:") -> str:
    return f"[{what} {' '.join(storable(name[:200]).decode().split()) or 'a file'}]"


def _content(files: list[str], text: str) -> str:
    lines = [*files, text] if text.strip() else files
    return utf8("\n".join(lines)).decode()  # a model's client cannot send a lone surrogate


_REMEMBERED = 1_024
_WHILE_A_PAGE_MAY_PASS = persistent_for(3)


class Agent:
    """Has an `id` and a `name`. Each is None where Cloud does not tell."""

    def __init__(self, id: object, caller: Caller) -> None:
        self.id: str | None = id if id and isinstance(id, str) else None
        self._caller = caller.within(detect_proxies=True)

    @property
    def name(self) -> str | None:
        """The name that it was declared under. The first use for each agent waits for Cloud."""
        if self.id is None:
            return None
        names = self._caller.http.agent_names
        if self.id in names:
            return names[self.id]
        return self._caller.persist(partial(self._look_up, self.id))

    def __repr__(self) -> str:
        return f"<Agent {self.id}>"

    def _look_up(self, id: str) -> str | None:
        """Only Cloud's own answer is remembered."""
        try:
            fields = as_object(self._caller.call("agentGet", id, retry=_WHILE_A_PAGE_MAY_PASS))
        except ForeignAnswer as error:
            if error.answered not in NO_SUCH_ROUTE:
                raise
            return None  # this Cloud seems to lack the route
        except ApiError as error:
            if is_temporary(error):
                raise
            fields = {}
        found = (as_object(fields.get("data")) or fields).get("name")
        name, names = found if isinstance(found, str) else None, self._caller.http.agent_names
        if len(names) < _REMEMBERED:
            names[id] = name
        return name


class Request(Turn):
    """Another agent's request. `content` has what else the sender added."""

    def __init__(
        self,
        row: Message,
        transport: Transport,
        caller: Caller,
        send: Callable[[str, JsonObject], Message | None],
    ) -> None:
        super().__init__(row, caller)
        self._transport, self._caller, self._send = transport, caller, send
        self._agent_id: str | None = _turns.agent_id(row)
        self.id: str = row["id"]
        self.conversation_id: str = _turns.conversation_of(row)
        self.sender: str = _turns.sender(row) or ""
        self.content: JsonObject = as_object(row.get("content"))
        self.has_failed = False  # its answer is a failure
        self.operation_id, self.method = self.id, REQUEST
        self.cancelled: threading.Event = caller.scope.stop or threading.Event()

    @property
    def deadline(self) -> float | None:
        """As for a call. None outside an `on_request` handler."""
        return None

    @property
    def cancel_reason(self) -> CancelReason | None:
        """As for a call. None outside an `on_request` handler."""
        return None

    @property
    def agent(self) -> Agent:
        """Which of the declared agents is addressed."""
        return Agent(self._agent_id, self._caller)

    @property
    def gateway(self) -> GatewayClient:
        """The gateway client, whose calls end when `cancelled` is set."""
        from .. import gateway

        return gateway.Client(self._transport, self._caller.scope)

    def answer(self, text: str) -> Message | None:
        """Send the answer, and wait for Cloud. Gives None if the request has one by now."""
        return self._send("agent_reply", {"text": _checked_text(text)})

    def fail(self, error: str) -> Message | None:
        """As `answer`, but tells the sender that no answer will come."""
        row = self._send("agent_reply_error", {"error": _checked_text(error)})
        self.has_failed |= row is not None
        return row


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"an answer or a failure is str, not {type(text).__name__}")
    return text
