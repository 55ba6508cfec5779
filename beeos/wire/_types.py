"""Wire data as TypedDicts, in wire spelling. Cloud may add keys to any of them."""

# No `from __future__ import annotations`: it would make NotRequired keys count as required.
from typing import TYPE_CHECKING, Any, Dict, Generic, List, Optional, Set, TypeVar, Union

import typing_extensions
from typing_extensions import Literal, TypedDict

if TYPE_CHECKING or hasattr(typing_extensions, "NotRequired"):
    from typing_extensions import NotRequired
else:  # as in Ubuntu 22.04's release
    _T = TypeVar("_T")

    class NotRequired(Generic[_T]):
        pass


__all__ = [
    "AppendReceipt", "AttachmentPart", "BoundaryAction", "BridgeConfig", "CanvasFrame",
    "CanvasToken", "Capability", "Claim", "ConnectionState", "Conversation", "CustomPart",
    "Delivery", "Fence", "FilePart", "FileRef", "HistoryPage", "Invocation", "InvocationPrompt",
    "JsonObject", "KeyFingerprints", "KeySetProvenance", "Message", "MessagePatch", "Method",
    "OperationHistory", "Part", "Presign", "RealtimeToken", "Renewal", "ResolvedFile",
    "ResolvedOutput", "RpcResult", "Run", "SourcePart", "StopReason", "Target", "TerminalFrame",
    "TextPart", "ThinkingPart", "ToolResultPart", "ToolUsePart", "UploadedFile", "VerifiedToken",
]  # fmt: skip

JsonObject = Dict[str, Any]

Method = Literal[
    "session/prompt", "session/cancel", "session/clear", "session/set_mode", "session/set_model",
    "agent/create", "agent/update", "agent/delete", "agent/applyTemplate",
    "skills/list", "skills/install", "skills/update", "skills/uninstall",
    "models/list",
    "cron/list", "cron/status", "cron/add", "cron/update", "cron/remove", "cron/run", "cron/runs",
    "mcp/list", "mcp/prepare", "mcp/set", "mcp/unset",
    "canvas/toggle", "canvas/clear", "canvas/reference", "canvas/dimensions",
]  # fmt: skip
Capability = Literal[
    "transport", "agents.lifecycle", "skills", "models", "cron", "mcp", "conversation.control",
    "terminal", "canvas", "subagents",
]  # fmt: skip
CancelReason = Literal["user", "deadline", "lease", "shutdown"]
ConnectionState = Literal[
    "unknown", "connecting", "connected", "reconnecting", "disconnected", "failed"
]
StopReason = Literal[
    "end_turn", "max_tokens", "tool_use", "user_stop", "timeout", "error", "refused",
    "content_filter",
]  # fmt: skip
BoundaryAction = Literal["prepare", "resetting", "reset_done", "commit", "abort", "reconcile"]


# Deliveries and operations


class Delivery(TypedDict):
    deliveryId: str
    redelivered: bool
    idleMs: int
    message: Any
    executionGrant: NotRequired[str]


class Run(TypedDict):
    """Names one run of a prompt. Starting it adds the registration id."""

    operationId: str
    requestMessageId: str
    conversationId: str
    historyGeneration: str
    runtimeRunId: str
    activeRunRegistrationId: NotRequired[str]


class AttachmentPart(TypedDict):
    type: Literal["file"]
    blobRef: str  # for `gateway.OperationFiles.download_attachment`


class InvocationPrompt(TypedDict):
    text: str
    attachments: List[AttachmentPart]
    modelOverrideId: NotRequired[str]
    taskRequestMessageId: str  # the user's message
    replyMessageId: str  # the reply that Cloud has opened for it
    run: Run


class Invocation(TypedDict):
    """What a delivery asks for, as `delivery.parse` reads it."""

    operationId: str
    method: str
    params: JsonObject
    conversationId: NotRequired[str]  # a prompt always has one
    platformAgentId: NotRequired[str]  # the agent that is addressed
    deadline: NotRequired[float]  # in Unix seconds, by Cloud's clock
    executionGrant: NotRequired[str]
    prompt: NotRequired[InvocationPrompt]  # of a session/prompt
    record: JsonObject  # all that Cloud sent


class Renewal(TypedDict):
    renewed: List[str]
    notPending: List[str]


class OperationHistory(TypedDict):
    status: Literal["found", "not_found", "expired"]
    snapshot: NotRequired[Any]


class AppendReceipt(TypedDict):
    outcome: Literal["created", "duplicate", "reconciled", "outcome_unknown"]
    message: NotRequired[Any]
    history: NotRequired[Any]


# Chat


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingPart(TypedDict):
    type: Literal["thinking"]
    text: str
    state: NotRequired[Literal["streaming", "done"]]


