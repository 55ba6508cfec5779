"""Checking signatures, nonces and identity proofs."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections import OrderedDict
from datetime import datetime, timezone
from typing import Any, Mapping

from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from ._core import Json, Refusal, World

_SKEW = 60
_NONCES = 200_000
PROOF_FIELDS = "signaturePurpose instanceIdentityKeyId targetInstanceId nonce signedAt payloadHash"


def domain_hash(domain: str, value: Any) -> str:
    return hashlib.sha256(f"{domain}\n{_canonical(value)}".encode(errors="replace")).hexdigest()


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: name.encode("utf-16-be", "surrogatepass"))
        return "{" + ",".join([f"{_canonical(n)}:{_canonical(value[n])}" for n in names]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_canonical(item) for item in value]) + "]"
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return json.dumps(value, ensure_ascii=False)
    if value == 0:
        return "0"
    mantissa, _, power = repr(abs(float(value))).partition("e")
    whole, _, fraction = mantissa.partition(".")
    digits = (whole + fraction).lstrip("0")
    point = len(digits) - len(fraction) + int(power or 0)
    digits, sign = digits.rstrip("0"), "-" if value < 0 else ""
    if 0 < point <= 21:
        return sign + f"{digits[:point].ljust(point, '0')}.{digits[point:]}".rstrip(".")
    if -6 < point <= 0:
        return f"{sign}0.{'0' * -point}{digits}"
    return sign + f"{digits[0]}.{digits[1:]}".rstrip(".") + f"e{point - 1:+d}"


class Auth:
    """Trusts the first key that signs correctly."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._key: bytes | None = None
        self._nonces: OrderedDict[str, None] = OrderedDict()

    def check_request(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> None:
        key, signature, stamp, nonce = (
            headers.get(f"x-agent-{name}", "")
            for name in ("public-key", "signature", "timestamp", "nonce")
        )
        message = f"{method}|{path}||{hashlib.sha256(body).hexdigest()}|{stamp}|{nonce}"
        self.check_signature(key, signature, message, stamp, nonce)

    def check_signature(
        self, key: str, signature: str, message: str, stamp: Any, nonce: str
    ) -> None:
        try:
            public = base64.b64decode(key, validate=True)
            VerifyKey(public).verify(message.encode(), base64.b64decode(signature, validate=True))
            moment = int(stamp)
        except (ValueError, CryptoError):
            raise Refusal(401, "invalid_signature", "the signature does not hold") from None
        self._key = self._key or public
        if public != self._key:
            raise Refusal(401, "unknown_key", "this local cloud trusts the first key that it saw")
        self._check_fresh(moment, nonce)

    def check_proof(self, body: Json, purpose: str, domain: str) -> str:
        """Returns the payload's hash."""
        assert self._key
        proof = [str(body.get(name)) for name in PROOF_FIELDS.split()]
        said_purpose, key_id, instance, nonce, signed_at, said_hash = proof
        outside = {*PROOF_FIELDS.split(), "signature"}
        digest = domain_hash(domain, {k: v for k, v in body.items() if k not in outside})
        if instance != self._world.instance_id:
            raise Refusal(403, "wrong_instance", "the key is bound to another instance")
        lines = ["beeos-cloud-runtime-identity-v1", purpose, key_id, instance, signed_at, nonce]
        signature = str(body.get("signature"))
        try:
            moment = datetime.strptime(signed_at, "%Y-%m-%dT%H:%M:%S.%fZ")
            raw = base64.urlsafe_b64decode(signature + "==")
            VerifyKey(self._key).verify("\n".join([*lines, digest]).encode(), raw)
        except (ValueError, CryptoError):
            raise Refusal(401, "invalid_proof", "the identity proof does not hold") from None
        honest = (purpose, hashlib.sha256(self._key).hexdigest(), digest)
        well_formed = re.fullmatch(r"[\w-]{24} [\w-]{86} .{24}", f"{nonce} {signature} {signed_at}")
        if (said_purpose, key_id, said_hash) != honest or not well_formed:
            raise Refusal(401, "invalid_proof", "the identity proof is malformed")
        self._check_fresh(moment.replace(tzinfo=timezone.utc).timestamp(), nonce)
        return digest

    def _check_fresh(self, moment: float, nonce: str) -> None:
        if abs(moment - self._world.now()) > _SKEW:
            raise Refusal(401, "stale_timestamp", "the timestamp is outside the allowed skew")
        if not nonce or nonce in self._nonces:
            raise Refusal(401, "nonce_reused", "the nonce has been used")
        self._nonces[nonce] = None
        if len(self._nonces) > _NONCES:
            self._nonces.popitem(last=False)
