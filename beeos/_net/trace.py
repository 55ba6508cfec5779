"""The redacted wire trace: every exchange, on the logger `beeos.wire` below DEBUG."""

from __future__ import annotations

import logging

from ..errors import BeeOSError
from ..wire._json import decode, encode
from ..wire._redact import redact, scrub, secrets_in

TRACE = 5
log = logging.getLogger("beeos.wire")

_SHOWN = 8_192
# Their bodies hold the user's own secrets, under names that we cannot know.
_OPAQUE = ("runtimeResourceRedeem", "agentConnectorMcp", "messagingTokenCreate")


def exchange(
    label: str, line: str, headers: dict[str, str], sent: object, status: object, got: object
) -> None:
    secrets = secrets_in(headers)
    succeeded = isinstance(status, int) and status < 300
    request = shown(sent, secrets, opaque=label in _OPAQUE)
    answer = shown(got, secrets, opaque=label in _OPAQUE and succeeded)
    # A storage's own headers may hold keys, under any name.
    head = list(headers) if label in ("upload", "download") else redact(headers)
    log.log(TRACE, "%s %s %s %s -> %s %s", label, scrub(line), head, request, status, answer)


def frame(socket: str, message: str | bytes) -> None:
    if log.isEnabledFor(TRACE):
        log.log(TRACE, "%s <- %s", socket, shown(message, []))


def shown(body: object, secrets: list[str], *, opaque: bool = False) -> str:
    if not isinstance(body, (str, bytes)):
        return "-"
    if not opaque:
        try:
            return scrub(encode(redact(decode(body))).decode(), secrets)[:_SHOWN]
        except BeeOSError:
            pass
    return f"({len(body)} bytes)"
