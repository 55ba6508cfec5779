import base64
import hashlib
import hmac
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import responses
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from beeos import Harness, Transport, grants
from beeos.errors import GrantError
from beeos.harness import _dispatch
from beeos.wire import _grants as rules
from beeos.wire._grants import RsaKey
from beeos_localcloud._grants import _private_key
from support import KEY, LEASE, until

OURS, OTHER, SHORT = _private_key(), *(rsa.generate_private_key(65537, n) for n in (2048, 1024))
GRANT_URL = "https://g.example/.well-known/runtime-execution-grant-jwks.json"
BOUNDARY_URL = "https://m.example/boundary-keys"
FENCE = dict.fromkeys(
    (
        "claimId",
        "handlerIdentity",
        "runtimeEpoch",
        "fencingToken",
        "journalStoreId",
        "journalGeneration",
    ),
    "7",
)


def b64(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def sign(claims, key=OURS, **header):
    text = f"{b64({'alg': 'RS256', 'typ': 'JWT', 'kid': 'local', **header})}.{b64(claims)}"
    return f"{text}.{b64(key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256()))}"


def jwk(key, kid="local"):
    n = key.public_key().public_numbers().n.to_bytes(key.key_size // 8, "big")
    return {"kty": "RSA", "alg": "RS256", "use": "sig", "kid": kid, "e": "AQAB", "n": b64(n)}


def key_set(*keys, kind=rules.GRANT, **changes):
    return {**kind._asdict(), "maxClaimTtlSeconds": 60, "keys": list(keys), **changes}


def with_hs256(claims):
    text = f"{b64({'alg': 'HS256', 'typ': 'JWT', 'kid': 'local'})}.{b64(claims)}"
    return f"{text}.{b64(hmac.digest(jwk(OURS)['n'].encode(), text.encode(), 'sha256'))}"


def with_spare_bits_set(claims):
    token = sign(claims)
    return token[:-1] + chr(ord(token[-1]) + 1)


ALWAYS_REFUSED = {
    "another key": lambda c: sign(c, OTHER),
    "an unknown kid": lambda c: sign(c, kid="new"),
    "alg none": lambda c: sign(c, alg="none").rpartition(".")[0] + ".",
    "alg HS256": with_hs256,
    "a short key": lambda c: sign(c, SHORT, kid="short"),
    "another audience": lambda c: sign({**c, "aud": "beeos-runtime-command"}),
    "a legacy issuer": lambda c: sign({**c, "iss": "beeos-gateway"}),
    "another purpose": lambda c: sign({**c, "purpose": "runtime-execution-grant"}),
    "another operation": lambda c: sign({**c, "operationId": "another"}),
    "another handler": lambda c: sign({**c, "sub": "another"}),
    "non-canonical base64url": with_spare_bits_set,
    "padded base64url": lambda c: sign(c) + "==",
    "not a token": lambda c: "text",
}
REFUSED_IF_REQUIRED = {
    "expired": lambda c: sign({**c, "iat": c["iat"] - 100, "exp": c["exp"] - 100}),
    "from the future": lambda c: sign({**c, "iat": c["iat"] + 100, "exp": c["exp"] + 100}),
    "too long-lived": lambda c: sign({**c, "exp": c["iat"] + 61}),
    "incomplete": lambda c: sign({**c, "paramsHash": None}),
    "missing": lambda c: None,
}


@pytest.mark.parametrize("mode", ["require", "verify", "off"])
def test_what_each_mode_refuses(cloud, mode):
    keys = key_set(jwk(OURS), jwk(SHORT, "short"))
    cloud.inject("grantKeys", status=200, body=keys, headers={"ETag": '"1"'}, times=99)
    cases = {**ALWAYS_REFUSED, **REFUSED_IF_REQUIRED, "good": sign, "changed params": sign}
    cloud._grants.sign = lambda claims: cases[names[claims["operationId"]]](claims)
    prompts = {
        name: cloud.prompt(name) for name in sorted(cases, key=lambda name: name == "a short key")
    }
    names, ran = {prompt.id: name for name, prompt in prompts.items()}, set()
    prompts["changed params"].params["modelOverrideId"] = "changed after signing"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grants, "_REFRESH_GAP", 0)
        cloud.serve(lambda prompt: ran.add(prompt.text), grants=mode)
        codes = {name: prompt.wait().code for name, prompt in prompts.items()}
    allowed = {"require": {"good"}, "verify": {"good", *REFUSED_IF_REQUIRED}, "off": set(cases)}[
        mode
    ]
    assert ran == allowed
    assert codes == {name: None if name in allowed else "INVALID_EXECUTION_GRANT" for name in cases}
    assert all(prompt.reply["state"] != "streaming" for prompt in prompts.values())


def test_a_delivery_waits_for_a_key_set_that_is_out_of_reach(cloud, monkeypatch):
    monkeypatch.setattr(grants, "_FAILURE_GAP", 0)
    outage = cloud.inject("grantKeys", status=503, times=1000)
    cloud.serve(lambda prompt: "later", renew_interval=0.05)
    prompt = cloud.prompt("hi")
    until(lambda: outage.hits > 1)
    assert not prompt.messages
    outage.clear()
    assert prompt.wait().text == "later"


def test_a_key_set_with_no_etag_is_used(cloud):
    cloud.inject("grantKeys", status=200, body=key_set(jwk(OURS)), times=99)
    cloud.serve(lambda prompt: "checked", grants="require")
    assert cloud.prompt("hi").wait().text == "checked"


def test_with_no_keys_it_is_not_ready_and_a_prompt_is_told(cloud, monkeypatch, caplog):
    monkeypatch.setattr(grants, "_FAILURE_GAP", 0)
    monkeypatch.setattr(_dispatch, "MAX_WAIT", 0.1)
    lacking, ran = cloud.inject("grantKeys", status=404, times=10_000), []
    harness = cloud.serve(ran.append)
    until(lambda: not harness.stats()["ready"])
    assert harness.stats()["missing"]["grant_keys"] and "jwks.json cannot be used" in caplog.text
    prompt = cloud.prompt("hi").wait()
    assert (prompt.outcome, ran) == ("failed", []) and "out of reach" in prompt.text
    lacking.clear()
    assert until(lambda: harness.stats()["ready"])


def test_that_message_replaces_no_text_of_an_earlier_delivery(cloud, monkeypatch):
    monkeypatch.setattr(_dispatch, "MAX_WAIT", 0)

    def pay(prompt):
        prompt.reply.write("I have paid")
        prompt.cancelled.wait()

    first, prompt = (
        Harness(**cloud.settings, journal="memory", drain_timeout=0),
        cloud.prompt("pay"),
    )
    first.on_prompt(pay, idempotent=True)  # so that the stop leaves it to the next process
    with first:
        cloud.wait_until(lambda: prompt.text)
    cloud.expire_lease()
    cloud.inject("grantKeys", status=404, times=10_000)
    cloud.serve(pay, journal="memory")
    assert (prompt.wait().outcome, prompt.text) == ("failed", "I have paid")


@pytest.mark.cloud(grants=False)
def test_a_cloud_that_signs_nothing_leaves_it_ready(cloud):
    harness = cloud.serve(lambda prompt: "fine")
    assert cloud.prompt("hi").wait().text == "fine" and harness.stats()["ready"]
    assert cloud.wait_until(lambda: [r.status for r in cloud.requests("grantKeys")] == [200])


def test_rs256_agrees_with_cryptography():
    rng, public = random.Random(8017), OURS.public_key()
    key, scheme = RsaKey(public.public_numbers().n, 65537), (padding.PKCS1v15(), hashes.SHA256())
    for number in range(60):
        message = bytes(rng.getrandbits(8) for _ in range(number))
        good = OURS.sign(message, *scheme)
        value = int.from_bytes(good, "big")
        flipped = (value ^ 1 << rng.randrange(2048)).to_bytes(256, "big")
        wrapped = (value + key.n).to_bytes(257, "big").lstrip(b"\0")
        other_hash = OURS.sign(message, padding.PKCS1v15(), hashes.SHA384())
        assert key.verifies(message, good)
        for bad in (flipped, wrapped, other_hash, b"\0" + good, good[1:], b""):
            assert not key.verifies(message, bad)
            with pytest.raises(InvalidSignature):
                public.verify(bad, message, *scheme)


@pytest.fixture
def mock():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        mock.get(GRANT_URL, json=key_set(jwk(OURS)), headers={"ETag": '"g"'})
        mock.get(
            BOUNDARY_URL, json=key_set(jwk(OTHER), kind=rules.BOUNDARY), headers={"ETag": '"b"'}
        )
        yield mock


@pytest.fixture
def verifier(mock):
    transport = Transport(key=KEY, gateway_url="https://g.example")
    return grants.Verifier(transport, boundary_keys_url=BOUNDARY_URL)


def envelope(kind):
    now = int(time.time())
    return {
        "iss": kind.issuer,
        "aud": kind.audience,
        "iat": now,
        "exp": now + 60,
        "operationId": "op",
    }


def verify(verifier, key=OURS, kid="local", target=None, **claims):
    token = sign({**envelope(rules.GRANT), "purpose": rules.GRANT.purpose, **claims}, key, kid=kid)
    record = {"operationId": "op", "method": "models/list", **claims}
    return verifier.verify_grant(token, record, LEASE, target=target)


def fetches(mock):
    return [call.request.url for call in mock.calls].count(GRANT_URL)


def test_fingerprints_and_provenance(verifier):
    spki = OURS.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    compact = f'{{"e":"AQAB","kty":"RSA","n":"{jwk(OURS)["n"]}"}}'.encode()
    expected = {
        "jwkThumbprint": hashlib.sha256(compact).hexdigest(),
        "spkiSha256": hashlib.sha256(spki).hexdigest(),
    }
    assert verifier.grant_keys.fingerprints() == {"local": expected}
    assert verifier.grant_keys.provenance()["etag"] == '"g"'


@pytest.mark.parametrize(
    ("document", "etag", "cause"),
    [
        (key_set(jwk(OURS), issuer="beeos-gateway"), "1", "issuer"),
        (key_set(jwk(OURS), audience=None), "1", "audience"),
        (key_set(jwk(OURS), purpose="other"), "1", "purpose"),
        (key_set(jwk(OURS), maxClaimTtlSeconds=61), "1", "maxClaimTtlSeconds"),
        (key_set(jwk(OURS), jwk(SHORT)), "1", "twice"),
        (key_set({**jwk(OURS), "use": "enc"}), "1", "no usable key"),
        (key_set({**jwk(OURS), "e": "AQ"}), "1", "no usable key"),
        (key_set(jwk(OURS), jwk(OTHER, "theirs")), "1", "share key material"),
        (key_set(jwk(OURS)), '"b"', "same ETag"),
    ],
)
def test_a_key_set_must_prove_where_it_is_from(mock, verifier, document, etag, cause):
    mock.replace("GET", GRANT_URL, json=document, headers={"ETag": etag})
    with pytest.raises(GrantError, match=cause):
        verify(verifier)


def test_the_set_is_fetched_once_for_many_threads_and_again_when_old(mock, verifier, monkeypatch):
    with ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(lambda _: verify(verifier), range(64)))) == 64
    assert fetches(mock) == 1
    real = grants.steady
    monkeypatch.setattr(grants, "steady", lambda: real() + 301)
    verify(verifier)
    assert fetches(mock) == 2


