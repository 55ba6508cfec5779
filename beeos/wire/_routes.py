"""The 59 HTTP operations with the paths and URLs that reach them, and the 29 runtime methods."""

from __future__ import annotations

import difflib
import ipaddress
import re
from typing import Iterable, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from typing_extensions import get_args

from ..errors import ConfigError
from ._json import listed, storable
from ._types import Capability, Method

# Operation id, method, path, and "again" where a call other than a GET is safe to repeat.
_GATEWAY_SIGNED = """
runtimeRegister POST /api/v1/runtime/registrations
runtimeHeartbeat POST /api/v1/runtime/registrations/{}/heartbeat
agentGet GET /api/v1/agents/{}
agentUpdate PATCH /api/v1/agents/{}
agentSync POST /api/v1/agents/sync again
agentFilesList GET /api/v1/agent/files
agentFilePresign POST /api/v1/agent/files/presign
agentFileConfirm POST /api/v1/agent/files/confirm
agentFileResolve GET /api/v1/agent/files/{}/resolve
canvasTokenCreate POST /api/v1/canvas/token again
a2aDiscover GET /api/v1/a2a/discover
a2aJsonRpc POST /api/v1/a2a/{}/jsonrpc
a2aTaskGet GET /api/v1/a2a/tasks/{}
messagingTokenCreate POST /api/v1/messaging/token again
runtimeResourceRedeem POST /api/v1/internal/runtime/operations/{}/resources/{}/{}/redeem
agentTemplateOriginReport POST /api/v1/agents/{}/template-origin
channelCreate POST /api/v1/channels
a2aTaskComplete POST /api/v1/a2a/tasks/{}/complete
agentEventPublish POST /api/v1/agent/events
bridgeConfigGet GET /api/v1/bridge/config
agentConnectorMcp POST /api/v1/agent/connectors/mcp
automationList GET /api/v1/automations
automationCreate POST /api/v1/automations
automationWebhookCreate POST /api/v1/automations/webhooks
automationGet GET /api/v1/automations/{}
automationRunsList GET /api/v1/automations/{}/runs
automationRunCreate POST /api/v1/automations/{}/runs
automationRunGet GET /api/v1/automations/{}/runs/{}
"""
_GATEWAY_LEASE = """
runtimeOutputFilePresign POST /api/v1/internal/runtime/operations/{}/output-files/presign again
runtimeOutputFileConfirm POST /api/v1/internal/runtime/operations/{}/output-files/confirm again
runtimeOutputFileResolve POST /api/v1/internal/runtime/operations/{}/output-files/resolve again
runtimeInputFilesResolve POST /api/v1/internal/runtime/operations/{}/input-files/resolve again
"""
_MESSAGE_LEASE = """
runtimeRealtimeTokenCreate POST /api/v1/runtime/realtime/token again
runtimeConversationSync POST /api/v1/runtime/conversations
runtimeConversationMessagesList GET /api/v1/runtime/conversations/{}/messages
runtimeConversationMessageCreate POST /api/v1/runtime/conversations/{}/messages
runtimeConversationMessageGet GET /api/v1/runtime/conversations/{}/messages/{}
runtimeConversationMessagePatch PATCH /api/v1/runtime/conversations/{}/messages/{}
runtimeConversationRunStart POST /api/v1/runtime/conversations/{}/runs/start again
runtimeConversationRunFinish POST /api/v1/runtime/conversations/{}/runs/finish again
runtimeDeliveriesRead POST /api/v1/runtime/deliveries/read
runtimeDeliveriesRenew POST /api/v1/runtime/deliveries/renew again
runtimeDeliveriesAck POST /api/v1/runtime/deliveries/ack again
runtimeOperationHistoryGet GET /api/v1/runtime/operations/{}/history
runtimeOperationMessageAppend POST /api/v1/runtime/operations/{}/messages
conversationMessagesList GET /api/v2/conversations/{}/messages
conversationMessageSend POST /api/v2/conversations/{}/messages
runtimeHistoryBoundaryPrepare POST /api/v1/runtime/conversations/{}/history-boundary/prepare again
runtimeHistoryBoundaryResetting POST /api/v1/runtime/conversations/{}/history-boundary/resetting again
runtimeHistoryBoundaryResetDone POST /api/v1/runtime/conversations/{}/history-boundary/reset_done again
runtimeHistoryBoundaryCommit POST /api/v1/runtime/conversations/{}/history-boundary/commit again
runtimeHistoryBoundaryAbort POST /api/v1/runtime/conversations/{}/history-boundary/abort again
runtimeHistoryBoundaryReconcile POST /api/v1/runtime/conversations/{}/history-boundary/reconcile again
runtimeConversationMetadataModel POST /api/v1/runtime/conversations/{}/metadata/model again
runtimeConversationCronDelivery POST /api/v1/runtime/conversations/{}/deliveries/cron again
runtimeClaimNext POST /api/v1/runtime/claims/next
runtimeClaimExact POST /api/v1/runtime/operations/{}/claims
runtimeClaimRenew POST /api/v1/runtime/operations/{}/claims/renew
runtimeClaimRelease POST /api/v1/runtime/operations/{}/claims/release
"""


