"""Request signatures and identity proofs. Time and nonce are passed in."""

from __future__ import annotations

import base64
import hashlib
from typing import Any, Mapping
from urllib.parse import unquote

from ..keys import Key
from ._json import domain_hash, format_time

_PROOF_DOMAINS = {
    "runtime.register": "beeos.runtime.registration.v1",
    "runtime.heartbeat": "beeos.runtime.heartbeat.v1",
}


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def b64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def signed_headers(
    key: Key, method: str, target: str, body: bytes, *, now: float, nonce: str
) -> dict[str, str]:
    """`target` is the path and query as they are sent."""
    path = unquote(target.partition("?")[0])
    message = f"{method}|{path}||{sha256(body)}|{int(now)}|{nonce}"
    return {
        "X-Agent-Public-Key": b64(key.public_key),
        "X-Agent-Signature": b64(key.sign(message.encode())),
        "X-Agent-Timestamp": str(int(now)),
        "X-Agent-Nonce": nonce,
    }


def with_proof(
    key: Key,
    purpose: str,
    instance_id: str,
    payload: Mapping[str, Any],
    *,
    now: float,
    nonce: bytes,
) -> dict[str, Any]:
    """The body of a registration or a heartbeat: its payload and the identity proof."""
    key_id, signed_at = sha256(key.public_key), format_time(now)
    payload_hash = domain_hash(_PROOF_DOMAINS[purpose], payload)
    lines = (purpose, key_id, instance_id, signed_at, b64url(nonce), payload_hash)
    signature = key.sign("\n".join(("beeos-cloud-runtime-identity-v1", *lines)).encode())
    return {
        **payload,
        "signaturePurpose": purpose,
        "instanceIdentityKeyId": key_id,
        "targetInstanceId": instance_id,
        "nonce": b64url(nonce),
        "signedAt": signed_at,
        "payloadHash": payload_hash,
        "signature": b64url(signature),
    }
