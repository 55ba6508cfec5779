"""Pure codecs against the known-good vectors, a second implementation, and seeded input."""

import csv
import json
import math
import random
from decimal import Decimal

import pytest
import rfc8785

from beeos import canonical_json
from beeos.errors import ConfigError, InvalidDelivery, LimitError, ProtocolError
from beeos.wire import _answers, _assumed, _json, _routes, _signing
from beeos.wire._json import domain_hash
from beeos_localcloud import _auth
from support import INSTANCE, KEY, NONCE, NOW, TESTDATA, VECTORS, golden, random_json

PROOF = {*_auth.PROOF_FIELDS.split(), "signature"}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_signed_requests_match_the_vectors():
    assert _signing.b64(KEY.public_key) == VECTORS["publicKey"]
    assert _signing.sha256(KEY.public_key) == VECTORS["keyId"]
    for case in VECTORS["signedRequests"]:
        body = _json.encode(json.loads(case["body"])) if case["body"] else b""
        assert body.decode() == (case["body"] or "")
        headers = _signing.signed_headers(
            KEY, case["method"], case["target"], body, now=NOW, nonce=NONCE
        )
        assert headers == case["headers"]
    path = _routes.ROUTES["agentFileResolve"].fill("a b/c:é%")
    assert path == VECTORS["signedRequests"][3]["target"]


@pytest.mark.parametrize("body", [VECTORS["registration"], *VECTORS["heartbeats"]])
def test_proofs_match_the_vectors(body):
    payload = {name: value for name, value in body.items() if name not in PROOF}
    purpose = body["signaturePurpose"]
    ours = _signing.with_proof(KEY, purpose, INSTANCE, payload, now=NOW, nonce=bytes(range(18)))
    assert list(ours.items()) == list(body.items())


def test_the_offer_matches_the_vector():
    offer = VECTORS["registration"]
    advertised = _routes.advertised({"session/cancel", "session/prompt"}, ())
    assert advertised == (offer["runtimeMethods"], offer["capabilities"])
    assert offer["contractRevision"] == _answers.CONTRACT_REVISION
    assert offer["manifestDigest"] == _answers.MANIFEST_DIGEST


def test_domain_hash_matches_the_vector():
    case = VECTORS["domainHash"]
    assert domain_hash(case["domain"], case["value"]) == case["hash"]


def test_canonical_json_agrees_with_the_rfc8785_package():
    rng = random.Random(8785)
    for _ in range(5000):
        value = random_json(rng)
        assert canonical_json(value) == rfc8785.dumps(value) == _auth._canonical(value).encode()


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (1e21, "1e+21"),
        (1e20, "100000000000000000000"),
        (10**20, "100000000000000000000"),
        (1e-6, "0.000001"),
        (1e-7, "1e-7"),
        (-0.0, "0"),
        (5e-324, "5e-324"),
        (2.0**60, "1152921504606847000"),
    ],
)
def test_numbers_are_written_as_ecmascript_writes_them(number, text):
    assert canonical_json(number) == text.encode()


@pytest.mark.parametrize(
    "value", [math.nan, math.inf, 2**53 + 1, 10**400, "\ud800", {"\ud800": 1}, {1: 2}, b"x", {1}]
)
def test_canonical_json_refuses_what_has_no_form(value):
    with pytest.raises(ConfigError):
        canonical_json(value)


def test_json_round_trips():
    rng = random.Random(1)
    for _ in range(1000):
        value = random_json(rng)
        assert _json.decode(_json.json_text(value)) == value


def test_exact_json_keeps_every_digit():
    data = b'{"a":[123456789012345678901234567890,0.10000000000000000000001,1E+400],"b":1.50}'
    assert _json.encode(_json.decode(data, exact=True)) == data
    assert _json.encode({1: Decimal("2.5")}) == b'{"1":2.5}'


def test_lone_surrogates_are_replaced_and_pairs_joined():
    assert _json.encode("a\ud800 \ud83d\udc1d") == '"a\ufffd 🐝"'.encode()


@pytest.mark.parametrize("codec", [_json.encode, canonical_json, _json.check_depth])
def test_depth_is_limited(codec):
    codec(nested(_json.MAX_DEPTH))
    with pytest.raises(LimitError):
        codec(nested(_json.MAX_DEPTH + 1))


def test_one_monstrous_item_does_not_spoil_a_batch():
    deep = "[" * 100_000 + '"]\\"["' + "]" * 100_000
    first, huge, last = _json.decode_batch(f'[{deep},{"9" * 5000},"[ok"]')
    assert (huge, last) == (Decimal("9" * 5000), "[ok")
    with pytest.raises(LimitError):
        _json.check_depth(first)
    with pytest.raises(ProtocolError):
        _json.decode("[" * 100_000)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2026-09-21T14:13:20Z", NOW),
        ("2026-09-21T14:13:20.5z", NOW + 0.5),
        ("2026-09-21T16:13:20.250000000+02:00", NOW + 0.25),
    ],
)
def test_timestamps(text, seconds):
    assert _json.parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", None, "2026-13-01T00:00:00Z", "2026-09-21T14:13:20"])
