"""RS256 tokens and the public keys that verify them."""

from __future__ import annotations

import base64
import hashlib
from typing import Any, NamedTuple

from ..errors import BeeOSError, GrantError
from ._json import as_object, decode, encode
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


def parse(compact: str) -> Token:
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
    """The kid alone, which costs less than `parse`. None if the header is malformed."""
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
