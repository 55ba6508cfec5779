import base64
import json
import os
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, x25519

from beeos import Key, keygen, load_key
from beeos.errors import ConfigError
from support import IS_POSIX, KEY, TESTDATA

SEED = bytes(range(32))
B64, PUBLIC = base64.b64encode(SEED).decode(), base64.b64encode(KEY.public_key).decode()
PRIVATE = ed25519.Ed25519PrivateKey.from_private_bytes(SEED)


def as_pem(key, form=pem.PrivateFormat.PKCS8, password=None):
    lock = pem.BestAvailableEncryption(password) if password else pem.NoEncryption()
    return key.private_bytes(pem.Encoding.PEM, form, lock).decode()


FORMS = {
    "version 1": (TESTDATA / "keys" / "v1.json").read_text(),
    "vendor": json.dumps({"publicKey": PUBLIC, "privateKey": B64}, indent=2),
    "base64": B64,
    "unpadded": B64.rstrip("="),
    "hex": SEED.hex(),
    "upper hex": SEED.hex().upper(),
    "libsodium": base64.encodebytes(SEED + KEY.public_key).decode(),
    "libsodium hex": (SEED + KEY.public_key).hex(),
    "pem": as_pem(PRIVATE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_loads_as_people_save_it(form, tmp_path):
    text = FORMS[form]
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n") + "\r\n", f"\n  {text} \t\n\n"):
        (tmp_path / "key").write_bytes(saved.encode())
        assert load_key(tmp_path / "key").sign(b"m") == PRIVATE.sign(b"m")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_json_loads_in_any_of_its_encodings(encoding, tmp_path):
    (tmp_path / "key").write_bytes(FORMS["vendor"].replace("\n", "\r\n").encode(encoding))
    assert load_key(tmp_path / "key").public_key == KEY.public_key


def test_raw_libsodium_bytes_load(tmp_path):
    (tmp_path / "key").write_bytes(SEED + KEY.public_key)
    assert load_key(tmp_path / "key").public_key == KEY.public_key


def test_a_key_from_openssl_loads(tmp_path):
    path = tmp_path / "key.pem"
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", path], check=True)
    public = subprocess.check_output(["openssl", "pkey", "-in", path, "-pubout", "-outform", "DER"])
    assert load_key(path).public_key == public[-32:]


BAD = {
    "does not match": json.dumps({"publicKey": B64, "privateKey": B64}).encode(),
    "not match its private": base64.b64encode(SEED * 2),
    "another type": as_pem(x25519.X25519PrivateKey.generate()).encode(),
    "another type of": as_pem(ed448.Ed448PrivateKey.generate()).encode(),
    "type of key": as_pem(ec.generate_private_key(ec.SECP256R1())).encode(),
    "ENCRYPTED": as_pem(PRIVATE, password=b"x").encode(),
    "OPENSSH": as_pem(PRIVATE, pem.PrivateFormat.OpenSSH).encode(),
    "31 bytes": base64.b64encode(SEED[:31]),
    "neither base64 nor hex": B64.encode() + b"!",
    "not valid JSON": f'{{"privateKey": "{B64}"'.encode(),
    "privateKey": json.dumps({"publicKey": PUBLIC}).encode(),
    "version": json.dumps({"version": 2, "privateKey": B64}).encode(),
    "UTF-16": B64.encode("utf-16"),
    "empty": b" \n",
    "too large": b"A" * 70_000,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_refusal_names_the_file_and_the_cause_but_no_key(cause, tmp_path):
    (tmp_path / "bad-key").write_bytes(BAD[cause])
    with pytest.raises(ConfigError, match=f"bad-key .*{cause}") as refusal:
        load_key(tmp_path / "bad-key")
    assert B64[:20] not in str(refusal.value) and refusal.value.__context__ is None


def test_a_key_pasted_in_place_of_its_path_is_not_repeated():
    with pytest.raises(ConfigError, match="a key, not a path") as refusal:
        load_key(B64)
    assert B64 not in str(refusal.value)


def test_keygen_is_private_from_the_start_and_never_overwrites(tmp_path, stack):
    stack.callback(os.umask, os.umask(0))
    path = tmp_path / "new" / "key.json"
    key = keygen(path)
    assert path.stat().st_mode & 0o777 == 0o600 or not IS_POSIX
    with pytest.raises(ConfigError, match="already exists"):
        keygen(path)
    assert load_key(path).public_key == key.public_key
    assert json.loads(path.read_text()).keys() == json.loads(FORMS["version 1"]).keys()


def test_a_signer_must_return_a_bare_signature():
    with pytest.raises(ConfigError, match="64 bytes"):
        Key(KEY.public_key, lambda message: KEY.sign(message) + message).sign(b"m")
