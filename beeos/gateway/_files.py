"""The agent's files, and one operation's files and resources."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import Any, Mapping, Sequence, cast

from typing_extensions import Literal

from .._net.caller import Caller, ForeignAnswer, granted
from .._net.http import Response
from ..backoff import ONCE
from ..errors import ApiError, ConfigError, NetworkError, ProtocolError
from ..wire import _turns
from ..wire._json import as_object, need
from ..wire._redact import Secretive
from ..wire._routes import ROUTES, is_at
from ..wire._turns import Link
from ..wire._types import FileRef, Presign, ResolvedFile, ResolvedOutput, Run, UploadedFile
from ._transfer import (
    TIMEOUT,
    Place,
    Progress,
    Source,
    Upload,
    download,
    guess_type,
    opened,
    step,
    transfer,
)

_FAILURES = (ApiError, NetworkError, ProtocolError)


class Group:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._call = caller.call


class Files(Group):
    """`progress(done, total)` hears of the bytes moved. `timeout` covers a whole transfer."""

    def list(self) -> Sequence[FileRef]:
        """The agent's files."""
        answer = self._call("agentFilesList")
        return need(answer, "files", list) if as_object(answer).get("files") else []

    def resolve(self, file_id: str) -> ResolvedFile:
        """Takes a file id or its beeos-file:// URI."""
        answer = self._call("agentFileResolve", _turns.file_id(file_id))
        return cast(ResolvedFile, Secretive(as_object(answer)))

    def presign(self, file_name: str, mime_type: str) -> Presign:
        """Reserve a file, and get the URL to PUT it to. `upload` does all three steps."""
        answer = self._call("agentFilePresign", body={"fileName": file_name, "mimeType": mime_type})
        need(answer, "fileId", str)
        need(answer, "uploadUrl", str)
        return cast(Presign, Secretive(answer))

    def confirm(self, file_id: str) -> Any:
        """Tell Cloud that a presigned file has been sent."""
        return self._call("agentFileConfirm", body={"fileId": file_id})

    def upload(
        self,
        source: Source,
        *,
        file_name: str | None = None,
        mime_type: str | None = None,
        progress: Progress | None = None,
        timeout: float = TIMEOUT,
    ) -> UploadedFile:
        """Presign, send and confirm a path, bytes or an open file.

        A binary file is sent from where it stands, or whole if that is its end.
        """
        path = source if isinstance(source, (str, os.PathLike)) else getattr(source, "name", None)
        if not (file_name or isinstance(path, (str, bytes, os.PathLike))):
            raise ConfigError("bytes, and a file with no name, need a name such as report.csv")
        name = file_name or os.path.basename(os.fsdecode(cast(str, path)))
        kind = mime_type or guess_type(name)
        once, headers = Files(self._caller.within(retry=ONCE)), {"Content-Type": kind}
        do = partial(step, self._caller)  # which repeats each call

        def steps() -> str:
            place = do("agentFilePresign", lambda: once.presign(name, kind), repeatable=False)
            do("upload", lambda: upload.send(place["uploadUrl"], headers))
            do("agentFileConfirm", lambda: once.confirm(place["fileId"]), repeatable=False)
            return place["fileId"]

        with opened(source) as file:
            upload = Upload(self._caller, file, progress, timeout)
            file_id = transfer(self._caller, steps)
        uri = f"beeos-file://{file_id}"
        return {"fileId": file_id, "uri": uri, "fileName": name, "mimeType": kind}

    def download(
        self,
        file_id: str,
        destination: Place,
        *,
        progress: Progress | None = None,
        timeout: float = TIMEOUT,
    ) -> int:
        """Fetch a file, and return its size. A path gets the whole file or is left as it was."""
        find = partial(locate, self._caller, file_id)
        return download(self._caller, find, destination, progress, timeout)


