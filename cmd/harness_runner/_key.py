"""A public key in the forms that binding an instance may ask for."""

from __future__ import annotations

import base64
import hashlib

from beeos import Key

_DER_PREFIX = bytes.fromhex("302a300506032b6570032100")  # RFC 8410's SubjectPublicKeyInfo


def in_base64(key: Key) -> str:
    return base64.b64encode(key.public_key).decode()


def other_forms(key: Key) -> list[str]:
    fingerprint = hashlib.sha256(key.public_key).hexdigest()
    return [
        f"in DER form {base64.b64encode(_DER_PREFIX + key.public_key).decode()}",
        f"fingerprint {fingerprint} (its first 16 characters: {fingerprint[:16]})",
    ]
