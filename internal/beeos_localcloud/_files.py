"""Agent files, operation files and resources, and the object storage behind them."""

from __future__ import annotations

import hashlib
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any, Iterator
from urllib.parse import quote

from ._core import Answer, Json, Refusal, Request, World, dumps, found, new_id, route, signed
from ._operations import Ledger, Operations

_OPERATION = "POST /api/v1/internal/runtime/operations/*/"
_REQUIRED_HEADER = "x-storage-key"


class Files:
    def __init__(self, world: World, operations: Operations, agent_finds_inputs: bool) -> None:
        self._world, self._operations = world, operations
        self._agent_finds_inputs = agent_finds_inputs
        self._folder: Path | None = None
        self._storage_key = secrets.token_hex(16)
        self._files: dict[str, Json] = {}
        self._confirmed: dict[str, Json] = {}
        self._outputs: set[tuple[str, str]] = set()  # confirmed, by operation and file id
        self._signatures: dict[tuple[str, str], str] = {}  # by method and file id
        self.resources: dict[tuple[str, str], Any] = {}  # by kind and reference

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def path(self, file_id: str) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="beeos-storage-"))
        return self._folder / file_id.encode().hex()

    def store(self, data: bytes, name: str, mime_type: str, file_id: str | None = None) -> str:
        file_id = self._reserve(name, mime_type, file_id)["fileId"]
        self.path(str(file_id)).write_bytes(data)
        return str(self._confirm(str(file_id))["fileId"])

    @signed("agentFilesList", "GET /agent/files")
    def list(self, request: Request) -> Json:
        return {"files": list(self._confirmed.values())}

    @signed("agentFilePresign", "POST /agent/files/presign")
    def presign(self, request: Request) -> Json:
        body = request.fields(fileName=str, mimeType=str)
        return self._reserve(body["fileName"], body["mimeType"])

    @signed("agentFileConfirm", "POST /agent/files/confirm")
    def confirm(self, request: Request) -> Json:
        return self._confirm(request.fields(fileId=str)["fileId"])

    @signed("agentFileResolve", "GET /agent/files/*/resolve")
    def resolve(self, request: Request, file_id: str) -> Json:
        if not self._agent_finds_inputs:
            ledgers = self._operations.ledgers.values()
            if any(_names(each, file_id) for each in ledgers if not each.responses):
                raise Refusal(404, "not_found", "an operation's input is not among the agent's")
        return self._resolved(file_id)

    # The real bodies of the next two are unpublished. Here they are those of the agent's files.

    @route("runtimeOutputFilePresign", _OPERATION + "output-files/presign", "gateway", "lease")
    def presign_output(self, request: Request, operation_id: str) -> Json:
        self._operations.granted(request, operation_id)
        return self.presign(request)

    @route("runtimeOutputFileConfirm", _OPERATION + "output-files/confirm", "gateway", "lease")
    def confirm_output(self, request: Request, operation_id: str) -> Json:
        self._operations.granted(request, operation_id)
        file = self.confirm(request)
        self._outputs.add((operation_id, file["fileId"]))
        return file

    @route("runtimeOutputFileResolve", _OPERATION + "output-files/resolve", "gateway", "lease")
    def resolve_output(self, request: Request, operation_id: str) -> Json:
        ledger = self._operations.granted(request, operation_id)
        bindings = {name: ledger.record[name] for name in ("requestMessageId", "paramsHash")}
        bindings["activeRunRegistrationId"] = ledger.run and ledger.run["id"]
        body = request.fields(optional="", fileId=str, **dict.fromkeys(bindings, str))
        if not bindings.items() <= body.items():
            raise Refusal(403, "run_mismatch", "the bindings are not this operation's run's")
        if (operation_id, body["fileId"]) not in self._outputs:
            raise Refusal(404, "not_found", "this run has confirmed no such file")
        policy = {"allowedOrigin": self._world.urls["storage"]}
        return {**bindings, **self._for_callers(body["fileId"]), "transferPolicy": policy}

    @route("runtimeInputFilesResolve", _OPERATION + "input-files/resolve", "gateway", "lease")
    def resolve_input(self, request: Request, operation_id: str) -> Json:
        ledger = self._operations.granted(request, operation_id)
        ids = request.fields(fileIds=list)["fileIds"]
        if not all(_names(ledger, each) for each in ids):
            raise Refusal(404, "not_found", "the file is no input of this operation")
        return {"files": [{**self._resolved(each), **self._for_callers(each)} for each in ids]}

    @route("runtimeResourceRedeem", _OPERATION + "resources/*/*/redeem", "gateway", "signed")
    def redeem(self, request: Request, operation_id: str, kind: str, ref: str) -> Answer:
        found(self._operations.ledgers, operation_id, "operation")
        if "x-beeos-execution-grant" in request.headers:
            raise Refusal(400, "invalid_argument", "redeem carries no grant header")
        if (kind, ref) not in self.resources:
            raise Refusal(404, "not_found", "no such resource")
        return Answer(200, self.resources[kind, ref])

    @route("storagePut", "PUT /objects/*", "storage", "none")
    def put(self, request: Request, file_id: str) -> Answer:
        path, left = self._admit(request, file_id), int(request.headers.get("content-length", 0))
        if request.headers.get("content-type") != self._files[file_id]["mimeType"]:
            raise Refusal(403, "signature_mismatch", "Content-Type is not the presigned one")
        draft = path.with_suffix(f".{new_id()}")
        with open(draft, "wb") as file:
            while left and request.upload:
                chunk = request.upload.read(min(left, 1 << 20))
                if not chunk:
                    raise Refusal(400, "incomplete_body")
                left -= file.write(chunk)
        draft.replace(path)
        return Answer(200, b"")

    @route("storageGet", "GET /objects/*", "storage", "none")
    def get(self, request: Request, file_id: str) -> Answer:
        path = self._admit(request, file_id)
        return Answer(200, None, {"Content-Length": str(path.stat().st_size)}, _chunks(path))

    def _admit(self, request: Request, file_id: str) -> Path:
        if any(
            name.startswith(("x-agent-", "x-beeos-", "authorization")) for name in request.headers
        ):
            raise Refusal(400, "credential_leak", "a presigned URL takes no BeeOS credential")
        with self._world.changed:
            # A link that came with required headers is signed over those too.
            kind = request.method + request.headers.get(_REQUIRED_HEADER, "")
            if request.query.get("signature", "") != self._signatures.get((kind, file_id)):
                raise Refusal(403, "signature_mismatch", "the URL is not a presigned one")
            return self.path(file_id)

    def _reserve(self, name: str, mime_type: str, file_id: str | None = None) -> Json:
        file_id = file_id or new_id()
        self._files[file_id] = {"fileId": file_id, "fileName": name, "mimeType": mime_type}
        return {"fileId": file_id, "uploadUrl": self._url("PUT", file_id)}

    def _confirm(self, file_id: str) -> Json:
        file, path = found(self._files, file_id, "file"), self.path(file_id)
        if not path.exists():
            raise Refusal(409, "not_uploaded", "the file has no content yet")
        self._confirmed[file_id] = {**file, "size": path.stat().st_size}
        return self._confirmed[file_id]

    def _resolved(self, file_id: str) -> Json:
        return {**found(self._confirmed, file_id, "file"), "downloadUrl": self._url("GET", file_id)}

    def _for_callers(self, file_id: str) -> Json:
        """A file and its link, in the shape that Cloud's callers get."""
        file, digest = found(self._confirmed, file_id, "file"), hashlib.sha256()
        for chunk in _chunks(self.path(file_id)):
            digest.update(chunk)
        size = {"size_bytes": file["size"]}
        described = {"filename": file["fileName"], "content_type": file["mimeType"]}
        download = {
            "url": self._url(f"GET{self._storage_key}", file_id),
            "http_method": "GET",
            "required_headers": {_REQUIRED_HEADER: self._storage_key},
            "checksum_sha256": digest.hexdigest(),
        }
        return {"file": {"file_id": file_id, **described, **size}, "download": {**download, **size}}

    def _url(self, method: str, file_id: str) -> str:
        signature = self._signatures.setdefault((method, file_id), secrets.token_hex(16))
        storage = self._world.urls["storage"]
        return f"{storage}/objects/{quote(file_id, safe='')}?signature={signature}"


def _chunks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


def _names(ledger: Ledger, file_id: str) -> bool:
    """Whether an operation's params name this file, by its id or its URI."""
    params = dumps(ledger.record["request"]["params"])
    return dumps(file_id) in params.replace(b"beeos-file://", b"")