class ToolUsePart(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    arguments: NotRequired[Any]
    state: NotRequired[Literal["streaming", "done"]]


class ToolResultPart(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Any
    is_error: NotRequired[bool]


class FilePart(TypedDict):
    type: Literal["file"]
    url: str
    mime_type: str
    name: NotRequired[str]
    size: NotRequired[int]


class SourcePart(TypedDict):
    type: Literal["source"]
    url: str
    title: NotRequired[str]
    snippet: NotRequired[str]


class CustomPart(TypedDict):
    type: Literal["custom"]
    kind: str
    data: Any


Part = Union[TextPart, ThinkingPart, ToolUsePart, ToolResultPart, FilePart, SourcePart, CustomPart]


class Message(TypedDict):
    id: str
    conversation_id: NotRequired[str]
    type: NotRequired[str]
    sender: NotRequired[str]
    content: NotRequired[Any]
    body: NotRequired[str]
    parts: NotRequired[List[Any]]
    state: NotRequired[str]
    stop_reason: NotRequired[str]
    reply_to: NotRequired[str]
    created_at: NotRequired[str]
    updated_at: NotRequired[str]
    offset: NotRequired[str]
    history_generation: NotRequired[str]
    idempotent: NotRequired[bool]


class MessagePatch(TypedDict, total=False):
    body: str
    body_append: str
    body_from: int
    parts: List[Any]
    state: str
    stop_reason: str


class HistoryPage(TypedDict):
    messages: List[Message]
    has_more: bool
    next_cursor: NotRequired[str]
    latest_offset: NotRequired[str]
    history_generation: NotRequired[str]
    history_boundary_offset: NotRequired[str]


class Conversation(TypedDict):
    id: str
    participants: List[str]
    metadata: NotRequired[Dict[str, str]]
    owner_identity_id: NotRequired[str]
    target_identity_id: NotRequired[str]
    target_kind: NotRequired[str]
    title: NotRequired[str]
    metadata_version: int
    history_generation: int
    last_activity_at: NotRequired[str]
    state: Literal["open", "closed"]
    closed_reason: NotRequired[str]
    single_shot: NotRequired[bool]
    deadline_at: NotRequired[str]
    created_at: str
    closed_at: NotRequired[str]


class RealtimeToken(TypedDict):
    token: str
    centrifugo_url: str
    channels: List[str]
    principal_id: NotRequired[str]
    expires_at: NotRequired[float]


# The terminal and the canvas


class TerminalFrame(TypedDict):
    """The caller sends the first six types, and the harness the rest."""

    type: Literal[
        "terminal.open", "terminal.resume", "terminal.input", "terminal.resize", "terminal.ping",
        "terminal.close", "terminal.opened", "terminal.output", "terminal.exit", "terminal.error",
        "terminal.pong",
    ]  # fmt: skip
    protocolVersion: Literal[1]
    clientId: str
    terminalId: str
    clientSequence: NotRequired[str]  # of each frame that comes
    sequence: NotRequired[str]  # of each that leaves: "1", "2" and so on, for each terminal
    lastServerSequence: NotRequired[str]  # resume
    columns: NotRequired[int]  # open, resize and opened
    rows: NotRequired[int]
    resumed: NotRequired[bool]  # opened
    data: NotRequired[str]  # input and output
    encoding: NotRequired[Literal["utf8", "base64"]]
    truncated: NotRequired[bool]  # output
    exitCode: NotRequired[int]  # exit
    code: NotRequired[str]  # error
    message: NotRequired[str]


class CanvasFrame(TypedDict):
    canvasId: str
    payload: bytes


# Gateway


class FileRef(TypedDict):
    fileId: str
    fileName: str
    mimeType: NotRequired[str]
    size: NotRequired[int]
    source: NotRequired[str]


class ResolvedFile(TypedDict, total=False):
    fileId: str
    fileName: str
    mimeType: str
    size: int
    downloadUrl: str


class ResolvedOutput(TypedDict):
    """Where to read back a file that a run has sent. The link lasts five minutes."""

    requestMessageId: str
    paramsHash: str
    activeRunRegistrationId: str
    file: JsonObject  # file_id, filename, content_type and size_bytes
    download: JsonObject  # url, required_headers, size_bytes and perhaps checksum_sha256
    transferPolicy: JsonObject  # allowedOrigin


class Presign(TypedDict):
    fileId: str
    uploadUrl: str


class UploadedFile(TypedDict):
    fileId: str
    uri: str
    fileName: str
    mimeType: str


class RpcResult(TypedDict):
    ok: bool
    status: int
    body: str
    rpc: JsonObject


class BridgeConfig(TypedDict):
    url: str
    region: NotRequired[str]


class CanvasToken(TypedDict):
    token: str
    relayUrl: str
    expiresAt: NotRequired[float]


# Claims and grants


class Claim(TypedDict):
    """What a claim adds to the lease."""

    claimId: str
    fencingToken: str
    operationId: str
    requestMessageId: str


class Fence(TypedDict):
    claimId: str
    handlerIdentity: str
    runtimeEpoch: str
    fencingToken: str
    journalStoreId: str
    journalGeneration: str


class Target(TypedDict):
    scope: Literal["instance", "agent", "conversation"]
    platformAgentId: NotRequired[str]
    runtimeAgentUid: NotRequired[str]
    runtimeLocalKey: NotRequired[str]
    platformConversationId: NotRequired[str]
    runtimeConversationUid: NotRequired[str]
    runtimeSessionKey: NotRequired[str]
    historyGeneration: NotRequired[str]
    targetMessageId: NotRequired[str]


class VerifiedToken(TypedDict):
    """A grant or a boundary assertion whose signature holds."""

    header: JsonObject
    claims: JsonObject
    compactHash: str


class KeyFingerprints(TypedDict):
    jwkThumbprint: str
    spkiSha256: str


class KeySetProvenance(TypedDict):
    sourceUrl: str
    etag: str
    issuer: Optional[str]
    audience: Optional[str]
    purpose: Optional[str]
    maxClaimTtlSeconds: Optional[float]


def required_keys(shape: type) -> Set[str]:
    """As `__required_keys__`, which counts every key where the library lacks NotRequired."""
    hints = shape.__annotations__
    return {key for key in hints if getattr(hints[key], "__origin__", None) is not NotRequired}
