"""U+0000, which Cloud's database refuses, is sent in no text. Files and terminals keep it."""

import io
import json
import random

import pytest

from beeos import OperationError, chat, gateway
from beeos.errors import ApiError
from beeos.wire import _frames
from beeos.wire._json import encode

MARK = "\ufffd"


def test_only_a_real_one_is_replaced_however_many_backslashes_come_before_it():
    rng = random.Random(1)
    for _ in range(2_000):
        text = "".join(rng.choices(["\\", "\0", "u0000", '"', "é"], k=rng.randrange(8)))
        wanted = text.replace("\0", MARK)
        assert json.loads(encode({text: [text]})) == {wanted: [wanted]}


def test_a_reply_streams_on_at_the_right_offsets(cloud):
    def answer(prompt):
        for piece in ("a\0", "b\0", "c"):
            prompt.reply.write(piece)
            prompt.reply.flush()
        prompt.reply.think("t\0")
        prompt.reply.tool("n\0", {"k\0": "v\0"}).result("r\0")
        prompt.reply.attach(io.StringIO("f\0"), name="f\0.txt")
        prompt.progress("p\0")
        return "\0"

    cloud.serve(answer)
    asked = cloud.prompt("hi").wait()
    thought, use, result, file = asked.reply["parts"]
    assert (asked.outcome, asked.text) == ("succeeded", f"a{MARK}b{MARK}c{MARK}")
    assert (thought["text"], result["content"]) == (f"t{MARK}", f"r{MARK}")
    assert (use["name"], use["arguments"]) == (f"n{MARK}", {f"k{MARK}": f"v{MARK}"})
    assert (file["name"], cloud.read_file(file["url"])) == (f"f{MARK}.txt", b"f\0")
    assert not [each.operation for each in cloud.requests() if each.status in (400, 409)]


def test_a_result_and_an_error_arrive(cloud, harness):
    def refuse(call):
        raise OperationError("INVALID_INVOCATION", "no\0")

    harness.on("cron/list")(lambda call: {"k\0": "v\0"})
    harness.on("cron/add")(refuse)
    cloud.serve(harness)
    assert cloud.call("cron/list").wait().result == {f"k{MARK}": f"v{MARK}"}
    assert cloud.call("cron/add").wait().response["error"]["message"] == f"no{MARK}"


def test_a_plain_message_and_a_query_arrive(cloud, transport, leases):
    sent = chat.Client(transport, leases).send(cloud.conversation_id, {"text": "a\0"})
    assert sent["body"] == f"a{MARK}"
    assert gateway.Client(transport).a2a.discover("a\0") == {"agents": []}
    assert gateway.Client(transport).automations.list({"q": ["a\0"]}) == {"data": []}


def test_a_terminal_keeps_it():
    frame = _frames.terminal_frame("output", "c", "t", 1, data="\0", encoding="utf8")
    assert json.loads(frame)["data"] == "\0"
    assert json.loads(_frames.outbound_frame(json.loads(frame)))["data"] == "\0"


def test_the_local_cloud_refuses_it(transport):
    def publish(data):
        body = b'{"type":"note","data":"%s"}' % data
        gateway.Client(transport).signed_request("POST", "/api/v1/agent/events", body=body)

    publish(rb"\\u0000")
    with pytest.raises(ApiError, match="400"):
        publish(rb"\\\u0000")
