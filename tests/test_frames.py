"""Socket codecs: the known-good vectors, and seeded arbitrary input."""

import json
import random

import pytest
from websocket import ABNF

from beeos._net.connection import Decoder
from beeos.errors import ConfigError, LimitError, ProtocolError
from beeos.wire import _centrifugo, _frames
from support import KEY, LEASE, NONCE, NOW, TEXT, VECTORS, random_bytes, random_json


def test_terminal_frames_and_urls_match_the_vectors():
    frame = json.loads(_frames.terminal_auth(KEY, LEASE, now=NOW, nonce=NONCE))
    assert list(frame.items()) == list(VECTORS["terminalAuth"].items())
    assert {url: _frames.terminal_url(url) for url in VECTORS["terminalUrls"]} == VECTORS[
        "terminalUrls"
    ]


def test_canvas_frames_and_urls_match_the_vectors():
    for case in VECTORS["canvasUrls"]:
        assert _frames.canvas_url(case["relayUrl"], case["agentId"], case["token"]) == case["url"]
    frames, binary = VECTORS["canvasFrames"], VECTORS["canvasFrames"]["binary"]
    assert [_frames.canvas_control(kind, "main") for kind in ("join", "leave")] == [
        frames["join"],
        frames["leave"],
    ]
    assert (
        _frames.canvas_frame("main", bytes.fromhex(binary["payloadHex"])).hex()
        == binary["frameHex"]
    )


@pytest.mark.parametrize("name", ["", "é" * 128, "\ud800"])
def test_bad_canvas_ids(name):
    with pytest.raises(ConfigError):
        _frames.canvas_frame(name, b"")


def test_canvas_and_terminal_decoders_take_any_input():
    rng, parsed = random.Random(4), 0
    for _ in range(5000):
        data = bytes([rng.randrange(4)])[: rng.randrange(9)] + random_bytes(rng, rng.randrange(6))
        assert not _frames.is_auth_ok(rng.choice([data, json.dumps(random_json(rng))]))
        try:
            assert _frames.canvas_frame(*_frames.parse_canvas_frame(data)) == data
            parsed += 1
        except ProtocolError:
            pass
    assert 300 < parsed < 4000


def server_frame(opcode, data, fin=1):
    return ABNF(fin, 0, 0, 0, opcode, 0, data).format()


def test_messages_survive_any_fragmenting_and_any_splitting():
    rng = random.Random(5)
    for _ in range(200):
        sent = [
            rng.choice([TEXT * rng.randrange(30), random_bytes(rng, rng.randrange(300))])
            for _ in "123"
        ]
        stream = b""
        for message in sent:
            opcode, data = (1, message.encode()) if isinstance(message, str) else (2, message)
            while rng.random() < 0.5:
                cut = rng.randrange(len(data) + 1)
                stream += server_frame(opcode, data[:cut], 0) + server_frame(9, b"ping")
                opcode, data = 0, data[cut:]
            stream += server_frame(opcode, data)
        decoder, got = Decoder(1000), []
        while stream:
            cut = rng.randrange(1, 40)
            got += [payload for opcode, payload in decoder.feed(stream[:cut]) if opcode != 9]
            stream = stream[cut:]
        assert got == sent


def test_the_websocket_decoder_takes_any_input():
    rng, refused = random.Random(6), 0
    for _ in range(5000):
        decoder = Decoder(100)
        try:
            for _ in range(4):
                head = bytes(
                    [rng.choice([0, 0x80]) | rng.choice([0, 1, 2, 8, 9, 10]), rng.randrange(6)]
                )
                data = head[: rng.choice([0, 2, 2, 2])] + random_bytes(rng, rng.randrange(8))
                assert all(len(payload) <= 100 for _, payload in decoder.feed(data))
        except (ProtocolError, LimitError):
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    "data",
    [b"\x82\x7f" + (1 << 40).to_bytes(8, "big"), server_frame(2, bytes(60), 0) + b"\x00\x3c"],
)
def test_an_oversized_message_is_refused_before_its_payload(data):
    with pytest.raises(LimitError):
        list(Decoder(100).feed(data))


def events(protocol, *objects):
    return list(protocol.read("\n".join(json.dumps(each, ensure_ascii=False) for each in objects)))


def publication(offset, data):
    return {"push": {"channel": "ch", "pub": {"offset": offset, "data": data}}}


def test_centrifugo_batches_rows_and_positions():
    protocol, row = _centrifugo.Protocol(), {"messageId": "m", "payload": "a\u2028b"}
    assert protocol.connect("JWT") == '{"id":1,"connect":{"token":"JWT"}}'
    subs = {"ch": {"recoverable": True, "epoch": "E", "offset": 7}, "plain": {}}
    connected, ping, *published = events(
        protocol,
        {"id": 1, "connect": {"expires": True, "ttl": 600, "ping": 25, "pong": True, "subs": subs}},
        {},
        publication(8, {"type": "message.created", "data": {"message": row}}),
        publication(9, {"type": "message.created", "data": row}),
        publication(10, row),
        publication(11, {"type": "message.updated", "data": row}),
    )
    assert (connected, ping) == ((600, 25, False), (True,))
    assert [(e.message["id"], e.message["content"]) for e in published] == [("m", "a\u2028b")] * 3
    wanted = {"ch": {"recover": True, "epoch": "E", "offset": 11}}
    assert json.loads(protocol.connect("JWT"))["connect"]["subs"] == wanted


@pytest.mark.parametrize(
    ("error", "final"),
    [({"code": 109}, False), ({"code": 100, "temporary": True}, False), ({"code": 101}, True)],
)
def test_centrifugo_errors(error, final):
    assert events(_centrifugo.Protocol(), {"id": 1, "error": error})[0].final is final


def test_final_close_codes():
    codes = (None, 1000, 1009, 3005, 3499, 3500, 3999, 4000, 4500, 4999, 5500)
    assert [code for code in codes if _frames.is_final_close(code)] == [
        1009,
        3500,
        3999,
        4500,
        4999,
    ]


def test_the_centrifugo_decoder_takes_any_input():
    rng, protocol, kinds = random.Random(7), _centrifugo.Protocol(), set()

    def damaged(value):
        if rng.random() < 0.12:
            return random_json(rng, 2)
        if isinstance(value, list):
            return [damaged(item) for item in value]
        return {k: damaged(v) for k, v in value.items()} if isinstance(value, dict) else value

    data = {"type": "message.created", "data": {"message": {"id": "m", "offset": 1}}}
    sub = {
        "recoverable": True,
        "epoch": "E",
        "offset": 1,
        "publications": [{"offset": 2, "data": data}],
    }
    shapes = [
        {"id": 1, "connect": {"expires": True, "ttl": 1, "ping": 1, "subs": {"ch": sub}}},
        {"id": 1, "error": {"code": 1}},
        {"push": {"channel": "ch", "subscribe": sub}},
        {"push": {"disconnect": {"code": 3000}}},
        publication(3, data),
        {},
    ]
    for _ in range(4000):
        kinds.update(map(type, events(protocol, damaged(rng.choice(shapes)))))
        kinds.update(map(type, protocol.read(random_bytes(rng, 5))))
        assert json.loads(protocol.connect("t"))["id"] == 1
    assert len(kinds) == 5
