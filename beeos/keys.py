"""The instance's Ed25519 key: loading it, making it, or leaving it with a signer."""

from __future__ import annotations

import base64
import json
import os
import re
from typing import Callable

from ._runtime.host import expand
from ._runtime.threads import blocking
from .errors import ConfigError

__all__ = ["Key", "keygen", "load_key"]

_VERSION = 1
_MAX_FILE = 65_536
_PEM = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END", re.DOTALL)
# PKCS #8 (RFC 8410): the Ed25519 algorithm and seed, then in version 2 the public key.
_PKCS8 = re.compile(
    rb"\x30.{1,2}\x02\x01.\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20(.{32})(?:\x81\x21\x00(.{32}))?",
    re.DOTALL,
)


class Key:
    """A public key and a function that signs bytes with its private half, in an HSM or not."""

    def __init__(self, public_key: bytes, signer: Callable[[bytes], bytes]) -> None:
        if len(public_key) != 32:
            raise ConfigError("public_key must be the 32 raw bytes of an Ed25519 key")
        self.public_key = bytes(public_key)
        self._signer = blocking(signer, "a signer")

    def sign(self, message: bytes) -> bytes:
        """The 64-byte signature of a message."""
        signature = self._signer(message)
        if len(signature) != 64:
            raise ConfigError("the signer must return the 64 bytes of the signature alone")
        return signature

    def __repr__(self) -> str:
        return f"Key(public_key={base64.b64encode(self.public_key).decode()!r})"


def load_key(path: str | os.PathLike[str]) -> Key:
    """Read JSON, a base64 or hex seed, libsodium's 64 bytes, or an unencrypted PEM."""
    full = expand(path)
    try:
        with open(full, "rb") as file:
            return _parse(file.read(_MAX_FILE + 1))
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    except ConfigError as error:
        cause = str(error)
    # Raised out here so that no chained exception carries the file's bytes.
    raise ConfigError(f"key file {_path_to_show(path)} {cause}")


def keygen(path: str | os.PathLike[str]) -> Key:
    """Write a new key to a file that only its owner can read. Never overwrites."""
    seed = os.urandom(32)
    key = _from_seed(seed)
    document = {
        "version": _VERSION,
        "publicKey": base64.b64encode(key.public_key).decode(),
        "privateKey": base64.b64encode(seed).decode(),
    }
    path = os.path.abspath(expand(path))
    if os.path.lexists(path):
        raise ConfigError(f"{path} already exists; a key file is never overwritten")
    descriptor = None
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=2) + "\n")
            file.flush()
            os.fsync(descriptor)
    except OSError as error:
        if descriptor is not None:
            os.unlink(path)
        raise ConfigError(f"key file {path} cannot be written ({error.strerror})") from None
    return key


def _path_to_show(path: str | os.PathLike[str]) -> str:
    """The path, unless the key itself was pasted where its path belongs."""
    text = os.fspath(path)
    pasted = re.search(r"PRIVATE KEY|privateKey|^[\w+/-]{43,}=+$|^[0-9a-fA-F]{64,}$", text)
    return "(the setting holds a key, not a path)" if pasted else text


def _from_seed(seed: bytes) -> Key:
    from nacl.signing import SigningKey  # a key with its own signer needs no pynacl

    private = SigningKey(seed)
    return Key(bytes(private.verify_key), lambda message: private.sign(message).signature)


def _parse(data: bytes) -> Key:
    if len(data) > _MAX_FILE:
        raise ConfigError("is too large to be a key")
    try:
        document = json.loads(data)  # in UTF-8, UTF-16 or UTF-32
    except (ValueError, RecursionError):
        document = None
    if isinstance(document, dict):
        return _from_json(document)
    try:
        text = data.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        if len(data) == 64:
            return _checked_key(data)
        raise ConfigError(
            "is neither JSON nor UTF-8 text; if it is UTF-16, save it as UTF-8"
        ) from None
    if not text:
        raise ConfigError("is empty")
    if text.startswith("{"):
        raise ConfigError("starts like JSON but is not valid JSON")
    pem = _PEM.search(text)
    if pem:
        return _parse_pem(pem[1], pem[2])
    if text.startswith("ssh-"):
        raise ConfigError("holds an SSH public key, not an Ed25519 private key")
    return _checked_key(_from_hex_or_base64(text))


def _from_json(document: dict[str, object]) -> Key:
    fields = {name.strip().lower(): value for name, value in document.items()}
    if str(fields.get("version", _VERSION)) != str(_VERSION):
        raise ConfigError(f'has a "version" other than {_VERSION}, which is all this release reads')
    private, public = fields.get("privatekey"), fields.get("publickey")
    if not isinstance(private, str):
        raise ConfigError('has no "privateKey" text')
    return _checked_key(
        _from_hex_or_base64(private), None if public is None else _from_hex_or_base64(str(public))
    )


def _parse_pem(label: str, body: str) -> Key:
    if label != "PRIVATE KEY":
        raise ConfigError(f"holds a PEM {label}, not an unencrypted Ed25519 PRIVATE KEY")
    found = _PKCS8.match(_from_hex_or_base64(body))
    if not found:
        raise ConfigError("holds another type of key than Ed25519")
    return _checked_key(found[1], found[2])


def _from_hex_or_base64(text: str) -> bytes:
    text = "".join(text.split()).strip("\"'")
    try:
        if re.fullmatch(r"(0[xX])?([0-9a-fA-F]{64}){1,2}", text):
            return bytes.fromhex(text.lower().replace("0x", ""))
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ConfigError("holds text that is neither base64 nor hex") from None


def _checked_key(secret: bytes, public: bytes | None = None) -> Key:
    """`secret` is a seed, or a seed and its public key. A public key that is given must match."""
    if len(secret) not in (32, 64):
        raise ConfigError(f"holds {len(secret)} bytes, but an Ed25519 private key has 32 or 64")
    key = _from_seed(secret[:32])
    if any(given and given != key.public_key for given in (secret[32:], public)):
        raise ConfigError("holds a public key that does not match its private key")
    return key
