"""Limits add up: what is accepted can be journalled, sent and read back."""

import json
import math
import random

import pytest

from beeos import delivery
from beeos._net import http
from beeos.chat import _draft, _history
from beeos.errors import LimitError, OperationError
from beeos.wire import _answers, _centrifugo
from beeos.wire._assumed import COMPLETED
from beeos.wire._json import MARK, clip_text, encode, text_size
from support import ACK, READ, RENEW


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def test_text_is_clipped_only_past_its_limit_and_close_to_it():
    rng = random.Random(4)
    for _ in range(500):
        text, limit = (
            "".join(rng.choices('a\x01é🐝"\\', k=rng.randrange(40))),
            rng.randrange(20, 90),
        )
        kept = clip_text(text, limit)
        if text_size(text) <= limit:
            assert kept == text
        else:
            assert kept.endswith(MARK) and text.startswith(kept[: -len(MARK)])
            assert limit - 6 < text_size(kept) <= limit


@pytest.mark.parametrize("levels", [197, 198, 5000])
def test_deep_tool_arguments_are_journalled_sent_and_read_back(cloud, levels):
    def answer(prompt):
        prompt.reply.tool("t", nested(levels))
        return str(len(prompt.history()))

    cloud.serve(answer)
    prompts = [cloud.prompt("hi").wait() for _ in range(3)]
    assert [prompt.text for prompt in prompts] == ["0", "2", "4"]
    assert (MARK in str(prompts[0].reply["parts"])) == (levels > 197)


def test_the_deepest_result_is_journalled_and_sent(cloud, harness):
    harness.on("models/list")(lambda call: nested(198))
    cloud.serve(harness)
    assert cloud.call("models/list").wait().outcome == "succeeded"


@pytest.mark.parametrize("levels", [199, 100_000])
def test_a_deep_row_arrives_in_a_realtime_frame(levels):
    row = '{"id":"m","content":' + "[" * levels + "]" * levels + "}"
    frame = '{"push":{"pub":{"data":{"type":"message.created","data":{"message":' + row + "}}}}}"
    (event,) = _centrifugo.Protocol().read(frame)
    assert (MARK in str(event.message)) == (levels > 199)


def test_a_row_that_is_too_deep_does_not_spoil_its_page(cloud):
    rows = [{"id": "m", "type": "chat_message", "content": {"message": "a", "x": nested(300)}}]
    page = json.dumps({"messages": rows}).encode()
    cloud.inject("runtimeConversationMessagesList", status=200, body=page)
    cloud.serve(lambda prompt: prompt.history()[0].text)
    assert cloud.prompt("hi").wait().text == "a"


@pytest.mark.parametrize(
    "order", [pytest.param(way, marks=pytest.mark.cloud(newest_first=way)) for way in (False, True)]
)
def test_a_page_that_is_too_large_is_read_in_smaller_ones(cloud, monkeypatch, order):
    monkeypatch.setattr(http, "MAX_ANSWER", 50_000)
    for _ in range(9):
        cloud.add_turn("user", "x" * 15_000)
    cloud.serve(lambda p: f"{len(p.history())} {len(list(p.chat.messages(p.conversation_id)))}")
    assert cloud.prompt("hi").wait().text == "9 11"


@pytest.mark.cloud(redelivery_after=0.3)
def test_a_batch_that_is_too_large_is_read_in_smaller_ones(cloud, monkeypatch):
    monkeypatch.setattr(http, "MAX_ANSWER", 100_000)
    prompts = [cloud.prompt("x" * 10_000) for _ in range(12)]
    cloud.serve(lambda prompt: "ok")
    assert {prompt.wait().text for prompt in prompts} == {"ok"}
    assert cloud.requests(READ)[-1].json["maxCount"] <= 4


def test_acks_and_renewals_are_halved_after_a_413(cloud, transport, leases):
    for operation in (ACK, RENEW):
        cloud.proxy_page(
            operation, 413, times=math.inf, when=lambda r: len(r.json["deliveryIds"]) > 2
        )
    prompts = [cloud.prompt("hi") for _ in range(7)]
    client = delivery.Client(transport, leases)
    ids = [each["deliveryId"] for each in client.read()]
    assert client.renew([*ids, "gone"]) == {"renewed": ids, "notPending": ["gone"]}
    client.ack(ids)
    assert all(prompt.acknowledged for prompt in prompts)


