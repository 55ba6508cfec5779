"""How the claims of a grant or a boundary assertion bind to an operation.

Which claims exist, and where a target's fields sit, is partly our own reading of the contract;
docs/assumptions.md says which. Each check raises for a claim that differs. It returns the
lapses, which only strict checking refuses: expiry, and what is absent.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from ..errors import BeeOSError, GrantError
from ._assumed import request_of
from ._canonical import domain_hash
from ._json import as_object
from ._methods import PROMPT
from ._types import JsonObject

MAX_LIFETIME = 60
_SKEW = 30
_BOUND_TO_RECORD = (
    "operationId", "requestMessageId", "instanceId", "leaseId", "dispatchEpoch", "method",
    "requestHash", "paramsHash", "commandHash", "idempotencyKeyHash", "authorityRealm",
    "cloudSubject", "command",
)  # fmt: skip


class Kind(NamedTuple):
    issuer: str
    audience: str
    purpose: str


GRANT = Kind("beeos-cloud-gateway", "beeos-cloud-runtime-command", "cloud-runtime-execution-grant")
BOUNDARY = Kind("message-service", "beeos-runtime-execution-boundary", "runtime-execution-boundary")


def check_envelope(claims: JsonObject, kind: Kind, now: float) -> list[str]:
    if claims.get("iss") != kind.issuer:
        raise GrantError(f"its issuer is not {kind.issuer}")
    if claims.get("aud") not in (kind.audience, [kind.audience]):
        raise GrantError(f"its audience is not {kind.audience}")
    lapses = _compare(claims, {"purpose": kind.purpose}, required=kind is GRANT)
    issued, expires = claims.get("iat"), claims.get("exp")
    if type(issued) is not int or type(expires) is not int:
        lapses.append("iat or exp is not an integer")
    elif not 0 < expires - issued <= MAX_LIFETIME:
        lapses.append(f"its lifetime is not within {MAX_LIFETIME} s")
    elif expires < now - _SKEW:
        lapses.append("it has expired")
    elif issued > now + _SKEW:
        lapses.append("it is not valid yet")
    return lapses


def check_grant(claims: JsonObject, record: JsonObject, handler: str, instance: str) -> list[str]:
    method, params = request_of(record)
    stated = {**{name: record.get(name) for name in _BOUND_TO_RECORD}, "method": method}
    ours = {"sub": handler, "handlerIdentity": handler, "instanceId": instance}
    lapses = _compare(claims, stated, required=method == PROMPT)
    lapses += _compare(claims, ours, required=method == PROMPT)
    lapses += _compare(claims, {"operationId": record.get("operationId")}, required=True)
    hashed = {
        "requestHash": ("request", record.get("request")),
        "paramsHash": ("params", {"method": method, "params": params}),
        "commandHash": ("command", record.get("command") and {"command": record["command"]}),
    }
    try:
        actual = {
            name: value and domain_hash(f"beeos.runtime.{domain}.v1", value)
            for name, (domain, value) in hashed.items()
            if name in claims
        }
    except BeeOSError as error:
        raise GrantError(f"the operation cannot be hashed: {error}") from None
    return lapses + _compare(claims, actual, required=False)


def check_target(claims: JsonObject, target: Mapping[str, Any]) -> list[str]:
    context = as_object(as_object(claims.get("command")).get("context"))
    nested = {**as_object(context.get("agent")), **as_object(context.get("conversation"))}
    return _compare({**claims, **context, **nested}, target, required=True)


def check_boundary(
    claims: JsonObject, grant: JsonObject, grant_hash: str, fence: Mapping[str, Any]
) -> list[str]:
    mode, follows = claims.get("executionMode"), "predecessorExecutionBoundaryId" in claims
    if mode not in ("start", "resume") or follows != (mode == "resume"):
        raise GrantError("it must be a start, or a resume that names its predecessor")
    shared = {name: grant.get(name) for name in ("operationId", "requestMessageId", "commandHash")}
    return _compare(claims, {**shared, **fence, "executionGrantHash": grant_hash}, required=True)


def _compare(claims: JsonObject, expected: Mapping[str, Any], *, required: bool) -> list[str]:
    lapses = []
    for name, value in expected.items():
        claim = claims.get(name)
        if claim is None:
            if required:
                lapses.append(f"it has no {name}")
        elif value is None:
            lapses.append(f"the operation has no {name} to compare")
        elif not _is_same(claim, value):
            raise GrantError(f"its {name} differs from the operation's")
    return lapses


def _is_same(claim: object, value: object) -> bool:
    """A counter may come as a number on one side and as its digits on the other."""
    has_integer = int in (type(claim), type(value))
    return claim == value or (has_integer and str(claim) == str(value))