def test_bad_timestamps(text):
    with pytest.raises(ProtocolError):
        _json.parse_time(text)


def test_the_route_table_is_the_published_one():
    with open(TESTDATA / "routes.tsv", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    published = {row[0]: row for row in rows}
    assert len(published) == 59 and published.keys() == _routes.ROUTES.keys()
    for name, route in _routes.ROUTES.items():
        _, method, path, service, auth = published[name]
        shape = "/".join("{}" if part.startswith("{") else part for part in path.split("/"))
        assert route[1:5] == (method, shape, service, auth)


@pytest.mark.parametrize("bad", ["", ".", "..", None, "\ud800", "a\0"])
def test_ids_that_would_change_the_route_are_refused(bad):
    with pytest.raises(ConfigError):
        _routes.ROUTES["agentGet"].fill(bad)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" HTTPS://Cloud.Example/ \r\n", "https://cloud.example"),
        ("http://[::1]:80/eu/a b//", "http://[::1]:80/eu/a%20b"),
        ("https://bücher.example/%7Ex%2f", "https://xn--bcher-kva.example/~x%2F"),
    ],
)
def test_base_urls(typed, clean):
    assert _routes.base_url(typed) == clean


@pytest.mark.parametrize("url", ["host", "ftp://h", "https://u:p@h", "https://h?q=1", "http://h:x"])
def test_bad_base_urls(url):
    with pytest.raises(ConfigError):
        _routes.base_url(url)


def test_registration_conflicts():
    texts = [
        "Journal store change requires OWNER reset authorization",
        "registration_id intent conflict",
        "Registration ID intent conflict",
        "journal generation must advance exactly once: current=4 expected=9",
        "journal generation must advance exactly once (current=4)",
        "journal generation must advance exactly once",
        "active runtime lease requires explicit handoff",
        "anything else",
    ]
    golden("conflicts.json", {text: _answers.classify_conflict(text) for text in texts})


def test_assumed_payloads():
    codes = ("COMMAND_EXPIRED", "OPERATION_CANCELLED", "OUTCOME_UNKNOWN", "INVALID_INVOCATION")
    golden(
        "payloads.json",
        [
            _assumed.started(NOW),
            _assumed.progress("install", 1, None),
            _assumed.prompt_response("op", _assumed.Ending("completed", "end_turn")),
            *(_assumed.failure("op", code, "why") for code in codes),
        ],
    )


def test_a_record_is_read_leniently():
    bare = {"operationId": "op", "method": "models/list", "params": {"a": 1}, "new": True}
    for message in (bare, {"payload": bare}, {**bare, "payload": "text"}):
        found = _assumed.parse({"message": message})
        assert (found["method"], found["params"]) == ("models/list", {"a": 1})


def test_rows_come_in_one_spelling():
    row = {"messageId": "m", "channel_id": "c", "publisher_id": "u", "payload": 0, "offset": 7}
    known = {"id": "m", "conversation_id": "c", "sender": "u", "content": 0, "offset": "7"}
    assert known.items() <= _answers.message(row).items()


def test_tokens_come_in_one_spelling():
    token = _answers.canvas_token({"data": {"token": "t", "relay_url": "r", "expires_at": "5"}})
    assert token == {"token": "t", "relayUrl": "r", "expiresAt": 5}
    answer = {"token": "t", "centrifugoUrl": "u", "channels": ["personal:instance:i"]}
    assert _answers.realtime_token(answer, "i")["centrifugo_url"] == "u"
    with pytest.raises(ProtocolError, match="channel"):
        _answers.realtime_token(answer, "another")


def test_damaged_records_raise_only_our_errors():
    rng, faults = random.Random(2), 0
    params = dict.fromkeys(
        ("conversationId", "replyMessageId", "taskRequestMessageId", "taskId"), "x"
    )
    for _ in range(3000):
        request = {"method": rng.choice(_routes.METHODS[:5]), "params": {**params, "parts": []}}
        record = {
            "operationId": "op",
            "request": request,
            "executionDeadlineAt": None,
            "command": 1,
        }
        damaged = rng.choice([record, request, request["params"]])
        damaged[rng.choice(list(damaged))] = random_json(rng)
        try:
            found = _assumed.parse({"message": record})
        except InvalidDelivery as error:
            faults += bool(error.call)
            continue
        if "prompt" in found:
            assert isinstance(found["prompt"]["text"], str)
            assert found["prompt"]["run"]["operationId"] == record["operationId"]
    assert 300 < faults < 2700
