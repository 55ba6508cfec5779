"""Grants and boundary assertions: RS256 tokens, their keys, and how their claims bind to work."""

from __future__ import annotations

import base64
import hashlib
from typing import Any, Mapping, NamedTuple

from ..errors import BeeOSError, GrantError
from ._assumed import request_of
from ._json import as_object, decode, domain_hash, encode
from ._routes import PROMPT
from ._signing import b64url, sha256
from ._types import JsonObject, KeyFingerprints

_MAX_TOKEN = 65_536
_BITS = range(2_048, 16_385)
_SHA256_DIGEST_INFO = bytes.fromhex("3031300d060960864801650304020105000420")
_RSA_ALGORITHM = bytes.fromhex("300d06092a864886f70d0101010500")


class Token(NamedTuple):
    header: JsonObject
    claims: JsonObject
    signed: bytes
    signature: bytes


class RsaKey(NamedTuple):
    n: int
    e: int

    def verifies(self, message: bytes, signature: bytes) -> bool:
        """RFC 8017, 8.2.2: encode what it must hold, and compare. No padding is parsed."""
        size, number = (self.n.bit_length() + 7) // 8, int.from_bytes(signature, "big")
        if len(signature) != size or number >= self.n:
            return False
        digest = _SHA256_DIGEST_INFO + hashlib.sha256(message).digest()
        expected = b"\x00\x01" + b"\xff" * (size - len(digest) - 3) + b"\x00" + digest
        return pow(number, self.e, self.n).to_bytes(size, "big") == expected

    def fingerprints(self) -> KeyFingerprints:
        n, e = (b64url(x.to_bytes((x.bit_length() + 7) // 8, "big")) for x in self)
        integers = b"".join(_der(0x02, x.to_bytes(x.bit_length() // 8 + 1, "big")) for x in self)
        spki = _der(0x30, _RSA_ALGORITHM + _der(0x03, b"\x00" + _der(0x30, integers)))
        thumbprint = sha256(encode({"e": e, "kty": "RSA", "n": n}))
        return {"jwkThumbprint": thumbprint, "spkiSha256": sha256(spki)}


def parse_token(compact: str) -> Token:
    """Split a token and check its header. Nothing in it is trusted yet."""
    if len(compact) > _MAX_TOKEN or compact.count(".") != 2:
        raise GrantError("the token is not a JWT of at most 64 KiB")
    header_data, claims_data, signature = map(_from_b64url, compact.split("."))
    try:
        header, claims = decode(header_data), decode(claims_data)
    except BeeOSError:
        header = claims = None
    if not (isinstance(header, dict) and isinstance(claims, dict)):
        raise GrantError("the token's header or claims are not a JSON object")
    if header.get("alg") != "RS256":
        raise GrantError("the token's alg is not RS256")
    if header.get("typ") != "JWT" or not isinstance(header.get("kid"), str) or "crit" in header:
        raise GrantError("the token's header must have typ JWT and a kid, and no crit")
    return Token(header, claims, compact.rpartition(".")[0].encode(), signature)


def key_id(compact: str) -> str | None:
    """The kid alone, which costs less than `parse_token`. None if the header is malformed."""
    try:
        return str(as_object(decode(_from_b64url(compact.partition(".")[0]))).get("kid"))
    except BeeOSError:
        return None


def usable_keys(jwks: list[Any]) -> dict[str, RsaKey]:
    """The RS256 signing keys of at least 2,048 bits, by kid."""
    named = [jwk for jwk in map(as_object, jwks) if isinstance(jwk.get("kid"), str)]
    if len({jwk["kid"] for jwk in named}) != len(named):
        raise GrantError("a kid appears twice")
    keys = {}
    for jwk in named:
        try:
            n, e = (int.from_bytes(_from_b64url(jwk.get(name)), "big") for name in "ne")
        except GrantError:
            continue
        fit = (jwk.get("kty"), jwk.get("alg"), jwk.get("use")) == ("RSA", "RS256", "sig")
        if fit and n.bit_length() in _BITS and e % 2 and 3 <= e < 1 << 64:
            keys[jwk["kid"]] = RsaKey(n, e)
    return keys


def _from_b64url(text: Any) -> bytes:
    try:
        data = base64.urlsafe_b64decode(text + "==")
        if b64url(data) == text:
            return data
    except (TypeError, ValueError):
        pass
    raise GrantError("the token is not canonical unpadded base64url")


def _der(tag: int, content: bytes) -> bytes:
    """One ASN.1 value. A length of 128 or more is preceded by the count of its own bytes."""
    length = len(content).to_bytes((len(content).bit_length() + 7) // 8, "big")
    head = [tag] if len(content) < 128 else [tag, 0x80 | len(length)]
    return bytes(head) + length + content


# How the claims of a grant or a boundary assertion bind to an operation.
#
# Which claims exist, and where a target's fields sit, is partly our own reading of the contract;
# docs/assumptions.md says which. Each check raises for a claim that differs. It returns the
# lapses, which only strict checking refuses: expiry, and what is absent.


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