class OperationFiles(Group):
    """Where a body and its answer are unpublished, they are your own JSON."""

    def __init__(
        self,
        caller: Caller,
        operation_id: str,
        grant: str | None,
        run: Run | None = None,
        params_hash: str | None = None,
    ) -> None:
        super().__init__(caller)
        self._id, self._grant, self._run, self._params_hash = operation_id, grant, run, params_hash

    def resolve_input(self, body: Any) -> Any:
        """Ask where the operation's input files are."""
        return self._granted("runtimeInputFilesResolve", body)

    def presign_output(self, body: Any) -> Any:
        """Ask where to send an output file."""
        return self._granted("runtimeOutputFilePresign", body)

    def confirm_output(self, body: Any) -> Any:
        """Tell Cloud that an output file has been sent."""
        return self._granted("runtimeOutputFileConfirm", body)

    def resolve_output(self, file_id: str) -> ResolvedOutput:
        """Ask where a file is that this prompt's run has confirmed, and check the answer."""
        if not (self._run and "activeRunRegistrationId" in self._run and self._params_hash):
            raise ConfigError("only a prompt's started run, with its paramsHash, has output files")
        body = {
            "requestMessageId": self._run["requestMessageId"],
            "paramsHash": self._params_hash,
            "activeRunRegistrationId": self._run["activeRunRegistrationId"],
            "fileId": _turns.file_id(file_id),
        }
        answer = self._granted("runtimeOutputFileResolve", body)
        _turns.check_output(answer, body)
        return cast(ResolvedOutput, answer)

    def download_input(
        self,
        url: str,
        destination: Place,
        *,
        progress: Progress | None = None,
        timeout: float = TIMEOUT,
    ) -> int:
        """Fetch a URL that `resolve_input` gave."""
        return download(self._caller, lambda: Link(url), destination, progress, timeout)

    def download_attachment(
        self,
        blob_ref: str,
        destination: Place,
        *,
        progress: Progress | None = None,
        timeout: float = TIMEOUT,
    ) -> int:
        """Fetch an attachment of this prompt. A handler has these as `prompt.attachments`."""
        find = partial(locate, self._caller, blob_ref, (self._id, self._grant))
        return download(self._caller, find, destination, progress, timeout)

    def download_output(
        self,
        file_id: str,
        destination: Place,
        *,
        progress: Progress | None = None,
        timeout: float = TIMEOUT,
    ) -> int:
        """Read back what `resolve_output` finds. It must have the stated size and SHA-256."""

        def find() -> Link:
            found = self.resolve_output(file_id)
            return _turns.link({"file": found["file"], "download": found["download"]})

        return download(self._caller, find, destination, progress, timeout)

    def upload_output(
        self,
        url: str,
        source: Source,
        *,
        allowed_origin: str,
        headers: Mapping[str, str] | None = None,
        progress: Progress | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        """Send to a URL that `presign_output` gave, if it is https and at `allowed_origin`."""
        if not is_at(url, allowed_origin):
            raise ConfigError("an output goes only over https, and only to allowed_origin")
        with opened(source) as file:
            upload = Upload(self._caller, file, progress, timeout)
            send = partial(upload.send, url, dict(headers or {}))
            transfer(self._caller, partial(step, self._caller, "upload", send))

    def redeem(
        self, kind: Literal["skill", "mcp"], ref: str, body: Any, *, timeout: float = 120.0
    ) -> Response:
        """Redeem a resource, once. The answer is JSON (`.json()`) or bytes (`.read()`)."""
        if kind not in ("skill", "mcp"):
            raise ConfigError("kind must be 'skill' or 'mcp'")
        route = ROUTES["runtimeResourceRedeem"]._replace(accept="*/*")
        return self._caller.request(route, self._id, kind, ref, body=body, timeout=timeout)

    def _granted(self, operation: str, body: Any) -> Any:
        answer = self._call(operation, self._id, body=body, headers=granted(self._grant))
        return Secretive(answer) if isinstance(answer, dict) else answer


def locate(caller: Caller, source: str, operation: tuple[str, str | None] | None = None) -> Link:
    """Look among the inputs of the operation with this id and grant, then the agent's files."""
    file_id = _turns.file_id(source)

    def among_agents() -> Link:
        return _turns.link(Files(caller.within(retry=ONCE)).resolve(file_id))

    if operation is None:
        return step(caller, "agentFileResolve", among_agents)
    inputs = OperationFiles(caller.within(retry=None), *operation)  # the transport's few tries

    def attempt() -> Link:
        try:
            found = _turns.link(inputs.resolve_input(_turns.input_body(file_id)))
        except _FAILURES as error:
            if isinstance(error, ForeignAnswer) or not error.transient:
                return among_agents()
            with contextlib.suppress(*_FAILURES):
                return among_agents()
            raise  # an outage, after which this route may have it
        if not found.name:
            with contextlib.suppress(*_FAILURES):
                known = among_agents()
                return found._replace(name=known.name, mime_type=found.mime_type or known.mime_type)
        return found

    return step(caller, "runtimeInputFilesResolve", attempt)