def test_a_huge_message_keeps_its_code_and_huge_progress_arrives(cloud, harness):
    @harness.on("models/list")
    def fail(call):
        call.progress("p" * (2 << 20))
        raise OperationError("INVALID_INVOCATION", "m" * (2 << 20))

    cloud.serve(harness)
    assert cloud.call("models/list").wait().code == "INVALID_INVOCATION"
    _, progress, final = (
        r.json["payload"] for r in cloud.requests("runtimeOperationMessageAppend")
    )
    assert progress["phase"].endswith(MARK) and final["error"]["message"].endswith(MARK)


def test_a_result_past_its_limit_is_never_sent(cloud, harness):
    harness.on("models/list")(lambda call: "x" * (17 << 20))
    cloud.serve(harness)
    assert cloud.call("models/list").wait().code == "RUNTIME_EXECUTION_FAILED"
    assert max(len(r.body) for r in cloud.requests("runtimeOperationMessageAppend")) < 1000


def test_thinking_is_whole_up_to_its_limit_and_marked_once_past_it():
    draft = _draft.Draft({"id": "m"})
    draft.think("a" * 580_000)
    assert draft.take_patch()["parts"][0]["text"] == "a" * 580_000
    for _ in range(3):
        draft.think("b" * 9_000)
    text = draft.take_patch()["parts"][0]["text"]
    assert text.endswith("b" + MARK) and text.count(MARK) == 1 and 575 << 10 < len(text) < 576 << 10


def test_the_part_that_would_not_fit_is_refused_and_the_others_arrive(cloud):
    def answer(prompt):
        with pytest.raises(LimitError):
            for _ in range(11):
                prompt.reply.add_part({"type": "text", "text": "x" * 100_000})
        prompt.reply.tool("one").result("r")
        prompt.reply.tool("two").result("r")
        return "done"

    cloud.serve(answer)
    prompt = cloud.prompt("hi").wait()
    assert prompt.outcome == "succeeded"
    assert [part.get("name") for part in prompt.reply["parts"]] == [None] * 10 + [MARK]


@pytest.mark.parametrize("restored", [False, True])
def test_our_thinking_gives_way_to_inherited_parts(restored):
    inherited, draft = [{"type": "text", "text": "x" * 700_000}], _draft.Draft(None)
    draft.think("a" * 500_000)
    if restored:
        draft.finish(COMPLETED)
        saved, draft = draft.snapshot(), _draft.Draft({"id": "m", "parts": inherited})
        draft.restore(saved)
    else:
        draft.parts.inherit(inherited)
    patch = draft.take_patch()
    assert patch["parts"][:1] == inherited and patch["parts"][1]["text"].endswith(MARK)
    assert 1022 << 10 < len(encode(patch)) < 1 << 20


def test_a_huge_conversation_evicts_no_other_and_reads_only_its_end(monkeypatch):
    monkeypatch.setattr(_history, "_MAX_BOOKMARKS", 2)
    rows = [
        {"id": str(n), "offset": n + 1, "type": "chat_message", "body": "x"} for n in range(300)
    ]
    rows[290]["body"] = "x" * 100_000
    history, cursors = _history.History(), []

    def fetch(cursor):
        cursors.append(start := int(cursor or 0))
        page = {"messages": rows[start : start + 10], "has_more": start < 290}
        return _answers.history_page({**page, "next_cursor": str(start + 10)})

    history.read(fetch, "small", "25", 5)
    history.read(fetch, "huge", "295", 20)
    cursors.clear()
    assert len(history.read(fetch, "huge", "297", 20).last_turns()) == 20
    assert cursors == [270, 280, 290]
    assert len(history.read(fetch, "huge", "280", 20).last_turns()) == 20
    assert history._bookmarks["small"]


def test_an_operations_history_is_read_around_the_deepest_result(cloud, transport, leases):
    snapshot = {"terminal": True, "messages": [{"payload": {"result": nested(198)}}]}
    cloud.inject("runtimeOperationHistoryGet", status=200, body=json.dumps(snapshot).encode())
    assert delivery.Client(transport, leases).history("op")["snapshot"] == snapshot