class Route(NamedTuple):
    operation: str
    method: str
    path: str
    service: str  # "gateway" or "message"
    auth: str  # "signed", "lease" or "none"
    repeatable: bool
    accept: str = "application/json"

    def fill(self, *ids: str) -> str:
        return self.path.format(*map(_segment, ids))


ROUTES = {
    operation: Route(operation, method, path, service, auth, method == "GET" or bool(again))
    for table, service, auth in (
        (_GATEWAY_SIGNED, "gateway", "signed"),
        (_GATEWAY_LEASE, "gateway", "lease"),
        (_MESSAGE_LEASE, "message", "lease"),
    )
    for operation, method, path, *again in map(str.split, table.strip().splitlines())
}


def raw_route(method: str, path: str, service: str, auth: str, idempotent: bool) -> Route:
    """A route outside the table. Ids in its path are already percent-encoded."""
    method = method.strip().upper()
    if not re.fullmatch("[A-Z]+", method):
        raise ConfigError(f"{method!r} is not an HTTP method")
    if not path.startswith("/") or "?" in path or "#" in path:
        raise ConfigError("a path starts with / and has no ? or #; pass a query as query=")
    path = _requote(path)
    repeatable = idempotent or method == "GET"
    return Route(f"{method} {path}", method, path, service, auth, repeatable, "*/*")


def base_url(text: str) -> str:
    """A service URL as people type it, in the one form that is sent and signed."""
    try:
        url = urlsplit(text.strip())
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError:
        raise ConfigError("has a malformed host or port") from None
    if url.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host):
        raise ConfigError("must be a URL that starts with https:// or http://")
    if url.username is not None or url.query or url.fragment:
        raise ConfigError("must be a URL without a user, a query or a fragment")
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    return f"{url.scheme}://{authority}{_requote(url.path.rstrip('/'))}"


def split_url(url: str) -> tuple[str, str]:
    """The origin in its plain form, and the rest exactly as it was signed."""
    try:
        parts = urlsplit(url.strip())
        origin = base_url(f"{parts.scheme}://{parts.netloc}")
    except ValueError:
        raise ConfigError("a URL must be https:// or http://, with no user") from None
    default_port = ":443" if parts.scheme == "https" else ":80"
    if origin.endswith(default_port):
        origin = origin[: -len(default_port)]
    return origin, (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def is_at(url: str, origin: str) -> bool:
    """Whether a URL is https, and at this origin."""
    try:
        own = split_url(url)[0]
        return own.startswith("https://") and own == split_url(origin)[0]
    except ConfigError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_encrypted(origin: str) -> None:
    """Refuse an origin that credentials and chats would reach over the network in the clear."""
    url = urlsplit(origin)
    if url.scheme == "http" and not is_loopback(url.hostname or ""):
        raise ConfigError(
            f"{url.netloc} would be reached by http:// or ws://, so secrets would travel in the "
            "clear. Use https://, or on a network that you trust, --allow-http (allow_http=True)"
        )


def _requote(path: str) -> str:
    return "/".join(part and _segment(unquote(part)) for part in path.split("/"))


def is_id(value: object) -> bool:
    """Whether it can stand in a path, and reach Cloud unchanged."""
    # Proxies and servers fold these away, and the request would reach another route.
    if not isinstance(value, str) or value in ("", ".", ".."):
        return False
    return storable(value).decode() == value


def _segment(text: str) -> str:
    if not is_id(text):
        raise ConfigError(f"{text!r} cannot be an id in a path")
    return quote(text, safe="")


# The 29 runtime methods and the capabilities that they bring.


PROMPT, CANCEL, CLEAR = "session/prompt", "session/cancel", "session/clear"
REQUEST = "agent_request"  # no runtime method, but what another agent's request is counted as
METHODS: tuple[str, ...] = get_args(Method)
_CAPABILITIES: tuple[str, ...] = get_args(Capability)
_FAMILIES = {"agent": "agents.lifecycle", "session": "conversation.control"}


def check_method(name: str) -> None:
    _check(name, METHODS, "runtime method")


def advertised(methods: Iterable[str], extra: Iterable[str]) -> tuple[list[str], list[str]]:
    """Methods and capabilities in a fixed order: a registration id is bound to its payload."""
    wanted, capabilities = set(listed(methods)), {"transport", *listed(extra)}
    for method in wanted:
        check_method(method)
        family = method.partition("/")[0]
        capabilities.add(_FAMILIES.get(family, family))
    for capability in capabilities:
        _check(capability, _CAPABILITIES, "capability")
    return sorted(wanted, key=METHODS.index), sorted(capabilities, key=_CAPABILITIES.index)


def _check(name: str, known: tuple[str, ...], what: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(str(name).lower(), known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(known)}"
        raise ConfigError(f"{name!r} is not a {what}; {hint}")
