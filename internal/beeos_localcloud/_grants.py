"""Signing execution grants, and publishing their key. Needs `cryptography`."""

from __future__ import annotations

import base64
import functools
import threading
from typing import Any

from ._core import Answer, Json, Request, World, dumps, new_id, route

_KIND = {
    "issuer": "beeos-cloud-gateway",
    "audience": "beeos-cloud-runtime-command",
    "purpose": "cloud-runtime-execution-grant",
}
_KEYS_ROUTE = "GET /.well-known/runtime-execution-grant-jwks.json"
_BOUND = (
    "operationId requestMessageId instanceId leaseId dispatchEpoch method requestHash paramsHash "
    "commandHash idempotencyKeyHash authorityRealm cloudSubject command"
)


_making = threading.Lock()  # lru_cache lets two first callers each make a key


def _private_key() -> Any:
    with _making:
        return _generate_once()


@functools.lru_cache(maxsize=None)
def _generate_once() -> Any:
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(65537, 2048)


def _b64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class NoGrants:
    """A cloud that signs nothing still has a key set, with no key in it."""

    @route("grantKeys", _KEYS_ROUTE, "gateway", "none")
    def key_set(self, request: Request) -> Json:
        return {**_KIND, "maxClaimTtlSeconds": 60, "keys": []}


class Grants:
    def __init__(self, world: World) -> None:
        self._world = world

    def claims(self, record: Json, handler: str) -> Json:
        now = int(self._world.now())
        return {
            "iss": _KIND["issuer"],
            "aud": _KIND["audience"],
            "purpose": _KIND["purpose"],
            "sub": handler,
            "handlerIdentity": handler,
            "jti": new_id(),
            "iat": now,
            "exp": now + 60,
            **{name: record[name] for name in _BOUND.split()},
        }

    def sign(self, claims: Json) -> str:
        from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
        from cryptography.hazmat.primitives.hashes import SHA256

        header = {"alg": "RS256", "typ": "JWT", "kid": "local"}
        text = f"{_b64url(dumps(header))}.{_b64url(dumps(claims))}"
        return f"{text}.{_b64url(_private_key().sign(text.encode(), PKCS1v15(), SHA256()))}"

    @route("grantKeys", _KEYS_ROUTE, "gateway", "none")
    def key_set(self, request: Request) -> Answer:
        modulus = _private_key().public_key().public_numbers().n.to_bytes(256, "big")
        key = {"kty": "RSA", "alg": "RS256", "use": "sig", "kid": "local", "e": "AQAB"}
        document = {**_KIND, "maxClaimTtlSeconds": 60, "keys": [{**key, "n": _b64url(modulus)}]}
        return Answer(200, document, {"ETag": f'"{modulus[:8].hex()}"'})