def test_an_unknown_kid_refreshes_the_set_at_a_limited_rate(mock, verifier):
    verify(verifier)
    mock.replace("GET", GRANT_URL, json=key_set(jwk(OURS, "next")), headers={"ETag": '"2"'})
    assert verify(verifier, kid="next")["header"]["kid"] == "next"
    for number in range(20):
        with pytest.raises(GrantError) as refusal:
            verify(verifier, kid=str(number))
        assert refusal.value.transient
    assert fetches(mock) == 2


def test_a_grant_is_bound_to_its_target(verifier):
    command = {"context": {"scope": "conversation", "conversation": {"runtimeSessionKey": "s"}}}
    verify(verifier, command=command, target={"scope": "conversation", "runtimeSessionKey": "s"})
    for wrong in ({"scope": "agent"}, {"scope": "conversation", "runtimeSessionKey": "t"}):
        with pytest.raises(GrantError, match="differs"):
            verify(verifier, command=command, target=wrong)


def test_a_boundary_assertion_is_bound_to_its_grant_and_fence(verifier):
    shared = {"requestMessageId": "m"}
    grant = verify(verifier, **shared)
    grant["claims"]["commandHash"] = shared["commandHash"] = "c"
    claims = {**envelope(rules.BOUNDARY), **shared, **FENCE}
    claims.update(executionMode="start", executionGrantHash=grant["compactHash"])
    assert verifier.verify_boundary(sign(claims, OTHER), grant, FENCE)["claims"] == claims
    for change in (
        {"fencingToken": "6"},
        {"executionGrantHash": "x"},
        {"executionMode": "resume"},
        {"claimId": None},
    ):
        with pytest.raises(GrantError):
            verifier.verify_boundary(sign({**claims, **change}, OTHER), grant, FENCE)
    with pytest.raises(GrantError, match="signature"):
        verifier.verify_boundary(sign(claims, OURS), grant, FENCE)


@pytest.mark.parametrize("mode", ["verify", "require"])
def test_a_slow_key_set_holds_up_only_what_needs_it(cloud, mode, monkeypatch):
    monkeypatch.setattr(grants, "_TIMEOUT", 3600)
    cloud.serve(lambda prompt: str(prompt.text == "now" or prompt.cancelled.wait()), grants=mode)
    running = cloud.prompt("wait")
    cloud.wait_until(lambda: running.messages)
    stall, rotated = cloud.inject("grantKeys", delay=3600), []
    cloud._grants.sign = lambda c: sign(c, kid="local" if rotated else rotated.append(1) or "new")
    waiting = cloud.prompt("now", conversation_id="rotated")
    cloud.wait_until(lambda: stall.hits)
    cloud.cancel(running)
    assert running.wait().outcome == "cancelled"
    assert cloud.prompt("now").wait().outcome == "succeeded" and not waiting.messages
